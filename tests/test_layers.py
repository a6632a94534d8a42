"""The shape of the source, which docs/architecture.md describes."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# From the bottom up. A module imports from its own layer or a lower one, never in a cycle.
LAYERS = {
    "converter": [
        "errors",
        "system",
        "model",
        "archive",
        "tables reading kernels",
        "neighbors",
        "runtime",
        "graph",
        "export",
        "embedder",
        "responses",
        "fitting",
        "diagnostics approximation comparison bulk",
        "__init__",
    ],
    "app": [
        "__init__ settings errors logs metrics limits request_records",
        "storage tasks",
        "jobs",
        "serving",
        "container",
        "web",
        "cli",
    ],
}
HEIGHTS = {
    f"{top}.{name}": (number, height)
    for number, (top, layers) in enumerate(LAYERS.items())
    for height, layer in enumerate(layers)
    for name in layer.split()
}
MAX_LOOSE_MODULES = 10


@pytest.fixture(scope="module")
def nodes():
    """Each syntax node of the source, with its file."""
    files = [path for top in LAYERS for path in (ROOT / top).rglob("*.py")]
    return [
        (path.relative_to(ROOT), node)
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
    ]


def get_package(parts):
    """`converter.model` for anything in it, and `converter.__init__` for a public name."""
    path = ROOT.joinpath(*parts[:2])
    exists = len(parts) > 1 and (path.is_dir() or path.with_suffix(".py").exists())
    return f"{parts[0]}.{parts[1] if exists else '__init__'}"


def list_imported_names(node):
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        return [[*node.module.split("."), alias.name] for alias in node.names]
    return []


@pytest.fixture(scope="module")
def imports(nodes):
    """(file, its package, another package), also for imports in functions or only for typing."""
    return {
        (str(path), importer, imported)
        for path, node in nodes
        for name in list_imported_names(node)
        if name[0] in LAYERS
        and (importer := get_package(path.with_suffix("").parts)) != (imported := get_package(name))
    }


def test_every_package_has_a_layer(imports):
    assert {package for _, *packages in imports for package in packages} <= HEIGHTS.keys()


def test_no_import_goes_up(imports):
    assert [
        (file, imported)
        for file, importer, imported in imports
        if HEIGHTS[imported] > HEIGHTS[importer]
    ] == []


def test_packages_have_no_cycle(imports):
    order = TopologicalSorter()
    for _, importer, imported in imports:
        order.add(importer, imported)
    assert next(order.static_order())  # A CycleError names the packages.


@pytest.mark.parametrize("top", LAYERS)
def test_a_top_package_has_few_loose_modules(top):
    assert len(list((ROOT / top).glob("*.py"))) <= MAX_LOOSE_MODULES
