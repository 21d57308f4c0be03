"""Extracts strings and lists from Python source by parsing it. The source is never run.

An f-string is returned as a `str.format` template: its expressions become replacement fields, called slots here,
and its literal braces are doubled.
"""

import ast
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from harmbench.errors import UserError


def _find_assignments(nodes: list[ast.stmt] | Iterator[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yield the target, as source text, and the value of each assignment among these nodes."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from ((ast.unparse(target), node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield ast.unparse(node.target), node.value


def _sort_by_position(values: Iterable[ast.expr]) -> list[ast.expr]:
    return sorted(values, key=lambda value: (value.lineno, value.col_offset))


def _get_slot_name(expression: ast.expr, unnamed_slot: str | None) -> str:
    """Return the slot name for an f-string's expression: `x` for `x` or `self.x`, and otherwise `unnamed_slot`."""
    if isinstance(expression, ast.Name):
        return expression.id
    if isinstance(expression, ast.Attribute) and ast.unparse(expression.value) == "self":
        return expression.attr
    if unnamed_slot:
        return unnamed_slot
    raise UserError(f"line {expression.lineno} has a slot that is not a plain name")


def as_template(node: ast.expr, unnamed_slot: str | None = None) -> str:
    """Convert a string, an f-string or a sum of them to a `str.format` template.

    `unnamed_slot` names any slot whose expression is not a plain name. Without it, such a slot raises UserError, as
    does a node that is not a string.
    """
    match node:
        case ast.Constant(value=str(text)):
            return text.replace("{", "{{").replace("}", "}}")
        case ast.FormattedValue(value=expression):
            return "{" + _get_slot_name(expression, unnamed_slot) + "}"
        case ast.JoinedStr(values=parts):
            return "".join(as_template(part, unnamed_slot) for part in parts)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return as_template(left, unnamed_slot) + as_template(right, unnamed_slot)
    raise UserError(f"line {node.lineno} is not a string")


class PythonSource:
    """A parsed Python file. Its methods raise UserError if the file does not define what they look for."""

    def __init__(self, text: str) -> None:
        try:
            # The published files have invalid escape sequences, which Python warns about.
            with warnings.catch_warnings(action="ignore"):
                self._module = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UserError(f"it is not valid Python ({error})") from None

    def read_constant(self, name: str, before_line: float = float("inf")) -> Any:
        """Return the value last assigned to a module-level name before `before_line`.

        The value may consist of literals, other such constants and `+`.
        """
        earlier = [node for node in self._module.body if node.lineno < before_line]
        values = [value for target, value in _find_assignments(earlier) if target == name]
        if not values:
            raise UserError(f"it does not define {name}")
        statement_line = max(node.lineno for node in earlier if node.lineno <= values[-1].lineno)
        return self._evaluate(values[-1], statement_line)

    def _evaluate(self, node: ast.expr | None, line: int) -> Any:
        match node:
            case ast.Constant(value=str() | int() | float() | None as literal):
                return literal
            case ast.Name(id=name):
                return self.read_constant(name, before_line=line)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._evaluate(item, line) for item in items]
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, values, strict=True)
                return {
                    str(self._evaluate(key, line)): self._evaluate(value, line) for key, value in pairs
                }
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                first, second = self._evaluate(left, line), self._evaluate(right, line)
                if type(first) is type(second) and isinstance(first, str | list):
                    return first + second
        raise UserError(f"the value at line {line} is computed, and this file is never run")

    def _find_definition(self, dotted_name: str) -> ast.FunctionDef | ast.ClassDef:
        """Return the last definition of a function or class, given a name such as `Class.method`."""
        body = self._module.body
        for name in dotted_name.split("."):
            definitions = [
                node
                for node in body
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
            ]
            if not definitions:
                raise UserError(f"it does not define {dotted_name}")
            body = definitions[-1].body
        return definitions[-1]

    def read_assigned_template(self, function: str, *spellings: str) -> str:
        """Return the template of the f-string that `function` assigns to a variable with one of these names."""
        for target, value in _find_assignments(ast.walk(self._find_definition(function))):
            if target in spellings:
                return as_template(value)
        raise UserError(f"{function} does not assign {spellings[0]}")

    def find_assigned_values(self, function: str, target: str) -> list[ast.expr]:
        """Return every expression that `function` assigns to `target`, in source order.

        `target` is a variable, or an attribute such as `self.name`.
        """
        assignments = _find_assignments(ast.walk(self._find_definition(function)))
        return _sort_by_position(value for name, value in assignments if name == target)

    def find_items_assigned_in_loops(self, function: str) -> list[ast.expr]:
        """Return every expression that a `for` loop in `function` assigns to a subscript, in source order."""
        loops = [node for node in ast.walk(self._find_definition(function)) if isinstance(node, ast.For)]
        assignments = _find_assignments(node for loop in loops for node in ast.walk(loop))
        return _sort_by_position(value for name, value in assignments if name.endswith("]"))

    def read_returned_template(self, function: str, unnamed_slot: str | None = None) -> str:
        """Return the template of the f-string that `function` returns, directly or through a variable."""
        for node in ast.walk(self._find_definition(function)):
            if isinstance(node, ast.Return) and isinstance(node.value, ast.Name):
                return self.read_assigned_template(function, node.value.id)
            if isinstance(node, ast.Return) and node.value:
                return as_template(node.value, unnamed_slot)
        raise UserError(f"{function} returns nothing")

    def list_methods(self, class_prefix: str) -> list[str]:
        """Return `Class.method` for every method of the classes whose names start with `class_prefix`."""
        return [
            f"{node.name}.{member.name}"
            for node in self._module.body
            if isinstance(node, ast.ClassDef) and node.name.startswith(class_prefix)
            for member in node.body
            if isinstance(member, ast.FunctionDef)
        ]
