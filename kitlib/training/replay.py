"""CUDA graphs: a GPU is done with a network's small kernels sooner than Python can launch them one by one."""

import gc
import warnings

import torch
from torch import Tensor, nn


class _InPrecision(nn.Module):
    """What gets recorded. PyTorch replaces its `forward`, and the model must keep its own."""

    def __init__(self, learner: nn.Module, autocast: torch.autocast) -> None:
        super().__init__()
        self.learner, self.autocast = learner, autocast

    def forward(self, *inputs: Tensor) -> Tensor:
        with self.autocast:  # only here: around the recording it would round the gradients of float32 layers too
            return self.learner(*inputs)


class Replayed(nn.Module):
    """A `learner` whose forward and backward passes are recorded once, and replayed for waves of the same shape.

    The `autocast` must have its cache off, and no other thread may use the GPU meanwhile.
    """

    def __init__(self, learner: nn.Module, inputs: tuple[Tensor, ...], autocast: torch.autocast) -> None:
        super().__init__()
        gc.collect()  # an earlier run's graphs hold memory, and must not be freed during the recording
        self.learner, recorded = learner, _InPrecision(learner, autocast)
        statistics = [buffer.clone() for buffer in learner.buffers()]
        self.shape = inputs[0].shape if _never_waits(recorded, inputs) else None
        if self.shape:
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # recording has its own stream
            self.replay = torch.cuda.make_graphed_callables(recorded, inputs).forward  # type: ignore[union-attr]
        for buffer, before in zip(learner.buffers(), statistics):  # the norms took in the trial passes
            buffer.copy_(before)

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
