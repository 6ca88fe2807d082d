"""Checks of declared dependencies and public names. `.ci/wheel` tests the built wheel."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import treecensus
from testkit.imagery import write_scene
from testkit.programs import ROOT, run_program

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED_DEPENDENCIES = {
    canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]
}


def iter_imported_modules():
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_imported_libraries_are_declared_and_locked():
    distributions = packages_distributions()
    modules = set(iter_imported_modules()) - sys.stdlib_module_names - {"treecensus"}
    lock_lines = (ROOT / "requirements.lock").read_text().splitlines()

    assert {
        m
        for m in modules
        if not DECLARED_DEPENDENCIES & set(map(canonicalize_name, distributions[m]))
    } == set()
    assert DECLARED_DEPENDENCIES - {line.partition("==")[0] for line in lock_lines} == set()


def test_public_names_are_importable():
    names = set(treecensus.__all__) - {"fire"}
    assert {getattr(treecensus, name).__name__ for name in names} == names


def test_missing_library_error_includes_install_command(landscape, tmp_path):
    """The services' container image does not include torch."""
    program = (
        "import sys; sys.modules['torch'] = None; from treecensus.cli.main import main; main()"
    )
    imagery = write_scene(tmp_path / "a.tif", landscape.bands)
    flags = "--imagery", imagery, "--store", tmp_path / "store", "--name", "a"

    exit_code, output = run_program(sys.executable, "-c", program, "run", "dead-trees", *flags)

    assert exit_code == 1
    assert "torch is not installed. Run `pip install .`" in output
    assert "Traceback" not in output
