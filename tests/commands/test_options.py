"""A job's file serves every command, and an error names an option as the user gave it."""

import ast
import re

import pytest

from bbpipe.commands.flags import FLAGS
from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import assert_restores


@pytest.mark.slow
def test_nightly_jobs_file_serves_the_other_commands(postgres, primary, place, workdir):
    text = (CHECKOUT / "configs/nightly.toml").read_text()
    text = re.sub(r"(?m)^dsn = .*", f'dsn = "{primary.dsn}"', text).replace("/backups/db1", str(place))
    (config := workdir / "nightly.toml").write_text(text)
    bbpipe("run", "-c", config)
    config.write_text(text.replace("[target]", 'max_rate = "32KiB/s"\n[io]\ncpus = { compress = "0" }\n[target]'))
    for command in (["status"], ["verify"], ["verify", place], ["list"], ["expire", "--keep=1"]):
        bbpipe(*command, "--config", config, timeout_seconds=60)
    bbpipe("restore", "-c", config, workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)
    bbpipe("restore", place, "-c", config, workdir / "named", "--dry-run")
    assert bbpipe("clone", primary.dsn, workdir / "clone", "-c", config, "--dry-run", "--json").report["parent"] is None
    assert bbpipe("restore", workdir / "lone", check=False).returncode == 2


def test_restore_does_not_take_the_nightly_jobs_word_that_wal_may_be_missing(primary, place, workdir):
    job = f'[source]\ntype = "replication"\ndsn = "{primary.dsn}"\n[target]\ntype = "tar"\npath = "{place}/{{time}}"\n'
    (config := workdir / "nightly.toml").write_text(job + 'compression = "lz4"\n[wal]\nmethod = "none"\n')
    bbpipe("run", "-c", config)
    assert bbpipe("verify", "-c", config, check=False).returncode == 3


def test_path_that_looks_like_a_setting_is_shown_as_it_is(workdir):
    said = bbpipe("restore", workdir / "set wal.dir aside", workdir / "copy", check=False).stderr
    assert "/set wal.dir aside" in said


def test_no_message_names_a_setting_that_has_a_flag_without_spelling_it():
    names = "|".join(map(re.escape, [*FLAGS, "source.dsn"]))
    in_prose = re.compile(rf"(?:^| )(?:{names})[ ,;]| (?:{names})$")
    found = []
    for folder in ("bbpipe", "stages", "repository"):
        for path in (CHECKOUT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
            for node in nodes:
                if isinstance(node, ast.Constant) and in_prose.search(str(node.value)) and node not in docstrings:
                    found.append(node.value)
    # A message may name both the flag and the key, and a phrase may be spelled as a whole.
    assert {text for text in found if "--" not in text} == {"set wal.slot and wal.create_slot"}


def test_hint_names_a_flag_or_a_setting_as_the_user_did(primary, workdir):
    command = ["backup", primary.dsn, workdir / "a"]
    assert '--compress is "rar"' in bbpipe(*command, "--compress=rar", check=False).stderr
    assert 'target.compression is "rar"' in bbpipe(*command, "--set=target.compression=rar", check=False).stderr
    assert "--max-rate has a value" in bbpipe(*command, "--max-rate=fast", check=False).stderr


def test_place_is_taken_from_a_config_only_where_it_is_plainly_the_jobs_own(workdir):
    def refusal(path, *options):
        (workdir / "job.toml").write_text(
            f'source.type = "local"\ntarget = {{ type = "tar", path = "{workdir}/{path}" }}'
        )
        result = bbpipe("expire", "--config", workdir / "job.toml", "--keep=1", *options, check=False)
        assert result.returncode == 2
        return result.stderr

    assert "may share" in refusal("db1-{time}")
    assert "may share" in refusal("{time}/db1")
    assert "does not say which backups" in refusal("{time}", "--set=target.path=/other/{time}")
