"""The manual's Python examples run, and its links lead somewhere."""

import ast
import re
import sys
import types
from pathlib import Path

import poutyne
import pytest

import purefit as pf
from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))  # Dynamo imports it
    text, names = page.read_text("utf-8"), vars(module)
    for example in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(example, str(page), "exec"), names)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        assert (page.parent / target).exists(), target


def test_the_api_reference_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.build(), "run make api"


def test_each_package_of_the_reference_is_there_before_anything_has_imported_it():
    assert set(build_api.PACKAGES.split()) <= set(pf.__all__)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_poutyne_page_has_every_public_method():
    page = (ROOT / "docs" / "poutyne.md").read_text("utf-8")
    assert [name for name in vars(poutyne.Model) if name[0] != "_" and f"`{name}`" not in page] == []


def test_the_poutyne_tables_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "poutyne.md").read_text("utf-8"), {}
    spellings = re.findall(r"^\| `.*` \| `(.*)` \|$", page, re.MULTILINE)
    assert len(spellings) == page.count("\n| `") - 1  # all but the header
    exec("\n".join([re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], *spellings]), names)
    assert names["missing"] == names["unexpected"] == [] and names["state"].step == 1


def test_translation_uses_only_names_that_the_manual_shows():
    pages = "".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    used = set()
    for path in (ROOT / "lib" / "purefit" / "translation").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(r"purefit(?!\.translation)", node.module):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and re.fullmatch(
                r"(pf|extend|nn)(\.\w+)+", ast.unparse(node)
            ):
                used.add(node.attr)
    assert len(used) > 50 and not {name for name in used if not re.search(rf"[`.]{name}\b", pages)}
