"""A notebook's parameters as they were meant. papermill's `-p` gives only numbers and text, under any name."""

import ast
import contextlib
import json
from typing import Any

import yaml

from kitlib.base.errors import KitError, check_choice

INJECTED = "# Parameters\n"  # how the cell starts that papermill adds after the notebook's own


def check_parameters(namespace: dict[str, Any]) -> None:
    """Give each parameter that papermill set the type of its default, or raise. A notebook passes its `globals()`.

    Lists and dictionaries may come as Python, JSON or YAML text. A parameter whose default is None takes any type.
    """
    cells = namespace.get("In", [])  # IPython's history
    injected = max((index for index, source in enumerate(cells) if source.startswith(INJECTED)), default=0)
    known: dict[str, Any] = {}
    for source in cells[:injected]:
        with contextlib.suppress(SyntaxError):
            known = assignments(source) | known
    if known:
        names = [name for name in assignments(cells[injected]) if not name.startswith("PAPERMILL_")]
        namespace.update(convert_all({name: namespace[name] for name in names}, known))


def convert_all(given: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """The `given` parameters, with the types of the `known` defaults."""
    for name in given:
        check_choice("parameter", name, known)
    return {name: convert(name, value, known[name]) for name, value in given.items()}


def assignments(source: str) -> dict[str, Any]:
    """The value of each name that some code assigns; None where it is computed. Nothing is run."""
    values: dict[str, Any] = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values[name] = None
                with contextlib.suppress(ValueError):
                    values[name] = ast.literal_eval(value)
    return values


def convert(name: str, given: Any, default: Any) -> Any:
    """The value `given` for a parameter, with the type of its `default`."""
    if name.endswith("_minutes") and default is None:
        default = 0.0
    elif name == "rounds":  # a number, or a list
        default = None
    value = _parse(given) if isinstance(given, str) and not isinstance(default, str) else given
    if value is None or value == "":
        return type(default)() if isinstance(default, str | list | dict) else None
    match default, value:
        case (None, _) | (str(), str()) | (dict(), dict()):
            return value
        case list(), list() | tuple():
            return list(value)
        case [int() | float(), *_], int() | float():
            return [value]
        case list(), str() | int() | float() if isinstance(given, str) and not given.startswith("["):
            return [given]
        case bool(), _:
            if value in (0, 1):
                return bool(value)
            wanted = "true or false"
        case int() | float(), _:
            if type(value) in (int, float) or value == "all":  # as in fold="all"
                return value
            wanted = "a number"
        case (str(), _) | (list(), int() | float()):  # papermill reads `-p name 0572` as 572
            wanted = "text (give it with papermill's -r in place of -p, or in quotes in YAML)"
        case dict(), _:
            wanted = """a dictionary, such as '{"name": 1}'"""
        case list(), _:
            wanted = "a list"
        case _:
            return value
    raise KitError(f"{name} must be {wanted}, not {given!r}.")


def _parse(text: str) -> Any:
    """The number, truth value, list or dictionary that `text` spells, or else `text` itself."""
    for read in (json.loads, ast.literal_eval, int, lambda text: yaml.load(text, _Yaml)):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, yaml.YAMLError):
            value = read(text)
            return value if value is None or isinstance(value, int | float | list | tuple | dict) else text
    return text


class _Yaml(yaml.SafeLoader):
    """YAML in which 0572 is a name, and no octal number."""

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        return node.value if node.value.startswith("0") and node.value != "0" else super().construct_yaml_int(node)


_Yaml.add_constructor("tag:yaml.org,2002:int", _Yaml.construct_yaml_int)
