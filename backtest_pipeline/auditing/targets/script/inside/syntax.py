"""Parse source code in this interpreter, and transfer the tree to one of another version."""

from __future__ import annotations

import ast
import warnings
from typing import Any

NOTEBOOK_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def find_syntax_error_line(cell_source: str) -> int | None:
    """Return the line of the first syntax error in a notebook cell, or None."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(cell_source, "", "exec", NOTEBOOK_FLAGS, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return getattr(error, "lineno", None) or 1
    return None


def parse_source(source: str) -> ast.AST:
    """Return the tree of `source`, or an empty module if it is invalid: the run reports that."""
    flags = ast.PyCF_ONLY_AST | NOTEBOOK_FLAGS
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(source, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def serialize_tree(tree: ast.AST) -> list[tuple]:
    """Return each node as (class name, base name, fields, attributes), with children as ranges."""
    nodes = list(ast.walk(tree))
    indexes = {id(node): index for index, node in enumerate(nodes)}

    def encode_value(value: Any) -> Any:
        if type(value).__name__ == "Index":  # Python 3.8 wraps a subscript in this node
            value = value.value
        if isinstance(value, list):
            return [encode_value(item) for item in value]
        # No constant is a range, so it identifies a node's index unambiguously.
        return range(indexes[id(value)]) if isinstance(value, ast.AST) else value

    return [
        (
            type(node).__name__,
            type(node).__bases__[0].__name__,
            node._fields,
            {name: encode_value(value) for name, value in vars(node).items()},
        )
        for node in nodes
    ]


def deserialize_tree(records: list[tuple]) -> ast.AST:
    """Invert `serialize_tree`. A node class that this version lacks is derived from its base."""
    nodes = []
    for name, base_name, fields, _ in records:
        node_class: Any = None if name in ("Index", "ExtSlice") else getattr(ast, name, None)
        if node_class is None:
            node_class = type(name, (getattr(ast, base_name, ast.AST),), {"_fields": fields})
        nodes.append(ast.AST.__new__(node_class))

    def decode_value(value: Any) -> Any:
        if isinstance(value, list):
            return [decode_value(item) for item in value]
        return nodes[value.stop] if isinstance(value, range) else value

    for node, (*_, attributes) in zip(nodes, records):
        vars(node).update({name: decode_value(value) for name, value in attributes.items()})
    return nodes[0]
