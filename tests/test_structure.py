"""Rules on the layout of the code that neither ruff nor import-linter checks."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
PACKAGES = ("src/turnahead", "repro", "testbed", "benchmarks", "studies", "rehearsal", "gpucheck", "tests")


def parse_modules(*packages):
    for path in (path for package in packages for path in (CHECKOUT / package).rglob("*.py")):
        parts = path.relative_to(CHECKOUT).with_suffix("").parts
        yield ".".join(part for part in parts if part not in ("src", "__init__")), ast.parse(path.read_text("utf-8"))


def list_imports(tree, module_names):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in module_names else node.module for name in submodules)


def test_imports_have_no_cycle():
    modules = dict(parse_modules(*PACKAGES))
    del modules["turnahead"]  # It names the public API for type checkers, and imports it lazily.
    graph = {name: set(list_imports(tree, modules)) & modules.keys() for name, tree in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
    top_level = {}
    for name, imported in graph.items():
        package = name.partition(".")[0]
        top_level.setdefault(package, set()).update({each.partition(".")[0] for each in imported} - {package})
    assert list(graphlib.TopologicalSorter(top_level).static_order())[-1] == "tests"


def test_no_class_name_is_used_twice():
    trees = (tree for _, tree in parse_modules(*PACKAGES))
    counts = Counter(
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", ["reproduce", "audit", "harden", "rescore"])
def test_workflow_fits_a_page(name):
    lines = (CHECKOUT / "src/turnahead/workflows" / f"{name}.py").read_text("utf-8").splitlines()
    assert sum(bool(line) and not line.startswith(("from ", "import ")) for line in lines) <= 66


def test_no_stage_can_reach_the_experiment_settings():
    for name, tree in parse_modules("src/turnahead/stages", "src/turnahead/pipeline"):
        identifiers = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name")}
        assert identifiers.isdisjoint({"Experiment", "Profile", "experiment", "profile", "RunDefinition"}), name
