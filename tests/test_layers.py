"""The imports of the source follow the layers of docs/architecture.md, wherever they stand."""

import ast
import graphlib
import importlib.util
import subprocess
import sys

import pytest
from conftest import ROOT

PACKAGE = "wds_tfrec"
# From the bottom. A part may import from lower layers, and from its own if that makes no circle.
LAYERS = [
    {"errors", "forking"},
    {"format"},
    {"storage"},
    {"images", "features"},
    {"plan", "index", "packing"},
    {"engine"},
    {"backends"},
    {"stages"},
    {"verbs"},
    {"compile"},
    {"dataset"},
    {"state"},
    {"loader"},
    {
        "check",
        "compat",
        "for_transformers",
        "for_webdataset",
        "indexed",
        "stats",
        "tfds",
        "writers",
    },  # the adapters
    {"cli", "__main__"},  # the commands
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}
FIRST_WITH_TORCH = LAYER_OF["backends"]  # importing it takes seconds, which commands can't spare

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py*"))
    if path.suffix in (".py", ".pyi")  # a compiled module has only the second
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}
del TREES[PACKAGE]  # it names all that is public, and loads each name on first use


def imports(module):
    """The full name of all that a module imports, in functions and under TYPE_CHECKING too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports(module):
    for name in imports(module):
        if name.split(".")[0] == PACKAGE and name != f"{PACKAGE}.__version__":
            while name not in FILES:
                name = name.rpartition(".")[0]
            yield name


def part_of(module):
    return ".".join(module.split(".")[1:2])


def layer_of(module):
    """A part with no place yet counts as the top, and one test alone asks for its place."""
    return LAYER_OF.get(part_of(module), len(LAYERS))


def test_every_part_has_a_layer():
    parts = set(map(part_of, TREES))
    assert parts == set(LAYER_OF), (
        f"Add {sorted(parts - set(LAYER_OF))} to LAYERS in tests/test_layers.py and to "
        "docs/architecture.md, each above all that it imports and below all that imports it. "
        f"Remove {sorted(set(LAYER_OF) - parts)}."
    )


def test_no_import_goes_upwards():
    upwards = [
        f"{module} imports {name}"
        for module in TREES
        for name in own_imports(module)
        if layer_of(name) > layer_of(module) and (part_of(name) in LAYER_OF or name == PACKAGE)
    ]
    assert upwards == []


@pytest.mark.parametrize("unit", [str, part_of], ids=["modules", "packages"])
def test_there_is_no_circle(unit):
    graph = graphlib.TopologicalSorter()
    for module in TREES:
        graph.add(unit(module), *set(map(unit, own_imports(module))) - {unit(module)})
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"An import circle: {' imports '.join(reversed(error.args[1]))}")


def test_the_low_layers_import_neither_torch_nor_webdataset():
    heavy = [
        f"{module} imports {name}"
        for module in TREES
        if layer_of(module) < FIRST_WITH_TORCH
        for name in imports(module)
        if name.split(".")[0] in ("torch", "torch_xla", "torchvision", "webdataset")
    ]
    # NumPy has no bfloat16, so the one function that gives such a value imports torch when called.
    assert heavy == [f"{PACKAGE}.features.dtypes imports torch"]


def test_the_low_layers_load_without_them():
    low = [module for module in TREES if layer_of(module) < FIRST_WITH_TORCH]
    low = [module for module in low if FILES[module].suffix == ".py"]
    code = f"import sys, {', '.join(low)}; print({{'torch', 'webdataset'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT) == "set()\n"


def names_in(node):
    return {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}


def verb_classes():
    classes = [n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    verbs = {"Verb"}
    while more := {c.name for c in classes if any(verbs & names_in(b) for b in c.bases)} - verbs:
        verbs |= more
    return verbs


def types_asked_for(tree):
    """By `isinstance`, `issubclass`, `match` or a comparison such as `type(verb) is Map`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and names_in(node.func) & {"isinstance", "issubclass"}:
            yield from names_in(node.args[-1])
        elif isinstance(node, ast.MatchClass):
            yield from names_in(node.cls)
        elif isinstance(node, ast.Compare) and names_in(node) & {"type", "__class__"}:
            yield from names_in(node)


def test_no_one_asks_for_the_type_of_a_verb():
    verbs, asking = verb_classes(), set()
    for module, tree in TREES.items():
        # Elsewhere a class may share a verb's name, so it counts only if it comes from verbs/.
        known = {name.rpartition(".")[2] for name in imports(module) if part_of(name) == "verbs"}
        if set(types_asked_for(tree)) & verbs & (verbs if part_of(module) == "verbs" else known):
            asking.add(module)
    assert not asking


def test_no_generator_pauses_while_it_handles_an_exception():
    """Python 3.10 can crash when it collects such a one, if the error was raised again later."""
    found = [
        f"{name}:{node.lineno}"
        for name, tree in TREES.items()
        for handler in ast.walk(tree)
        if isinstance(handler, ast.ExceptHandler)
        for node in ast.walk(handler)
        if isinstance(node, (ast.Yield, ast.YieldFrom))
    ]
    assert not found


def test_no_property_is_cached_under_a_lock_that_a_fork_could_inherit():
    """Use the one in forking.py."""
    assert [module for module in TREES if "functools.cached_property" in imports(module)] == []
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    decorators = (each for node in nodes for each in getattr(node, "decorator_list", ()))
    assert "functools.cached_property" not in map(ast.unparse, decorators)
