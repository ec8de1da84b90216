"""A digest of a user's own predictor, loss or augmentation, so that editing it makes another run."""

import contextlib
import functools
import inspect

from torch import nn

from kitlib.storage import fingerprint

_LIBRARIES = ("builtins", "torch", "torchaudio", "torchvision", "timm", "kitlib")


def describe_code(code: object) -> str:
    """Covers its source, its arguments and its layers, but not the global names that it uses."""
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
