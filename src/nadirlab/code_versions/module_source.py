"""A module's top-level definitions: their hashes, and the names that they refer to."""

import ast
import hashlib
import importlib.util
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

from nadirlab.code_versions.normalization import is_docstring, normalize_statement, serialize_tree

MODULE_BODY = "<module>"  # the statements that define no name; they may modify any definition
_tree_lock = threading.Lock()


@dataclass(frozen=True)
class ModuleSource:
    statements: dict[str, list[ast.stmt]]  # name → the statements that define it
    imports: dict[str, list[str]]  # name → the dotted paths that it is bound to; "*" lists the star imports


@dataclass(frozen=True)
class Definition:
    hash: str
    references: list[str]  # dotted paths, from the definition's module


@cache
def find_module_spec(module: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None


@cache
def parse_module(module: str) -> ModuleSource:
    """Parsed once in a process, as the module is imported once."""
    spec = find_module_spec(module)
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        return ModuleSource({}, {})
    tree = ast.parse(Path(spec.origin).read_bytes())
    imports = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imports[alias.asname or package].append(alias.name if alias.asname else package)
        elif isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(origin, spec.parent) if spec.parent else origin
            for alias in node.names:
                imports[alias.asname or alias.name].append(origin if alias.name == "*" else f"{origin}.{alias.name}")
    statements = defaultdict(list)
    for statement in tree.body:
        for name in _get_defined_names(statement):
            statements[name].append(statement)
    return ModuleSource(dict(statements), dict(imports))


def parse_definition(module: str, name: str) -> Definition:
    with _tree_lock:  # normalization modifies the module's cached tree
        return _parse_definition(module, name)


@cache
def _parse_definition(module: str, name: str) -> Definition:
    source = parse_module(module)
    statements = source.statements[name]
    # A type hint may be the only reference to the class whose methods a function calls.
    hinted_paths = {path for hint in _iterate_type_hints(statements) for path in _iterate_dotted_names(hint)}
    normalized = list(map(normalize_statement, statements))
    paths = {path for tree in normalized for path in _iterate_dotted_names(tree)}
    # With `import ReLU as Act`, the import determines what `Act` computes.
    names = sorted({path.partition(".")[0] for path in paths} & source.imports.keys())
    bindings = [sorted(set(source.imports[name])) for name in names]
    digest = hashlib.sha256(repr([serialize_tree(normalized), bindings]).encode()).hexdigest()[:8]
    return Definition(digest, [f"{module}.{path}" for path in sorted(paths | hinted_paths)])


def _get_defined_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=targets):
            nodes = [node for target in targets for node in ast.walk(target)]
            if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
                return [node.id for node in nodes if isinstance(node, ast.Name)]
        case ast.Import() | ast.ImportFrom() | ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return []
    return [] if is_docstring(statement) else [MODULE_BODY]


def _iterate_type_hints(statements: list[ast.stmt]) -> Iterator[ast.expr]:
    for statement in statements:
        for node in ast.walk(statement):
            if hint := getattr(node, "annotation", None) or getattr(node, "returns", None):
                yield hint


def _iterate_dotted_names(node: ast.AST) -> Iterator[str]:
    """Each name, with the attributes that follow it."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield ".".join([node.id, *attributes])
    for child in ast.iter_child_nodes(node):
        yield from _iterate_dotted_names(child)
