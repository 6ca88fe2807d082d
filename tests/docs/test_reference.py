"""Tests that the documentation is complete and that its links resolve."""

import re
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

import treecensus
from testkit.programs import ROOT
from tests.docs.pages import PAGES, read_code_blocks, read_prose
from treecensus.cli.main import app
from treecensus.products.registry import get_product

REFERENCE = (ROOT / "docs/reference.md").read_text()


def find_code_identifiers(text):
    return {word for code in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"\w+", code)}


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_field_names(model):
    for name, field in model.model_fields.items():
        yield name
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from iter_field_names(annotation)


def test_internal_links_resolve():
    broken_links = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert broken_links == []


def test_readme_links_every_page():
    linked_pages = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked_pages == {page.name for page in ROOT.glob("docs/*.md")}


def test_reference_lists_every_command_and_public_function():
    commands = {name for name, c in typer.main.get_command(app).commands.items() if not c.hidden}
    assert (commands | set(treecensus.__all__)) - find_code_identifiers(REFERENCE) == set()


@pytest.mark.parametrize("product", ["dead-trees", "tree-cover"])
def test_every_run_setting_is_documented(product):
    documented_names = find_code_identifiers("\n".join(map(read_prose, PAGES)))
    assert set(iter_field_names(get_product(product).config_class)) - documented_names == set()


def test_modules_named_in_methods_page_exist():
    modules = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/methods.md").read_text())
    source = ROOT / "src/treecensus"
    assert [name for name in modules if not (source / name).exists()] == ["src/treecensus"]


def test_architecture_page_lists_every_package_and_only_existing_modules():
    text, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/treecensus"
    packages = {path.parent.name for path in source.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)` \|", text.partition("## Packages")[2], re.M)) >= packages
    modules = re.findall(r"`([\w/]+\.py)`", text)
    assert modules
    assert [name for name in modules if not (source / name).exists()] == []


def test_contributing_excerpts_match_the_tested_extensions():
    examples = "".join(path.read_text() for path in ROOT.glob("tests/extensions/toy_*.py"))
    blocks = [text for kind, text in read_code_blocks(ROOT / "CONTRIBUTING.md") if kind == "py"]
    lines = {line.rstrip(" .") for text in blocks for line in text.splitlines()} - {""}
    assert len(blocks) == 3
    assert lines - set(examples.splitlines()) == set()
