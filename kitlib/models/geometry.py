"""Measuring which frames a predictor's logits see. Time stamps rest on this, and not on annotations."""

import copy

import torch
from timm.layers.grn import GlobalResponseNorm
from timm.models.efficientvit_mit import LiteMLA
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.spectrogram import Geometry

# These norms, and EfficientViT's attention, see the whole input but move nothing in time.
_WHOLE_INPUT = (nn.GroupNorm, nn.InstanceNorm2d, GlobalResponseNorm, LiteMLA)


def measure_geometry(predictor: nn.Module, bands: int) -> Geometry:
    """Follow the gradients of two neighbouring logits back to the input, in a copy whose paths are all open."""
    probe = _opened(copy.deepcopy(predictor).cpu().eval())
    for frames in (512, 1024, 2048, 4096, 8192):
        image = torch.ones(1, 1, bands, frames, requires_grad=True)
        with torch.enable_grad():
            local = probe(image)
            middle, spans = (local.shape[3] - 1) // 2, []
            for step in (middle, middle + 1):
                (gradient,) = torch.autograd.grad(local[..., step].sum(), image, retain_graph=True)
                seen = (gradient[0, 0] != 0).any(0).nonzero()
                spans.append((int(seen.min()), int(seen.max())))
                if spans[-1][0] == 0 or spans[-1][1] == frames - 1:
                    break
            else:
                (first, last), stride = spans[0], spans[1][0] - spans[0][0]
                return Geometry(last - first + 1, stride, middle * stride - first)
    raise KitError("The predictor is not local: each of its logits depends on the whole input.")


def _opened(module: nn.Module) -> nn.Module:
    if isinstance(module, _WHOLE_INPUT):
        return nn.Identity()
    if isinstance(module, nn.MaxPool2d):
        return nn.AvgPool2d(module.kernel_size, module.stride, module.padding, module.ceil_mode)
    for name, child in module.named_children():
        setattr(module, name, _opened(child))
    for parameter in module.parameters(recurse=False):
        parameter.requires_grad_(False).copy_(torch.linspace(0.5, 1, parameter.numel()).view_as(parameter))
    if isinstance(module, nn.BatchNorm2d):
        module.reset_running_stats()
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
        module.register_forward_hook(_keep_open)
    return module


def _keep_open(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Outputs become 1 and gradients 0 or 1, so that no rectifier closes and nothing underflows."""
    if output.ndim < 4 or inputs[0].shape[2:] == (1, 1) or not output.requires_grad:
        return torch.ones_like(output)  # squeeze-excitation sees the whole input, but moves nothing in time
    output.register_hook(lambda gradient: (gradient != 0).to(gradient))
    return output - output.detach() + 1
