"""The manual's examples run, its links lead somewhere, and it stays short.

A page's Python blocks run in order as one script. A block that opens with `# name.py` is saved as
that module instead. The page's `steptally` commands then run on what the script wrote. The
integrations' pages are run by their own tests, with the real tools.
"""

import re
import shlex
import subprocess
import sys

import pytest

from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These never end, need a program or a bucket, or exit with 1 on purpose.
NOT_RUN = re.compile(r"steptally (view|watch|guard|as-wandb)\b|.*( -f\b|--check|://)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def name(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.parent.name != "integrations"],
    ids=name,
)
def test_the_examples_run(page, script, tmp_path):
    program = ""
    for block in blocks(page, "python"):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block)
        else:
            program += block
    _, err = script(program).finish()
    assert "Warning" not in err

    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("steptally ") and not NOT_RUN.match(line):
            command = [sys.executable, "-m", *shlex.split(line, comments=True)]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stderr}"


def test_each_guide_has_an_example():
    guides = list((ROOT / "docs/guides").glob("*.md"))
    assert guides and [name(page) for page in guides if not blocks(page, "python")] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_to_files_and_headings(page):
    def is_there(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if not is_there(*link)] == []


def test_the_manual_stays_under_25000_words():
    assert sum(len(page.read_text().split()) for page in PAGES) < 25_000
