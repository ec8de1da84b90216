"""Measuring which frames a predictor's logits see. Time stamps rest on this, and not on annotations."""

import bisect
import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from timm.layers.grn import GlobalResponseNorm
from timm.models.efficientvit_mit import LiteMLA
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kitlib.base.errors import KitError
from kitlib.spectrogram import Geometry

# These norms, and EfficientViT's attention, see the whole input but move nothing in time.
_WHOLE_INPUT = (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, GlobalResponseNorm, LiteMLA)
_LENGTHS = (512, 1024, 2048, 4096, 8192)  # in frames


def measure_geometry(predictor: nn.Module, bands: int) -> Geometry:
    """Follow gradients where each logit sees a limited stretch of frames, and otherwise count the steps."""
    probe = copy.deepcopy(predictor).cpu().eval()
    # A recurrent layer's gradient fades out, which would pass for the end of what it sees.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in probe.modules())
    geometry = None if is_recurrent else _from_gradients(probe, bands)
    return geometry or _from_steps(probe, bands)


def _from_gradients(probe: nn.Module, bands: int) -> Geometry | None:
    """Follow two neighbouring logits back to the input. This opens all of the probe's paths, for good."""
    _open_paths(probe, bands)
    for frames in _LENGTHS:
        image = torch.ones(1, 1, bands, frames, requires_grad=True)
        with torch.enable_grad(), _AveragePooling():
            local = probe(image)
            middle = (local.shape[3] - 1) // 2
            if not middle or not local.requires_grad:
                continue
            seen = _frames_seen(local[..., middle], image)
            if seen and seen[0] > 0 and (following := _frames_seen(local[..., middle + 1], image))[-1] < frames - 1:
                stride = following[0] - seen[0]
                return Geometry(seen[-1] - seen[0] + 1, stride, middle * stride - seen[0])
    return None


class _AveragePooling(TorchFunctionMode):
    """In place of max pooling, which passes a gradient on to only one of the frames that it sees."""

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (F.max_pool1d, F.max_pool2d):
            average: Callable = F.avg_pool1d if function is F.max_pool1d else F.avg_pool2d
            return average(*arguments, keywords["stride"] or arguments[1], keywords["padding"], keywords["ceil_mode"])
        return function(*arguments, **keywords)


def _frames_seen(logits: Tensor, image: Tensor) -> list[int]:
    (gradient,) = torch.autograd.grad(logits.sum(), image, retain_graph=True)
    return (gradient[0, 0] != 0).any(0).nonzero().flatten().tolist()


def _open_paths(probe: nn.Module, bands: int) -> None:
    """Make each layer's outputs 1 and its gradients 0 or 1, so that no rectifier closes and nothing underflows."""
    shapes = defaultdict[nn.Module, set[torch.Size]](set)

    def keep_open(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        shapes[layer].add(output.shape)
        # Squeeze-excitation has one shape for inputs of any length. It sees them whole, but moves nothing in time.
        if len(shapes[layer]) == 1 or not output.requires_grad:
            return torch.ones_like(output)
        output.register_hook(lambda gradient: (gradient != 0).to(gradient))
        return output - output.detach() + 1

    for module in _simplified(probe).modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
            module.register_forward_hook(keep_open)
    with torch.no_grad():
        probe(torch.ones(1, 1, bands, _LENGTHS[0] * 3 // 4))  # so that the layers have seen another length


def _simplified(module: nn.Module) -> nn.Module:
    """With positive weights, and without norms over time."""
    if isinstance(module, _WHOLE_INPUT):
        return nn.Identity()
    for name, child in module.named_children():
        setattr(module, name, _simplified(child))
    for parameter in module.parameters(recurse=False):
        parameter.requires_grad_(False).copy_(torch.linspace(0.5, 1, parameter.numel()).view_as(parameter))
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        module.reset_running_stats()
    return module


@torch.no_grad()
def _from_steps(probe: nn.Module, bands: int) -> Geometry:
    """The geometry of an unpadded convolution that gives as many steps. Even padding has the same time stamps."""

    def steps(frames: int) -> int:
        return probe(torch.ones(1, 1, bands, frames)).shape[3]

    def first_length_with(count: int) -> int:
        return bisect.bisect_left(range(_LENGTHS[1]), count, lo=_LENGTHS[0], key=steps)

    count = steps(_LENGTHS[0]) + 1
    if steps(_LENGTHS[1]) <= count + 1:
        raise KitError("The predictor is not local: its number of steps does not follow the input's length.")
    length = first_length_with(count)
    stride = first_length_with(count + 1) - length
    return Geometry(max(1, length - (count - 1) * stride), stride, 0)
