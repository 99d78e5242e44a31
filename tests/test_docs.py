"""Every Python example in the docs runs, and every link leads somewhere.

A page's blocks run in order as one script. A block that opens with `# name.py` is saved as that
module instead. The integrations' pages are run by their own tests, with the real tools.
"""

import re

import pytest

from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.parent.name != "integrations"],
    ids=name,
)
def test_the_examples_run(page, script, tmp_path):
    program = ""
    for block in blocks(page):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block)
        else:
            program += block
    _, err = script(program).finish()
    assert "Warning" not in err


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
