"""What makes a run this run: its settings, fold, seed, data, starting weights, and the user's own code."""

import contextlib
import functools
import inspect
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from kitlib.base.errors import listing
from kitlib.files.storage import fingerprint
from kitlib.recipes import Recipe

_LIBRARIES = ("builtins", "torch", "torchaudio", "torchvision", "timm", "kitlib", "numpy", "pandas")
_DEEPEST = 6
_SAME_MINUTES = 1.25  # a ratio


def difference(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """How a stored run.json differs from the one that is asked for, in words; empty if it is the same run."""
    theirs, ours = (info | Recipe().to_json() | info["recipe"] for info in (stored, asked))
    keys = [*Recipe.names(), "fold", "seed", "custom", "weights", "teacher_digests", *{"arguments"} & set(stored)]
    changes = [f"{key} {theirs.get(key)!r} -> {ours[key]!r}" for key in keys if theirs.get(key) != ours[key]]
    if stored["state"] == "finished" and not ours["steps"]:  # its length is its time
        minutes = stored.get("minutes") or stored["train_seconds"] / 60 / 0.95 + 0.3
        if not 1 / _SAME_MINUTES <= asked["minutes"] / minutes <= _SAME_MINUTES:
            changes.append(f"max_minutes {minutes:.3g} -> {asked['minutes']:.3g}")
    return listing(changes) if changes else "its recordings, labels or noise differ" * (theirs["data"] != ours["data"])


def describe_arguments(code: object) -> str:
    """A digest of the values that a user's own part works with: its attributes, defaults, closure and globals."""
    return fingerprint(_values(code, _DEEPEST))


def _values(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, int | float | str | PurePath | np.generic):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return fingerprint(repr(value.tolist()))
    if not depth or inspect.ismodule(value):
        return ""
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(key): _values(item, depth - 1) for key, item in items if not str(key).startswith("__")}
    if isinstance(value, functools.partial):
        return _values([value.func, value.args, value.keywords], depth)
    if inspect.ismethod(value):
        return _values([value.__self__, value.__func__], depth)
    is_own = str(getattr(value, "__module__", "builtins")).split(".")[0] not in _LIBRARIES
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return (
            [
                _parts(value),
                _values([value.__defaults__, value.__kwdefaults__, {**used.nonlocals, **used.globals}], depth),
            ]
            if is_own
            else value.__name__
        )
    if isinstance(value, nn.Module):  # its parameters may be random, and are learnt
        attributes = {key: item for key, item in vars(value).items() if key[0] != "_" and key != "training"}
        return _values(
            [attributes, dict(value.named_buffers(recurse=False)), dict(value.named_children()), type(value).forward],
            depth,
        )
    return _values([dict(getattr(value, "__dict__", {})), type(value).__call__], depth) if is_own else ""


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
