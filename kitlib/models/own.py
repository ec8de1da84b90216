"""A user's own model: any module from waveforms to logits, made to look like the kit's to training and export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kitlib.base.errors import KitError
from kitlib.models.any_model import AnyModel

# Filter banks and transforms are made of these. Their powers overflow float16, and their quiet bands underflow it.
_FRONT_END_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot", "conv1d")
_LAYERS = ("linear", "conv1d", "conv2d")


class Watch(TorchFunctionMode):
    """Sees each torch call of a module that the kit does not know.

    `features`, (batch, channels, ...), is then what the last layer with outputs for all classes was fed.
    Under autocast, half precision begins at a learnt `Conv2d` or `Linear`, so the spectrogram stays in float32.
    """

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        self.features: Tensor | None = None

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        keywords = keywords or {}
        if name not in _LAYERS and name not in _FRONT_END_PRODUCTS:
            return function(*arguments, **keywords)
        tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        if name in _LAYERS and len(tensors[1]) % self.n_classes == 0:  # a layer's tensors are its input and weights
            fed = tensors[0] if tensors[0].ndim > 1 else tensors[0][None]
            self.features = fed.movedim(fed.ndim - 1, 1) if name == "linear" else fed
        is_learnt_layer = name not in _FRONT_END_PRODUCTS and tensors[1].requires_grad
        is_float32 = tensors and all(tensor.dtype == torch.float32 for tensor in tensors)
        if is_float32 and not is_learnt_layer and torch.is_autocast_enabled(tensors[0].device.type):
            with torch.autocast(tensors[0].device.type, enabled=False):
                return function(*arguments, **keywords)
        return function(*arguments, **keywords)


class OwnModel(AnyModel):
    """Waveforms (batch, samples) at 32 kHz to float32 logits (batch, classes), by the user's `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def logits_and_features(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        """The features, (batch, width), are the mean of what the classifier is fed; without one, the logits."""
        with Watch(self.n_classes) as watch:
            logits = self.network(waves.clone())  # it may normalise them in place
        wanted = f"Your model must return one tensor of logits, (batch, classes) = ({len(waves)}, {self.n_classes})"
        if not isinstance(logits, Tensor):
            raise KitError(f"{wanted}, and not a {type(logits).__name__}. Return the logits of the whole clip alone.")
        # Axes of size 1 do not matter: many models end with `squeeze()`.
        if list(logits.squeeze().shape) != [size for size in (len(waves), self.n_classes) if size != 1]:
            raise KitError(f"{wanted}, and not {tuple(logits.shape)}.")
        logits = logits.float().reshape(len(waves), self.n_classes)
        fed = watch.features
        if fed is None or len(fed) % len(waves):
            return logits, logits
        # A model that cuts each clip into pieces has a longer batch inside.
        return logits, fed.movedim(1, -1).reshape(len(waves), -1, fed.shape[1]).float().mean(1)

    def body_parameters(self) -> list[nn.Parameter]:
        """All but the layers whose size depends on the number of classes."""
        per_class = self.class_axes()
        return [parameter for name, parameter in self.named_parameters() if name not in per_class]
