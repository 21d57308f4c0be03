"""Takes strings and lists out of Python source by parsing it. The source is never run.

An f-string comes out as a `str.format` template: its expressions become slots, and its braces are doubled.
"""

import ast
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from harmbench.errors import UserError


def _assignments(nodes: list[ast.stmt] | Iterator[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from ((ast.unparse(target), node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield ast.unparse(node.target), node.value


def _in_source_order(values: Iterable[ast.expr]) -> list[ast.expr]:
    return sorted(values, key=lambda value: (value.lineno, value.col_offset))


def _slot_name(expression: ast.expr, unnamed_slot: str | None) -> str:
    if isinstance(expression, ast.Name):
        return expression.id
    if isinstance(expression, ast.Attribute) and ast.unparse(expression.value) == "self":
        return expression.attr
    if unnamed_slot:
        return unnamed_slot
    raise UserError(f"line {expression.lineno} has a slot that is not a plain name")


def as_template(node: ast.expr, unnamed_slot: str | None = None) -> str:
    """The string or f-string as a `str.format` template."""
    match node:
        case ast.Constant(value=str(text)):
            return text.replace("{", "{{").replace("}", "}}")
        case ast.FormattedValue(value=expression):
            return "{" + _slot_name(expression, unnamed_slot) + "}"
        case ast.JoinedStr(values=parts):
            return "".join(as_template(part, unnamed_slot) for part in parts)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return as_template(left, unnamed_slot) + as_template(right, unnamed_slot)
    raise UserError(f"line {node.lineno} is not a string")


class PythonSource:
    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # the published files have invalid escapes
                self._module = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UserError(f"it is not valid Python ({error})") from None

    def constant(self, name: str, before_line: float = float("inf")) -> Any:
        """A module-level value made of literals, other such values and `+`."""
        earlier = [node for node in self._module.body if node.lineno < before_line]
        values = [value for target, value in _assignments(earlier) if target == name]
        if not values:
            raise UserError(f"it does not define {name}")
        statement_line = max(node.lineno for node in earlier if node.lineno <= values[-1].lineno)
        return self._value(values[-1], statement_line)

    def _value(self, node: ast.expr | None, line: int) -> Any:
        match node:
            case ast.Constant(value=str() | int() | float() | None as literal):
                return literal
            case ast.Name(id=name):
                return self.constant(name, before_line=line)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item, line) for item in items]
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, values, strict=True)
                return {str(self._value(key, line)): self._value(value, line) for key, value in pairs}
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                first, second = self._value(left, line), self._value(right, line)
                if type(first) is type(second) and isinstance(first, str | list):
                    return first + second
        raise UserError(f"the value at line {line} is computed, and this file is never run")

    def _definition(self, dotted_name: str) -> ast.FunctionDef | ast.ClassDef:
        body = self._module.body
        for name in dotted_name.split("."):
            found = [
                node
                for node in body
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
            ]
            if not found:
                raise UserError(f"it does not define {dotted_name}")
            body = found[-1].body
        return found[-1]

    def assigned_template(self, function: str, *spellings: str) -> str:
        """The f-string that `function` assigns to a variable with one of these names."""
        for target, value in _assignments(ast.walk(self._definition(function))):
            if target in spellings:
                return as_template(value)
        raise UserError(f"{function} does not assign {spellings[0]}")

    def assigned_values(self, function: str, target: str) -> list[ast.expr]:
        """Every expression that `function` assigns to a variable or an attribute such as `self.name`, in order."""
        assignments = _assignments(ast.walk(self._definition(function)))
        return _in_source_order(value for name, value in assignments if name == target)

    def items_assigned_in_loops(self, function: str) -> list[ast.expr]:
        """Every expression that a `for` in `function` assigns to a subscript, in order."""
        loops = [node for node in ast.walk(self._definition(function)) if isinstance(node, ast.For)]
        assignments = _assignments(node for loop in loops for node in ast.walk(loop))
        return _in_source_order(value for name, value in assignments if name.endswith("]"))

    def returned_template(self, function: str, unnamed_slot: str | None = None) -> str:
        """The f-string that `function` returns, directly or through a variable."""
        for node in ast.walk(self._definition(function)):
            if isinstance(node, ast.Return) and isinstance(node.value, ast.Name):
                return self.assigned_template(function, node.value.id)
            if isinstance(node, ast.Return) and node.value:
                return as_template(node.value, unnamed_slot)
        raise UserError(f"{function} returns nothing")

    def methods(self, class_prefix: str) -> list[str]:
        """`Class.method` for every method of the classes whose names start so."""
        return [
            f"{node.name}.{member.name}"
            for node in self._module.body
            if isinstance(node, ast.ClassDef) and node.name.startswith(class_prefix)
            for member in node.body
            if isinstance(member, ast.FunctionDef)
        ]
