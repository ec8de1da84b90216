"""What makes a run this run: its settings, fold, seed, data, starting weights, and the user's own code."""

import contextlib
import functools
import inspect
from typing import Any

from torch import nn

from kitlib.base.errors import listing
from kitlib.files.storage import fingerprint
from kitlib.recipes import Recipe

_LIBRARIES = ("builtins", "torch", "torchaudio", "torchvision", "timm", "kitlib")


def difference(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """How a stored run.json differs from the one that is asked for, in words; empty if it is the same run."""
    theirs, ours = (info | Recipe().replace(**info["recipe"]).to_json() for info in (stored, asked))
    keys = [*Recipe.names(), "fold", "seed", "custom", "weights"]
    if changes := [f"{key} {theirs.get(key)!r} -> {ours[key]!r}" for key in keys if theirs.get(key) != ours[key]]:
        return listing(changes)
    return "its recordings, labels or noise differ" * (theirs["data"] != ours["data"])


def describe_code(code: object) -> str:
    """A digest of a user's own part: of its source, arguments and layers, but not of the globals that it uses."""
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
