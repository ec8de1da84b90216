"""Reading the tensors in anyone's checkpoint. No pickled code is run."""

import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from kitlib.base.errors import KitError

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
