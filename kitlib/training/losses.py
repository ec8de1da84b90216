"""Losses: logits and targets (batch, classes) to a value per example, per target, or for the whole batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from kitlib.competition.metrics import macro_auc

Loss = Callable[[Tensor, Tensor], Tensor]


def bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy, averaged over classes."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)


def focal(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy times the squared error. A square, unlike a fractional power, cannot give NaN."""
    errors = (targets - logits.sigmoid()).square()
    return (errors * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")).mean(1)


def softmax(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over the classes and "no call", whose logit is 0 and whose target is what the others leave.

    That anchor lets examples without a label count, and gives the logits' sigmoids a meaning.
    """
    total = targets.sum(1, keepdim=True)
    shares = torch.cat([targets / total.clamp(min=1), (1 - total).clamp(min=0)], dim=1)
    return F.cross_entropy(F.pad(logits, (0, 1)), shares, reduction="none")


def softmax_bce(logits: Tensor, targets: Tensor) -> Tensor:
    """A softmax orders the classes of an example, and binary cross-entropy sets their level.

    So the sigmoids are the probabilities. Unlike a softmax's, they can all be low for a strange call, and several high.
    """
    shares = targets / targets.sum(1, keepdim=True).clamp(min=1)
    return F.cross_entropy(logits, shares, reduction="none") + logits.shape[1] * bce(logits, targets)


LOSSES: dict[str, Loss] = {"bce": bce, "focal": focal, "softmax": softmax, "softmax_bce": softmax_bce}


def ignoring_unknown(loss: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    """Mask NaN targets out of any loss: they get a target of 0, and a logit that agrees with it."""
    return loss(logits.masked_fill(targets.isnan(), -30), targets.nan_to_num())


def mean_loss(loss: Loss, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """`weights` (batch,) scale each example's gradient, so they act on a loss of the whole batch too."""
    weighted = logits.detach().lerp(logits, weights[:, None])
    return ignoring_unknown(loss, weighted, targets).mean()


def held_out_scores(loss: Loss, logits: Tensor, targets: Tensor, batch_size: int) -> tuple[float | None, float | None]:
    """The mean loss and the macro AUC; None where there is nothing to judge."""
    if not len(logits):
        return None, None
    # In batches of mixed classes, as in training: a loss over pairs would not fit thousands of clips into memory.
    count = math.ceil(len(logits) / batch_size)
    batches = [slice(first, None, count) for first in range(count)]
    total = sum(loss(logits[rows], targets[rows]).mean().item() * len(logits[rows]) for rows in batches)
    auc = macro_auc(targets.cpu().numpy() > 0, logits.cpu().numpy())
    return total / len(logits), None if math.isnan(auc) else auc
