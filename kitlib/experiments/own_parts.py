"""Telling whether a user's own model, predictor, loss or augmentation has changed.

A part counts as unchanged only if its source, the plain values named there, and its results on a fixed trial are.
"""

import contextlib
import functools
import inspect
import io
import json
import operator
import pickle
import random
import re
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor, nn

from kitlib.base.errors import blaming
from kitlib.files.audio import RATE
from kitlib.files.storage import fingerprint
from kitlib.recipes import Recipe

Description = dict[str, Any]  # `source`, a digest; `values` by name; `trial`, numbers or None
_LIBRARIES = ("builtins", "torch", "torchaudio", "torchvision", "timm", "kitlib", "numpy", "pandas")
_NETWORKS = {"model", "predictor"}
_CALLS = 16  # of a loss or an augmentation, which may act on only some batches
_LONGEST_VALUE = 200  # characters; a longer one is stored as a digest
_ROUNDING = 2e-4  # by which two machines' trials may differ
_FRESH_GENERATORS = {np.random.Generator: np.random.default_rng, np.random.RandomState: np.random.RandomState}


def has_own_network(parts: Iterable[str]) -> bool:
    """Whether one of the parts of these names takes the place of the recipe's network."""
    return not _NETWORKS.isdisjoint(parts)


def describe_parts(parts: dict[str, Any], recipe: Recipe, n_classes: int) -> dict[str, Description]:
    """By the name of each part that is given."""
    if not parts:
        return {}
    described = {}
    # In another process, so that a part's counters and random numbers are as the user left them.
    with ProcessPoolExecutor(1) as process:
        for name, part in parts.items():
            methods = _methods(part) + _methods(_built(name, part, recipe, n_classes))
            source = fingerprint([_source(function) for function, _ in methods])
            values = _plain_values(part, methods)
            described[name] = {"source": source, "values": values, "trial": None}
            with contextlib.suppress(Exception):  # if it is the part's fault, training will show it
                described[name]["trial"] = process.submit(
                    _repeated_trial, name, _pickled(part), recipe, n_classes
                ).result()
    return described


def doubt(stored: Description, now: Description) -> str:
    """Why a part may have changed since a run was stored; empty if it has not."""
    for key in sorted(stored["values"].keys() & now["values"].keys()):
        if stored["values"][key] != now["values"][key]:
            return f"has {key} {stored['values'][key]} -> {now['values'][key]}"
    if stored["trial"] is None or now["trial"] is None:
        return "has no repeatable trial to be compared by"
    if stored["source"] != now["source"]:
        return "has another source"
    if len(stored["trial"]) != len(now["trial"]) or not np.allclose(stored["trial"], now["trial"], 0, _ROUNDING):
        return "gives other results on a fixed trial"
    return ""


def behaviour(part: Description) -> object:
    """What the folds of one experiment agree in. A part may well read the run's name or fold, which are no floats."""
    results = [round(100 * number) for number in part["trial"]] if part["trial"] else part["source"]
    floats = {name: value for name, value in part["values"].items() if re.fullmatch(r"-?\d+\.\d+", value)}
    return [results, floats]


def _built(name: str, part: Any, recipe: Recipe, n_classes: int) -> Any:
    """The module that a model or a predictor makes. Other parts are called as they are."""
    if name not in _NETWORKS or isinstance(part, nn.Module):
        return part
    with blaming(f"Your {name} cannot be made"):
        return part(n_classes) if name == "model" else part(recipe.bands, n_classes)


def _methods(part: Any) -> list[tuple[Callable, object]]:
    """The user's functions that make up a part, each with its `self`. A notebook's classes have no source."""
    if isinstance(part, functools.partial):
        return _methods(part.func)
    if inspect.isfunction(part) or inspect.ismethod(part):
        return [(part, getattr(part, "__self__", None))]
    layers = part.modules() if isinstance(part, nn.Module) else [part]
    by_class = {kind: layer for layer in layers for kind in type(layer).__mro__}
    return [
        (function, layer)
        for kind, layer in by_class.items()
        if kind.__module__.split(".")[0] not in _LIBRARIES
        for function in vars(kind).values()
        if inspect.isfunction(function)
    ]


def _source(function: Callable) -> str:
    with contextlib.suppress(OSError, TypeError):  # typed at a prompt
        return inspect.getsource(function)
    return function.__qualname__


def _plain_values(part: Any, methods: list[tuple[Callable, object]]) -> dict[str, str]:
    """Numbers and texts, and lists and dicts of them, as JSON. They may act late or seldom, unseen by the trial."""
    named: dict[str, object] = {}
    for function, owner in methods:
        named |= _named_values(function, owner)
    if isinstance(part, functools.partial):
        named |= {"arguments": part.args} | part.keywords
    values = {}
    for name, value in named.items():
        with contextlib.suppress(TypeError, ValueError):  # a tensor or a module is left to the trial
            text = json.dumps(value, sort_keys=True)
            values[name] = text if len(text) <= _LONGEST_VALUE else fingerprint(text)
    return values


def _named_values(function: Callable, owner: object) -> dict[str, object]:
    """A function's defaults, and what is behind names such as `GAMMA`, `cfg.warm_up` and `self.alpha` in it."""
    outer = inspect.getclosurevars(function)
    roots = {**outer.globals, **outer.nonlocals, "self": owner}
    values = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for root, attributes in re.findall(r"(?<![\w.])(\w+)((?:\.\w+)*)", _source(function)):
        with contextlib.suppress(KeyError, AttributeError):
            values[root + attributes] = operator.attrgetter(attributes[1:])(roots[root]) if attributes else roots[root]
    return values


class _WithFreshGenerators(cloudpickle.Pickler):
    """A part's own random generator is no setting: it moves on with every fold that is trained."""

    def reducer_override(self, value: object) -> Any:
        make = (_FRESH_GENERATORS | {random.Random: random.Random}).get(type(value))
        return (make, (0,)) if make else super().reducer_override(value)


def _pickled(part: object) -> bytes:
    _WithFreshGenerators(buffer := io.BytesIO()).dump(part)
    return buffer.getvalue()


def _repeated_trial(name: str, pickled: bytes, recipe: Recipe, n_classes: int) -> list[float] | None:
    """None if two trials differ. A part that holds tensors of a GPU is tried there."""
    device = "cuda" if b"cuda:" in pickled else "cpu"
    first, second = (_trial(name, pickle.loads(pickled), recipe, n_classes, device) for _ in range(2))
    return first if np.allclose(first, second, 0, _ROUNDING) else None


@torch.no_grad()
def _trial(name: str, part: Any, recipe: Recipe, n_classes: int, device: str) -> list[float]:
    """Two numbers for each of its outputs on seeded noise: the logarithm of its RMS, and a random projection."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    size = recipe.batch_size
    samples = round(recipe.excerpt_s * RATE)
    targets = (torch.rand(size, n_classes) < 0.3).float()
    shape = {"loss": (size, n_classes), "predictor": (2, 1, recipe.bands, samples // recipe.hop), "model": (2, samples)}
    noise = torch.randn(shape.get(name, (size, samples))) * (2 if name in ("loss", "predictor") else 0.05)
    part = _built(name, part, recipe, n_classes)
    if name in ("predictor", "model"):
        return _summary([part.to(device)(noise.to(device))])
    calls = (part(noise.to(device, copy=True), targets.to(device, copy=True)) for _ in range(_CALLS))
    if name == "loss":
        return _summary([torch.stack(list(calls))])
    return np.mean([_summary(outputs) for outputs in calls], axis=0).tolist()


def _summary(outputs: Iterable[Tensor]) -> list[float]:
    numbers = []
    for output in outputs:
        values = output.double().flatten().nan_to_num().cpu().numpy()
        level = np.sqrt(np.mean(values**2)) + 1e-12
        direction = np.random.default_rng(0).standard_normal(len(values))
        numbers += [float(np.log(level)), float(values @ direction / level / len(values) ** 0.5)]
    return numbers
