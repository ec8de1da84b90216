"""The `weights` that a run starts from: an earlier run's, or anyone's checkpoint."""

import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from timm.models import adapt_input_conv
from torch import Tensor

from kitlib.base.errors import KitError, blaming, listing
from kitlib.files.checkpoints import State, read_tensors
from kitlib.files.storage import read_document
from kitlib.models import panns
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.model import Model


def load_weights(model: AnyModel, source: Path, classes: Sequence[str] = ()) -> None:
    """Fill a model, whose outputs are `classes`, from an earlier run's folder or from a checkpoint file.

    A run fills all of it, and the classes that both have keep their rows. A checkpoint fills a recipe's backbone.
    Of a user's own model or predictor it fills the whole, or else the backbone inside.
    """
    if source.is_dir():
        with blaming(f"{source} does not fit this recipe's model"):
            model.load_state_dict(_from_run(model, source, classes))
    elif not isinstance(model, Model) or not isinstance(model.predictor, Predictor):
        _fill_first_that_fits(model, _large_parts(model), source)
    elif model.recipe.predictor in panns.PUBLISHED:
        panns.load(model, source)
    else:
        backbone = "predictor.body.network" if hasattr(model.predictor.body, "network") else "predictor.body"
        _fill_first_that_fits(model, [backbone], source)


def _from_run(model: AnyModel, folder: Path, classes: Sequence[str]) -> State:
    """A run's tensors, laid out for the model's `classes`."""
    ours = model.state_dict()
    theirs = read_tensors(folder / "model.safetensors")
    its_classes = read_document(folder / "run.json")["network"]["classes"]
    # Either run may lack the steady head, which starts by adding nothing, or a learnt sharpness.
    optional = ("steady.", "pooling.")
    theirs = {key: tensor for key, tensor in theirs.items() if key in ours or not key.startswith(optional)}
    theirs.pop("steady.classes", None)  # this mask is the new run's
    sharpness = "pooling.log_sharpness"
    if sharpness in theirs and len(theirs[sharpness]) == 1:  # one for all classes
        ours[sharpness][:] = theirs.pop(sharpness)
    elif sharpness in theirs and len(ours[sharpness]) == 1:
        del theirs[sharpness]
    for key, axes in model.class_axes().items():
        if key in theirs:
            theirs[key] = _with_shared_classes(ours[key], theirs[key], axes, classes, its_classes)
    return {key: tensor for key, tensor in ours.items() if key.startswith(optional)} | theirs


def _with_shared_classes(
    ours: Tensor, theirs: Tensor, axes: dict[int, int], classes: Sequence[str], its_classes: Sequence[str]
) -> Tensor:
    """A copy of `ours`, with the entries of `theirs` for the classes that both have."""
    if theirs.ndim != ours.ndim or any(theirs.shape[i] != ours.shape[i] for i in range(ours.ndim) if i not in axes):
        return theirs  # which `load_state_dict` refuses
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


def _large_parts(model: AnyModel) -> list[str]:
    """The submodules that hold all the weights, or at least a quarter of them in several layers. Largest first."""
    sizes = {name: sum(map(Tensor.numel, part.parameters())) for name, part in model.named_modules()}
    total = sizes.pop("")
    large = [
        name
        for name, size in sizes.items()
        if size == total or (size >= total / 4 and list(model.get_submodule(name).children()))
    ]
    return sorted(large, key=lambda name: -sizes[name])


def _fill_first_that_fits(model: AnyModel, parts: list[str], source: Path) -> None:
    """Fill the first part that the checkpoint has whole. Only layers for another number of classes may differ."""
    # torch.compile adds this to the names, at any depth.
    theirs = {str(key).replace("_orig_mod.", ""): tensor for key, tensor in read_tensors(source).items()}
    prefixes = dict.fromkeys(key[: end + 1] for key in theirs for end, letter in enumerate(key) if letter == ".")
    class_axes = model.class_axes()
    misfits = []
    for part in parts:
        ours = model.get_submodule(part).state_dict()
        per_class = {key for key in ours if f"{part}.{key}" in class_axes}
        their_keys = max((_match_layers(ours, theirs, prefix, per_class) for prefix in ["", *prefixes]), key=len)
        missing = [key for key in ours if key not in their_keys and key not in per_class]
        if their_keys and not missing:
            break
        misfits += [f"{part}.{key}" for key in missing]
    else:
        raise KitError(f"{source} does not fit your model. Keys missing or of another shape: {listing(misfits, 3)}.")
    for key, their_key in their_keys.items():
        tensor = theirs.pop(their_key)
        ours[key].copy_(tensor if tensor.shape == ours[key].shape else adapt_input_conv(1, tensor))
    filled = {f"{part}.{key}" for key in their_keys}
    left = [key for key, _ in model.named_parameters() if key not in filled]
    if left or theirs:
        print(f"{source} does not fill: {listing(left)}. Unused in it: {listing(theirs)}.", file=sys.stderr)


def _match_layers(ours: State, theirs: State, prefix: str, optional: Collection[str]) -> dict[str, str]:
    """For each of our keys that fits, theirs under a `prefix` such as "module.encoder.".

    Top layers are paired by name. Where only one side has them numbered, by `nn.Sequential`, they are paired in order.
    """
    our_layers = defaultdict[str, list[str]](list)
    for key in ours:
        our_layers[key.split(".")[0]].append(key)
    names = dict.fromkeys(key.removeprefix(prefix).split(".")[0] for key in theirs if key.startswith(prefix))
    unpaired = sorted(names, key=lambda name: int(name) if name.isdigit() else -1)
    found: dict[str, str] = {}
    for layer, keys in our_layers.items():
        candidates = [layer] if layer in unpaired else [name for name in unpaired if name.isdigit() != layer.isdigit()]
        for name in candidates:
            pairs = {key: prefix + name + key.removeprefix(layer) for key in keys}
            fitting = {
                key: other for key, other in pairs.items() if other in theirs and _fits(theirs[other], ours[key])
            }
            if name == layer or (fitting and all(key in fitting or key in optional for key in keys)):
                found |= fitting
                unpaired.remove(name)
                break
    return found


def _fits(theirs: Tensor, ours: Tensor) -> bool:
    """A first convolution for colour pictures fits one for a single channel."""
    is_for_colour = theirs.ndim == 4 and theirs.shape[1] == 3
    return theirs.shape == ours.shape or (is_for_colour and theirs[:, :1].shape == ours.shape)
