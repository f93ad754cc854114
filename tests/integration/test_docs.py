"""The docs agree with the stored results and with the tree."""

import re
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_tables_are_those_that_the_json_gives():
    result = run_python(ROOT / "tools/write_tables.py", "--check")
    assert result.returncode == 0, result.stderr


def test_every_link_between_the_pages_leads_to_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./]*\.md)?#([\w-]+)\)", page.read_text(encoding="utf-8")):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name if name else page).read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (page, anchor)


def test_every_file_that_a_page_names_exists():
    files = [
        str(path)
        for folder in ("src", "tests", "tools", "benchmarks", "examples")
        for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text(encoding="utf-8"))}
    assert len(named) > 10 and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
