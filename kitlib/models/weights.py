"""Starting from weights: a published checkpoint, an outside one, or an earlier run. No pickled code is run."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor

from kitlib.base.errors import KitError, listing
from kitlib.models import panns
from kitlib.models.model import Model

# The published Cnn14 holds its sampler's NumPy arrays, pickled under NumPy 1's module name.
_RECONSTRUCT = (np.zeros(0).__reduce__()[0], "numpy.core.multiarray._reconstruct")
_NUMPY_ARRAYS: list = [np.ndarray, np.dtype, np.dtypes.Int64DType, _RECONSTRUCT]
_PER_CLASS = ("predictor.classifier.weight", "predictor.classifier.bias", "pooling.log_sharpness")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or PyTorch file."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_NUMPY_ARRAYS):
            content = torch.load(path, map_location="cpu", weights_only=True)
        state = next((content[key] for key in ("model", "state_dict", "model_state_dict") if key in content), content)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}
    except pickle.UnpicklingError as error:
        raise KitError(f"{path} is no checkpoint, or holds more than tensors. Pickled code is never run.") from error
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise KitError(f"{path} cannot be read as a checkpoint: {error}") from error


def load_checkpoint(model: Model, predictor: str, path: Path) -> None:
    """Fill the predictor's body from a checkpoint. Its classifier, for whatever classes, is left out."""
    state, own = read_tensors(path), model.state_dict()
    if predictor in panns.PUBLISHED:
        wanted = [key for key in own if key.startswith(("predictor.body.", "frontend.band_norm."))]
        return _load(model, panns.translate(predictor, state, path), wanted, path)
    # Others wrap a backbone under names of their own: find the prefix under which its first tensor lies.
    home = next(
        p for p in ("predictor.body.network.", "predictor.body.", "predictor.") if any(k.startswith(p) for k in own)
    )
    names = [key.removeprefix(home) for key in own if key.startswith(home)]
    prefixes = [key.removesuffix(names[0]) for key in state if key.endswith(names[0])]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in state for name in names), default="")
    found = {home + name: state[prefix + name] for name in names if prefix + name in state}
    if (stem := found.get(home + names[0])) is not None and stem.ndim == 4 and stem.shape[1] == 3:
        found[home + names[0]] = adapt_input_conv(1, stem)
    return _load(model, found, [home + name for name in names], path)


def load_earlier_run(model: Model, classes: Sequence[str], path: Path, its_classes: Sequence[str]) -> None:
    """Fill a model from a run's weights. Classes that both have keep their part of the classifier."""
    state, own = read_tensors(path), model.state_dict()
    shared = [(index, list(its_classes).index(name)) for index, name in enumerate(classes) if name in its_classes]
    for key in _PER_CLASS:
        theirs = state.pop(key, None)
        if key in own:
            state[key] = own[key].clone()
            if theirs is not None and len(own[key]) >= len(classes) and len(theirs) >= len(its_classes):
                state[key][[ours for ours, _ in shared]] = theirs[[index for _, index in shared]]
    _load(model, state, list(own), path)


def _load(model: Model, state: dict[str, Tensor], wanted: list[str], source: Path) -> None:
    own = model.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [key for key in wanted if key in state and state[key].shape != own[key].shape],
    }
    if any(faults.values()):
        details = "; ".join(f"{fault}: {listing(keys, 3)}" for fault, keys in faults.items() if keys)
        raise KitError(f"{source} does not fit this recipe's model. Keys {details}.")
    model.load_state_dict(state, strict=False)
