"""Frozen dataclasses of settings, checked against their annotations."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, Literal, NewType, Self, get_args, get_origin

from kitlib.base.errors import KitError, check_choice

# A number's annotation holds its lowest and highest value.
Share = Annotated[float, 0, 1]
Amount = Annotated[float, 0, math.inf]
Positive = Annotated[float, 1e-12, math.inf]
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Name = NewType("Name", str)  # of a class: YAML reads 47158 as a number


@dataclasses.dataclass(frozen=True)
class Checked:
    """Keeps each field in its one spelling, so that 5 and 5.0, or a list and a tuple, are the same setting."""

    noun: ClassVar[str] = "setting"  # for messages

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field.name, getattr(self, field.name), field.type))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def replace(self, **changes: Any) -> Self:
        """A copy with `changes`. A misspelt name is an error that names the nearest one."""
        for name in changes:
            check_choice(self.noun, name, self.names())
        return dataclasses.replace(self, **changes)


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as its annotation `hint` asks for it, or an error that gives its `name`."""
    form = get_origin(hint)
    parts = get_args(hint)
    if form is Annotated:
        return _number(name, value, *parts)
    if hint is Name:
        return str(value)
    if form is tuple:
        value = [value] if parts[0] is Name and isinstance(value, str | int) else value
        any_length = parts[-1] is ...
        if not isinstance(value, list | tuple) or not (any_length or len(value) == len(parts)):
            raise KitError(f"{name} must be a list{'' if any_length else f' of {len(parts)}'}, not {value!r}.")
        return tuple(checked(f"each of {name}", item, parts[0]) for item in value)
    if form is dict:
        return {str(key): checked(f"{name}: {key}", item, parts[1]) for key, item in checked(name, value, dict).items()}
    if form is Literal:
        if isinstance(value, bool) and "on" in parts:
            return "on" if value else "off"  # papermill's YAML reads these words as booleans
        check_choice(name, value, parts)
    elif not isinstance(value, hint):
        raise KitError(f"{name} must be a {hint.__name__}, not {value!r}.")
    return value


def _number(name: str, value: Any, kind: type, low: float, high: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if not (low <= number <= high and math.isfinite(number) and kind(number) == number):
        start = "above 0" if 0 < low < 1e-9 else f"from {low:g}"
        span = f"{start} to {high:g}" if math.isfinite(high) else start
        raise KitError(f"{name} must be a {'whole number' if kind is int else 'number'} {span}, not {value!r}.")
    return kind(number)
