"""What makes a training step faster, and changes nothing that it computes but for rounding."""

import contextlib
import ctypes
import functools
import gc
import platform
import warnings
from collections.abc import Callable

import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional as F

from kitlib.base.parallel import usable_cores

GPU_STRETCH = 20  # steps that are queued on a GPU before the host waits for their losses
_MOST_READERS = 12
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def reader_count(device: torch.device, processes: int) -> int:
    """How many threads or processes read audio for one model. Without a GPU, most cores are for that model."""
    cores = usable_cores() // processes
    return min(_MOST_READERS, max(2, cores) if device.type == "cuda" else max(1, cores // 4))


def keep_freed_memory() -> None:
    """For the next batch and its activations. Clearing their pages again costs a quarter of the reading time."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


def half_precision(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """What the network is trained in: bf16 where that is faster, or else fp16 on a GPU."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # On a CPU it pays only for wide, dense convolutions: ResNet-18's step takes 0.6 of the time, EfficientNet's 1.2.
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    is_dense = all(layer.groups == 1 for layer in layers) and any(layer.in_channels >= 128 for layer in layers)
    return torch.bfloat16 if is_dense and torch.cpu._is_avx512_bf16_supported() else None


def cudnn_tuning() -> contextlib.AbstractContextManager:
    """cuDNN's search for its fastest kernels. It is for training's one shape, since each takes up to half a minute."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


def norm_snapshot(model: nn.Module) -> Callable[[], object]:
    """A function that puts the batch norms' statistics back, in place, to what they are now."""
    statistics = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return functools.partial(model.load_state_dict, statistics, strict=False)


class _ChannelsLastSqueezeExcite(SqueezeExcite):
    """timm's mean gives a channels-first gradient, which slows every element-wise operation before it."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        x = x.permute(0, 2, 3, 1)
        gate = self.gate(_as_linear(self.conv_expand, self.act1(_as_linear(self.conv_reduce, x.mean((1, 2))))))
        return (x * gate[:, None, None]).permute(0, 3, 1, 2)


def _as_linear(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.linear(x, conv.weight.flatten(1), conv.bias)


def tune_for_cpu(model: nn.Module) -> None:
    """Changes neither the weights nor what the model computes."""
    for module in model.modules():
        if type(module) is SqueezeExcite:
            module.__class__ = _ChannelsLastSqueezeExcite
        elif isinstance(module, nn.SiLU):
            module.inplace = False  # in place, autograd first copies the input


class _InPrecision(nn.Module):
    """What gets recorded. PyTorch replaces its `forward`, and the model must keep its own."""

    def __init__(self, learner: nn.Module, autocast: torch.autocast) -> None:
        super().__init__()
        self.learner = learner
        self.autocast = autocast

    def forward(self, *inputs: Tensor) -> Tensor:
        with self.autocast:  # only here: around the recording it would round the gradients of float32 layers too
            return self.learner(*inputs)


class Replayed(nn.Module):
    """A `learner` whose forward and backward passes are recorded once as CUDA graphs, for waves of one shape.

    A GPU is done with a network's small kernels sooner than Python can launch them one by one.
    The `autocast` must have its cache off, and no other thread may use the GPU meanwhile.
    """

    def __init__(self, learner: nn.Module, inputs: tuple[Tensor, ...], autocast: torch.autocast) -> None:
        super().__init__()
        gc.collect()  # an earlier run's graphs hold memory, and must not be freed during the recording
        self.learner = learner
        recorded = _InPrecision(learner, autocast)
        forget_trial_passes = norm_snapshot(learner)
        self.shape = inputs[0].shape if _never_waits(recorded, inputs) else None
        if self.shape:
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # recording has its own stream
            self.replay = torch.cuda.make_graphed_callables(recorded, inputs).forward  # type: ignore[union-attr]
        forget_trial_passes()

    def forward(self, *inputs: Tensor) -> Tensor:
        return (self.replay if inputs[0].shape == self.shape else self.learner)(*inputs)


def _never_waits(learner: nn.Module, inputs: tuple[Tensor, ...]) -> bool:
    """A network that reads a value back from the GPU cannot be recorded."""
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        torch.cuda.set_sync_debug_mode("warn")
        try:
            learner(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return not any("called a synchronizing" in str(warning.message) for warning in caught)
