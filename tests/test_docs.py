import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest
from support.processes import run_python, write_script

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
FOLLOWED_BY_TEST_GUIDES = [
    DOCS / "tutorial.md",
    *(
        DOCS / "guides" / f"{name}.md"
        for name in ("bottleneck", "language-model", "loss-spike", "s3", "shared-service")
    ),
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def imported_by(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page) and page not in FOLLOWED_BY_TEST_GUIDES], ids=name_of
)
def test_a_pages_examples_run_without_a_warning(page, tmp_path):
    code = python_of(page)
    for package in set(imported_by(code)) - sys.stdlib_module_names:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    assert "Traceback" not in run_python("-W", "error", write_script(tmp_path, code), cwd=tmp_path).stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_a_user_needs_under_ten_thousand_words_before_the_reference():
    pages = [DOCS / "index.md", DOCS / "tutorial.md", DOCS / "concepts.md", *DOCS.glob("guides/*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) < 10_000


def test_the_pages_that_code_names_exist():
    sources = [path for folder in ("dataservice", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
