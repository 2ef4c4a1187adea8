"""Detects edits to a plug-in's source, so that stored results are not reported for new code."""

import ast
import hashlib
import inspect
from pathlib import Path

_CHECKSUM_LENGTH = 8  # Hexadecimal digits.


def compute_code_checksum(cls: type) -> str:
    """Hashes a class's AST, and that of the definitions in its file that it uses, transitively.

    Comments and formatting do not affect the checksum. A class from a notebook has no source file,
    and gets a constant one.
    """
    # A dataclass's generated methods come last, so the first path is the user's file.
    methods = (member for member in vars(cls).values() if inspect.isfunction(member))
    paths = [path for method in methods if (path := Path(method.__code__.co_filename)).is_file()]
    module = ast.parse(paths[0].read_bytes() if paths else "")
    definitions: list[ast.stmt] = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    ]
    for definition in definitions:  # A breadth-first search: the list grows during the loop.
        used_names = _collect_names(definition, ast.Load)
        definitions += [
            statement
            for statement in module.body
            if statement not in definitions and used_names & _get_defined_names(statement)
        ]
    source = "".join(map(ast.unparse, definitions))
    return hashlib.sha256(source.encode()).hexdigest()[:_CHECKSUM_LENGTH]


def _get_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    return _collect_names(statement, ast.Store)


def _collect_names(root: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {
        node.id
        for node in ast.walk(root)
        if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    }
