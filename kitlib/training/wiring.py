"""Before time is spent: the loss is finite, and every weight that inference uses gets a gradient."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError, listing
from kitlib.training.augment import Batch
from kitlib.training.student import Student


def check_wiring(learner: nn.Module, batch_loss: Callable[[nn.Module, Batch], Tensor], batch: Batch) -> None:
    """Try a copy on one batch. Unused weights are frozen, or several GPUs would wait for their gradients."""
    trial = copy.deepcopy(learner)
    loss = batch_loss(trial.train(), batch)
    if not loss.isfinite():
        raise KitError(f"The loss of the first batch is {loss.item()}. Check the loss and the augmentation.")
    trained = _weights_behind(loss, trial)
    model = trial.model if isinstance(trial, Student) else trial
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's recurrent layers have no gradient in eval mode
        used = _weights_behind(model.eval()(batch.waves[:1].to(loss.device)).sum(), trial)
    if dead := [name for name in used if name not in trained]:
        raise KitError(f"These weights are used at inference, but training gives them no gradient: {listing(dead)}.")
    for name, parameter in learner.named_parameters():
        parameter.requires_grad_(name in trained)


def _weights_behind(value: Tensor, module: nn.Module) -> list[str]:
    """The names of the parameters that get a gradient from `value`."""
    module.zero_grad()
    if value.requires_grad:
        value.backward()
    return [name for name, parameter in module.named_parameters() if parameter.grad is not None]
