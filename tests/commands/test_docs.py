"""The manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("[ae]*/README.md"),
    ROOT / "benchmarks/study/README.md",
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_page_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    sources = (file.read_text() for pattern in ("*.py", "*.toml") for file in (ROOT / "sgpo_core").rglob(pattern))
    named = {name for source in sources for name in re.findall(r"docs/\w+\.md", source)}
    assert named and not [name for name in named if not (ROOT / name).exists()]
