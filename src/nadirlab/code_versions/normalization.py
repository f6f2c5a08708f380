"""Removes from a syntax tree what cannot affect a result: docstrings, messages, type hints and local names."""

import ast
from collections import ChainMap
from collections.abc import Iterator
from itertools import count
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
MESSAGE_FUNCTIONS = ("print", "warn", "debug", "info", "warning", "error")
# The inputs of a layer or a box loss. Later parameters may be set by name from a config.
POSITIONAL_INPUT_COUNT = 2


def normalize_statement(statement: ast.stmt) -> ast.AST:
    """Modifies `statement`."""
    return _LocalRenamer().visit(_TextRemover().visit(statement))


def serialize_tree(node: Any) -> Any:
    """Nested lists, without the fields in which Python versions differ."""
    if isinstance(node, list):
        return [serialize_tree(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    # Python 3.15 adds `is_lazy` to every import.
    fields = [(name, value) for name, value in ast.iter_fields(node) if name != "is_lazy" and value not in (None, [])]
    return [type(node).__name__, *([name, serialize_tree(value)] for name, value in fields)]


def is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


class _TextRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        match node.value:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) as call if name in MESSAGE_FUNCTIONS:
                call.args = [argument for argument in call.args if not _is_text(argument)]
        return None if is_docstring(node) else self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(node.exc.func if isinstance(node.exc, ast.Call) else node.exc)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(self.visit(node.test))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        self.generic_visit(node)
        references = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
        read_names = {reference.id for reference in references if isinstance(reference.ctx, ast.Load)}
        for child in ast.walk(node):
            if isinstance(child, ast.Global | ast.Nonlocal | ast.ClassDef):
                return node
        # As in `message = "…"; raise ValueError(message)`.
        for child in ast.walk(node):
            match child:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name not in read_names and _is_text(value):
                    child.value = ast.Constant("")
        return node


class _LocalRenamer(ast.NodeTransformer):
    """Numbers each scope's variables in the order of their first assignment."""

    def __init__(self) -> None:
        self.scopes: ChainMap[str, str] = ChainMap()
        self.numbers = count()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, Function | Comprehension):
            return self._visit_scope(node)
        if isinstance(node, ast.Name):
            node.id = self.scopes.get(node.id, node.id)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            node.name = self.scopes.get(node.name, node.name)
        return self.generic_visit(node)

    def _visit_scope(self, node: Function | Comprehension) -> ast.AST:
        # Decorators, defaults and the first iterable are evaluated in the enclosing scope.
        if isinstance(node, Function):
            outer_nodes = [*getattr(node, "decorator_list", []), node.args]
            inner_nodes: list[Any] = node.body if isinstance(node.body, list) else [node.body]
            parameters = [child for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)]
            scope = {parameter.arg: parameter.arg for parameter in parameters}
            for parameter in _get_positional_inputs(node):
                scope[parameter.arg] = parameter.arg = self._create_name()
        else:
            first, *others = node.generators
            outer_nodes = [first.iter]
            results = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            inner_nodes, scope = [first.target, *first.ifs, *others, *results], {}
        for child in outer_nodes:
            self.visit(child)
        # Any assignment in a comprehension but its targets, such as `:=`, belongs to the enclosing function.
        binders = inner_nodes if isinstance(node, Function) else [generator.target for generator in node.generators]
        declarations = [child for child in ast.walk(node) if isinstance(child, ast.Global | ast.Nonlocal)]
        non_local = {name for declaration in declarations for name in declaration.names}
        for binder in binders:
            for name in _iterate_assigned_names(binder):
                if name not in scope and name not in non_local:
                    scope[name] = self._create_name()
        self.scopes = self.scopes.new_child(scope)
        for child in inner_nodes:
            self.visit(child)
        self.scopes = self.scopes.parents
        return node

    def _create_name(self) -> str:
        return f"<{next(self.numbers)}>"


def _get_positional_inputs(function: Function) -> list[ast.arg]:
    """The parameters whose names callers do not use."""
    if getattr(function, "name", "") == "__init__":
        return []
    parameters = [*function.args.posonlyargs, *function.args.args]
    required = parameters[: len(parameters) - len(function.args.defaults)]
    return [parameter for parameter in required if parameter.arg != "self"][:POSITIONAL_INPUT_COUNT]


def _iterate_assigned_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, Function | ast.ClassDef):
        return
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.ExceptHandler) and node.name:
        yield node.name
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.comprehension) and child is node.target):
            yield from _iterate_assigned_names(child)
