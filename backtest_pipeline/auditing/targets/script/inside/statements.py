"""A source file's statements, with the variables that each reads and may change."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from typing import Any, Iterable, NamedTuple

from .syntax import parse_source

_ROLES: dict[type, str] = {
    ast.Return: "return",
    ast.FunctionDef: "def",
    ast.AsyncFunctionDef: "def",
    ast.Expr: "call",
}


class Statement(NamedTuple):
    file: str
    line: int
    text: str
    reads: frozenset[str]  # also what the conditions and loops around it read
    inputs: frozenset[str]  # only what it reads itself
    assigns: frozenset[str]
    receivers: frozenset[str]  # whose methods it calls, and so may change
    arguments: frozenset[str]  # of a call that stands alone, which may change them too
    role: str  # return, def, call or other
    in_loop: bool
    with_lines: tuple[int, ...]  # the lines of the `with` statements around it


@lru_cache(maxsize=None)
def load_statements(file: str) -> dict[int, Statement]:
    lines = linecache.getlines(file)
    return index_statements(parse_source("".join(lines)), lines, file)


def index_statements(tree: ast.AST, lines: list[str], file: str) -> dict[int, Statement]:
    """Return the statement of each line. A compound statement covers only its header."""
    statements: dict[int, Statement] = {}

    def visit(node: Any, outer_reads: frozenset[str], in_loop: bool, with_lines: tuple) -> None:
        children = list(ast.iter_child_nodes(node))
        nested = [child for child in children if _is_statement_or_clause(child)]
        in_loop = in_loop or isinstance(node, (ast.For, ast.AsyncFor, ast.While))
        is_case = type(node).__name__ == "match_case"
        if isinstance(node, ast.stmt) or is_case:
            head = [child for child in children if child not in nested]
            first = _get_first_line(node)
            last = max(_get_first_line(nested[0]) - 1, first) if nested else node.end_lineno or 0
            text = "".join(lines[first - 1 : last]).rstrip()
            # A pattern binds its names to parts of the subject, which the `match` header reads.
            inputs = _find_read_names(head) | (outer_reads if is_case else frozenset())
            statement = Statement(
                *(file, first, text, inputs | outer_reads, inputs),
                *_find_modified_names(node, head),
                *(_ROLES.get(type(node), "other"), in_loop, with_lines),
            )
            statements.update(dict.fromkeys(range(first, last + 1), statement))
            outer_reads = statement.reads
            if isinstance(node, (ast.With, ast.AsyncWith)):
                with_lines += (first,)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            outer_reads, in_loop, with_lines = frozenset(), False, ()
        for child in nested:
            visit(child, outer_reads, in_loop, with_lines)

    visit(tree, frozenset(), False, ())
    return statements


def _is_statement_or_clause(node: ast.AST) -> bool:
    """A clause, such as `except` or `case`, is any other node whose body is a list."""
    return isinstance(node, ast.stmt) or isinstance(getattr(node, "body", None), list)


def _get_first_line(node: Any) -> int:
    return getattr(node, "pattern", node).lineno


def _get_captured_names(nodes: list[ast.AST]) -> frozenset[str]:
    """Return the names that the `case` patterns among `nodes` bind."""
    patterns = [node for node in nodes if type(node).__name__.startswith("Match")]
    names = (getattr(node, field, None) for node in patterns for field in ("name", "rest"))
    return frozenset(filter(None, names))


def _find_modified_names(
    node: ast.AST, head: list[ast.AST]
) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    parts = [part for child in head for part in ast.walk(child)]
    local = {id(n) for p in parts if isinstance(p, ast.comprehension) for n in ast.walk(p.target)}
    stored = [p for p in parts if isinstance(getattr(p, "ctx", None), ast.Store)]
    calls = [p.func for p in parts if isinstance(p, ast.Call)]
    expression = node.value if isinstance(node, ast.Expr) else None
    expression = expression.value if isinstance(expression, ast.Await) else expression
    return (
        _find_root_names(part for part in stored if id(part) not in local)
        | _get_captured_names(parts),
        _find_root_names(call.value for call in calls if isinstance(call, ast.Attribute)),
        _find_root_names(expression.args if isinstance(expression, ast.Call) else ()),
    )


def _find_read_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return _find_root_names(
        part for part in parts if isinstance(getattr(part, "ctx", None), ast.Load)
    )


def _find_root_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """`df` for df.loc[rows, "y"]. An attribute of `self` is a variable of its own."""
    roots = set()
    for node in nodes:
        attribute = ""
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            attribute, node = getattr(node, "attr", ""), node.value
        if isinstance(node, ast.Name):
            roots.add(f"self.{attribute}" if node.id == "self" and attribute else node.id)
    return frozenset(roots)
