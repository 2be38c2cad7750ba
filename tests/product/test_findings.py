"""The manual's table of findings is the one that the commands go by."""

import re

from bbpipe.repository.findings import MEANINGS, Asker, Code, Verdict
from harness.checkout import CHECKOUT

VERDICTS = {"": Verdict.NOTHING, "notes": Verdict.NOTICE, "refuses": Verdict.REFUSAL, "fails": Verdict.ALARM}


def test_manual_says_what_each_finding_means_to_each_command():
    [table] = re.findall(r"^\| code \|.*\n(?:\|.*\n)*", (CHECKOUT / "docs/recovery.md").read_text(), re.MULTILINE)
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    commands = ["restore" if asker is Asker.COPY else asker.name.lower() for asker in Asker]
    cells = {Code(row[0]): dict(zip(header, row, strict=True)) for row in rows}

    assert len(rows) == len(Code)
    assert {code: tuple(VERDICTS[row[command]] for command in commands) for code, row in cells.items()} == MEANINGS
    assert [code for code, row in cells.items() if not row["arises when"]] == []
    stopping = [code for code, verdicts in MEANINGS.items() if {Verdict.REFUSAL, Verdict.ALARM}.intersection(verdicts)]
    assert [code for code in stopping if not cells[code]["accepting gives"]] == []
