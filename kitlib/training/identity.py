"""What makes a run this run: its settings, fold, seed, data, starting weights, and the user's own code."""

import contextlib
import functools
import inspect
import math
from pathlib import PurePath
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from kitlib.base.errors import listing
from kitlib.files.storage import fingerprint
from kitlib.recipes import Recipe

_LIBRARIES = ("builtins", "torch", "torchaudio", "torchvision", "timm", "kitlib", "numpy", "pandas")
_DEEPEST = 6
_MODULE_STATE = set(vars(nn.Module())) - {"_buffers", "_modules"}
_SAME_MINUTES = 1.25  # a ratio


def difference(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """How a stored run.json differs from the one that is asked for, in words; empty if it is the same run."""
    theirs, ours = (info | Recipe().to_json() | info["recipe"] for info in (stored, asked))
    keys = [*Recipe.names(), "fold", "seed", "custom", "weights", "teacher_digests", *{"arguments"} & set(stored)]
    changes = [f"{key} {theirs.get(key)!r} -> {ours[key]!r}" for key in keys if theirs.get(key) != ours[key]]
    was_sized_by_time = not ours["steps"] or (ours["finish_in_time"] and stored["steps"] < ours["steps"])
    if stored["state"] == "finished" and was_sized_by_time:
        # A run of 0.1.0 has only its time for steps.
        before = stored.get("minutes", stored["train_seconds"] / 60 / 0.95 + 0.3) or math.inf
        now = asked["minutes"] or math.inf
        if max(before, now) > _SAME_MINUTES * min(before, now):
            changes.append(f"max_minutes {before:.3g} -> {now:.3g}")
    return listing(changes) if changes else "its recordings, labels or noise differ" * (theirs["data"] != ours["data"])


def describe_arguments(code: object) -> str:
    """A digest of the values that a user's own part works with: its attributes, defaults, closure and globals."""
    return fingerprint(_values(code, _DEEPEST))


def _values(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, int | float | str | PurePath | np.generic):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray | pd.Series | pd.DataFrame):
        return fingerprint(repr((value if isinstance(value, torch.Tensor) else np.asarray(value)).tolist()))
    if not depth or inspect.ismodule(value):
        return ""
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(key): _values(item, depth - 1) for key, item in items if str(key)[:2] != "__" or key == "__call__"}
    if isinstance(value, functools.partial):
        return _values([value.func, value.args, value.keywords], depth)
    if inspect.ismethod(value):
        return _values([value.__self__, value.__func__], depth)
    is_own = str(getattr(value, "__module__", "builtins")).split(".")[0] not in _LIBRARIES
    if inspect.isfunction(value) and is_own:
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        used |= inspect.getclosurevars(value).nonlocals
        return [_parts(value), _values([value.__defaults__, value.__kwdefaults__, used], depth)]
    state = (
        {**({} if inspect.isclass(value) else vars(type(value))), **getattr(value, "__dict__", {})} if is_own else {}
    )
    if isinstance(value, nn.Module):  # its parameters may be random, and are learnt
        state = {key: item for key, item in (state | vars(value)).items() if key not in _MODULE_STATE}
    return _values(state, depth) if state else getattr(value, "__name__", "")


def _names(code: CodeType) -> list[str]:
    """The global names in a function, and in the comprehensions and functions inside it."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]


def describe_code(code: object) -> str:
    """A digest of a user's own part: of its source and layers."""
    return fingerprint(_parts(code))


def _parts(code: object) -> list[str]:
    if isinstance(code, functools.partial):
        return [*_parts(code.func), repr(code.args), repr(code.keywords)]
    if inspect.isroutine(code):
        with contextlib.suppress(OSError, TypeError):
            return [inspect.getsource(code)]
        return [code.__qualname__]
    # A notebook's classes have no source, but their methods do.
    layers = list(code.modules()) if isinstance(code, nn.Module) else [code]
    own = [kind for kind in dict.fromkeys(map(type, layers)) if kind.__module__.split(".")[0] not in _LIBRARIES]
    methods = [value for kind in own for value in vars(kind).values() if inspect.isfunction(value)]
    return [repr(code) if isinstance(code, nn.Module) else type(code).__name__, *sum(map(_parts, methods), [])]
