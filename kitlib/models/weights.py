"""Starting from weights: a published checkpoint, an outside one, or an earlier run. No pickled code is run."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor

from kitlib.base.errors import KitError, listing
from kitlib.models import panns
from kitlib.models.model import Model

# Checkpoints from before PyTorch 1.6, such as the published Cnn14, cannot be asked what they name.
_NUMPY = ["numpy.ndarray", "numpy.dtype"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]
_PER_CLASS = (
    "predictor.classifier.weight",
    "predictor.classifier.bias",
    "pooling.log_sharpness",
    "steady.classifier.weight",
)


class _Ignored:
    """Stands in for each class or function that a pickle names, such as those of a best score or a configuration."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or PyTorch file. Whatever else the file holds is ignored."""
    no_tensors = KitError(f"{path} is no checkpoint, or its tensors are inside objects. Pickled code is never run.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _NUMPY
        with torch.serialization.safe_globals([(_Ignored, name) for name in named]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise no_tensors from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise KitError(f"{path} cannot be read as a checkpoint: {error}") from error
    if isinstance(content, dict):
        for place in [*map(content.get, ("model", "state_dict", "model_state_dict")), content, *content.values()]:
            if isinstance(place, dict) and (state := {k: v for k, v in place.items() if isinstance(v, Tensor)}):
                return state
    raise no_tensors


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
    """Fill a model from a run's weights. Classes that both have keep their classifier and attention rows."""
    state, own = read_tensors(path), model.state_dict()
    shared = [name for name in classes if name in its_classes]
    our_rows, their_rows = ([list(names).index(name) for name in shared] for names in (classes, its_classes))
    for key in _PER_CLASS:
        theirs = state.pop(key, None)
        if key not in own:
            continue
        state[key] = ours = own[key].clone()
        if theirs is not None:
            if theirs.shape == (1,) and key == "pooling.log_sharpness":  # one for all classes
                ours[:] = theirs
            elif len(ours) >= len(classes):
                # An attention head is a second block of rows, after those of the logits.
                for our_block, their_block in zip(ours.split(len(classes)), theirs.split(len(its_classes))):
                    our_block[our_rows] = their_block[their_rows]
    # Either run may lack the steady head, which starts by adding nothing. Its mask is this run's.
    steady = {key: state.get(key, own[key]) for key in own if key.startswith("steady.") and key != "steady.classes"}
    state = {key: values for key, values in state.items() if not key.startswith("steady.")} | steady
    _load(model, state, [key for key in own if key != "steady.classes"], path)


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
