"""Imports run one way, down the flow, and statements do one thing."""

import ast
import inspect
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import nbvcp

FLOW = ["_base", "_math", "_counts", "_normalise", "_svi", "_integration", "_models", "_analysis", "_anndata"]
ROOT = Path(nbvcp.__file__).parent


def imports():
    """Map each module to ours that it imports, also inside functions."""
    paths = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        found = graph[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {f"{source}.{x.name}" if f"{source}.{x.name}" in modules else source for x in node.names}
    return graph


def test_imports_follow_the_flow_and_form_no_circle():
    def stage(module):
        folder = f"{module}.".split(".")[1]
        return FLOW.index(folder) if folder in FLOW else len(FLOW)

    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    assert [(module, used) for module in graph for used in graph[module] if stage(used) > stage(module)] == []
    models = [(module, used) for module in graph for used in graph[module] if used.startswith("nbvcp._models.")]
    assert [pair for pair in models if not pair[0].startswith("nbvcp._models")] == []


def test_no_statement_assigns_several_values_side_by_side():
    packed = []
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Assign) and all(isinstance(x, ast.Tuple) for x in (node.targets[0], node.value)):
                packed.append(f"{path}:{node.lineno}")
    assert packed == []


def test_editors_can_read_every_public_signature():
    """`inspect.signature` evaluates annotations, so it fails on a name that was imported only for mypy."""
    for module in (nbvcp.pp, nbvcp.tl, nbvcp.get, nbvcp.pl, nbvcp.io, nbvcp.datasets, nbvcp.thinning):
        for name in module.__all__:
            assert inspect.signature(getattr(module, name)).return_annotation is not inspect.Signature.empty
