"""What the docs say of the source stays true. `lint-imports` checks the direction of imports."""

import ast
import re
import subprocess
import sys
from collections import Counter

import pytest

from harness.checkout import CHECKOUT

PAGE = (CHECKOUT / "docs/stages.md").read_text()
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/**/*.md")]
FOLDERS = ("bbpipe", "stages", "repository", "pgformats", "pipeline")


def classes():
    """Those at the top of any module. `rglob` does not follow the links in bbpipe/."""
    modules = [path for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*.py")]
    return [node for path in modules for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]


def test_no_class_name_means_two_things():
    counts = Counter(node.name for node in classes())
    assert [name for name, count in counts.items() if count > 1] == []
    assert "FileSink" in counts


def test_table_of_facts_has_every_fact_and_nothing_else():
    bases = {"Fact", "_OfStage", "_MilestoneAnswer"}
    facts = {node.name for node in classes() if bases.intersection(map(ast.unparse, node.bases))} - bases
    section = PAGE.partition("\n## Facts\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)} == facts


def test_every_path_that_the_docs_name_exists():
    pages = "".join(path.read_text() for path in PAGES)
    paths = set(re.findall(rf"`((?:{'|'.join(FOLDERS)}|tests|tools)/[\w/.-]*)`", pages))
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []
    assert "bbpipe/contracts/sink.py" in paths


@pytest.mark.parametrize("entry_point", ["bbpipe", "bbpipe.cli", "bbpipe.basebackup"])
def test_entry_point_leaves_the_slow_imports_to_the_supervisor(entry_point):
    look = f"import sys, {entry_point}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-P", "-c", look], text=True).split())
    assert loaded & {"zmq", "psycopg", "botocore", "bbpipe.plan", entry_point} == {entry_point}


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, (page.parent / path if path else page), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert links and broken == []


def test_task_pages_use_no_internal_term():
    pages = "".join(page.read_text() for page in CHECKOUT.glob("docs/tasks/*.md"))
    assert pages and re.findall(r"\b(?:claim|mend|span|ring|lane|stage)s?\b", pages, re.IGNORECASE) == []
