"""Starting from weights: a published checkpoint, an outside one, or an earlier run. No pickled code is run."""

import pickle
import sys
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from kitlib.base.errors import KitError, listing
from kitlib.files.storage import read_document
from kitlib.models import panns
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.model import Model

# Checkpoints from before PyTorch 1.6, such as the published Cnn14, cannot be asked what they name.
_NUMPY = ["numpy.ndarray", "numpy.dtype"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]
State = dict[str, Tensor]


class _Ignored:
    """Stands in for each class or function that a pickle names, such as those of a best score or a configuration."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_tensors(path: Path) -> State:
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
        usual_places = [content.get(name) for name in ("model", "state_dict", "model_state_dict")]
        for place in (*usual_places, content, *content.values()):
            if isinstance(place, dict) and any(isinstance(value, Tensor) for value in place.values()):
                return {key: value for key, value in place.items() if isinstance(value, Tensor)}
    raise no_tensors


def load_weights(model: AnyModel, source: Path, classes: Sequence[str] = ()) -> None:
    """Fill a model, whose outputs are `classes`, from an earlier run's folder or from a checkpoint file.

    A run fills all of it, and the classes that both have keep their rows. A checkpoint fills a recipe's backbone.
    Of a user's own model or predictor it fills the whole, or else the backbone inside.
    """
    if source.is_dir():
        state = read_tensors(source / "model.safetensors")
        _load_run(model, state, classes, read_document(source / "run.json")["network"]["classes"], source)
        return
    # torch.compile adds this to the names, at any depth.
    state = {str(key).replace("_orig_mod.", ""): tensor for key, tensor in read_tensors(source).items()}
    if not isinstance(model, Model) or not isinstance(model.predictor, Predictor):
        _load_own(model, state, source)
    elif model.recipe.predictor in panns.PUBLISHED:
        wanted = [key for key in model.state_dict() if key.startswith(("predictor.body.", "frontend.band_norm."))]
        _load_strictly(model, panns.translate(model.recipe.predictor, state, source), wanted, source)
    else:
        _load_backbone(model, state, source)


def _load_backbone(model: Model, state: State, source: Path) -> None:
    """The checkpoint's classifier, for whatever classes, is left out."""
    body = model.get_submodule("predictor.body")
    backbone = getattr(body, "network", body)
    ours = backbone.state_dict()
    keys = _find(ours, state)
    if missing := [key for key in ours if key not in keys]:
        raise KitError(
            f"{source} does not fit this recipe's model. Keys missing or of another shape: {listing(missing, 3)}."
        )
    _load_found(backbone, keys, state)


def _load_run(model: AnyModel, state: State, classes: Sequence[str], its_classes: Sequence[str], source: Path) -> None:
    ours = model.state_dict()
    # Either run may lack the steady head, which starts by adding nothing, or a learnt sharpness.
    optional = ("steady.", "pooling.")
    state = {key: tensor for key, tensor in state.items() if key in ours or not key.startswith(optional)}
    state.pop("steady.classes", None)  # this mask is the new run's
    sharpness = "pooling.log_sharpness"
    if sharpness in state and len(state[sharpness]) == 1:  # one for all classes
        ours[sharpness][:] = state.pop(sharpness)
    elif sharpness in state and len(ours[sharpness]) == 1:
        del state[sharpness]
    for key, axes in model.class_axes().items():
        if key in state:
            state[key] = _with_shared_classes(ours[key], state[key], axes, classes, its_classes)
    _load_strictly(model, state, [key for key in ours if key in state or not key.startswith(optional)], source)


def _with_shared_classes(
    ours: Tensor, theirs: Tensor, axes: dict[int, int], classes: Sequence[str], its_classes: Sequence[str]
) -> Tensor:
    """A copy of `ours`, with the entries of `theirs` for the classes that both have."""
    if theirs.ndim != ours.ndim or any(theirs.shape[i] != ours.shape[i] for i in range(ours.ndim) if i not in axes):
        return theirs  # for the caller to refuse
    shared = [name for name in classes if name in its_classes]
    our_places = [list(range(size)) for size in ours.shape]
    their_places = [list(range(size)) for size in theirs.shape]
    for axis, per_class in axes.items():
        # An attention head is a second block of rows, after those of the logits.
        blocks = range(min(per_class, theirs.shape[axis] // len(its_classes)))
        our_places[axis] = [block * len(classes) + classes.index(name) for block in blocks for name in shared]
        their_places[axis] = [block * len(its_classes) + its_classes.index(name) for block in blocks for name in shared]
    merged = ours.clone()
    merged[np.ix_(*our_places)] = theirs[np.ix_(*their_places)]
    return merged


def _load_own(model: AnyModel, state: State, source: Path) -> None:
    """Fill the largest part that the checkpoint has whole. Only layers for another number of classes may differ."""
    per_class = model.class_axes()
    for name, part in _large_parts(model):
        ours = part.state_dict()
        keys = _find(ours, state, optional={key for key in ours if f"{name}.{key}" in per_class})
        if keys and all(key in keys or f"{name}.{key}" in per_class for key in ours):
            _load_found(part, keys, state)
            filled = {f"{name}.{key}" for key in keys}
            left = [key for key, _ in model.named_parameters() if key not in filled]
            unused = [key for key in state if key not in keys.values()]
            if left or unused:
                print(f"{source} does not fill: {listing(left)}. Unused in it: {listing(unused)}.", file=sys.stderr)
            return
    raise KitError(f"{source} does not fit your model: it has neither all of its tensors, nor all of its backbone's.")


def _large_parts(model: AnyModel) -> Iterator[tuple[str, nn.Module]]:
    """The submodules that hold at least a quarter of the weights in several layers, largest first."""
    sizes = {name: sum(map(Tensor.numel, part.parameters())) for name, part in model.named_modules()}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        part = model.get_submodule(name)
        if name and sizes[name] >= sizes[""] / 4 and (list(part.children()) or sizes[name] == sizes[""]):
            yield name, part


def _find(ours: State, theirs: State, optional: Collection[str] = ()) -> dict[str, str]:
    """For each of our keys that it has, the checkpoint's key, under the prefix that has the most of them."""
    prefixes = {key[: end + 1]: None for key in theirs for end, letter in enumerate(key) if letter == "."}
    matches = [_match_layers(ours, theirs, prefix, optional) for prefix in ["", *prefixes]]
    return max(matches, key=len)


def _match_layers(ours: State, theirs: State, prefix: str, optional: Collection[str]) -> dict[str, str]:
    """Pair our top layers with those under `prefix`: by name, or in order where `nn.Sequential` has numbered them."""
    our_layers = defaultdict[str, list[str]](list)
    for key in ours:
        our_layers[key.split(".")[0]].append(key)
    names = dict.fromkeys(key.removeprefix(prefix).split(".")[0] for key in theirs if key.startswith(prefix))
    their_layers = sorted(names, key=lambda name: int(name) if name.isdigit() else -1)
    found: dict[str, str] = {}
    for layer, keys in our_layers.items():
        renamed = [name for name in their_layers if name.isdigit() != layer.isdigit()]
        for name in [layer] if layer in their_layers else renamed:
            pairs = {key: prefix + name + key.removeprefix(layer) for key in keys}
            fitting = {
                key: other for key, other in pairs.items() if other in theirs and _fits(theirs[other], ours[key])
            }
            if name == layer or (fitting and all(key in fitting or key in optional for key in keys)):
                found |= fitting
                their_layers.remove(name)
                break
    return found


def _fits(theirs: Tensor, ours: Tensor) -> bool:
    """A first convolution for colour pictures fits one for a single channel."""
    if theirs.ndim == 4 and theirs.shape[1] == 3 and ours.shape == theirs[:, :1].shape:
        return True
    return theirs.shape == ours.shape


def _load_found(part: nn.Module, keys: dict[str, str], state: State) -> None:
    ours = part.state_dict()
    for key, their_key in keys.items():
        theirs = state[their_key]
        ours[key].copy_(theirs if theirs.shape == ours[key].shape else adapt_input_conv(1, theirs))


def _load_strictly(model: AnyModel, state: State, wanted: list[str], source: Path) -> None:
    ours = model.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [key for key in wanted if key in state and state[key].shape != ours[key].shape],
    }
    if any(faults.values()):
        details = "; ".join(f"{fault}: {listing(keys, 3)}" for fault, keys in faults.items() if keys)
        raise KitError(f"{source} does not fit this recipe's model. Keys {details}.")
    model.load_state_dict(state, strict=False)
