"""Global pooling: from local logits to one per class. `Timeline.pool` is the same arithmetic in NumPy."""

import math

import torch
from torch import Tensor, nn

_ATTENTION_BOUND = 5.0


class Pooling(nn.Module):
    """Pools over frequency rows and time together.

    `kind` is "lme", log(mean(exp(a x))) / a with sharpness a, or "max", "mean" or "attention".
    `learn` is "fixed", "learned" or "per_species"; the logarithm of a is learnt, which keeps a positive.
    """

    def __init__(self, kind: str, n_classes: int, sharpness: float = 1.0, learn: str = "fixed") -> None:
        super().__init__()
        self.kind = kind
        start = torch.full((n_classes if learn == "per_species" else 1,), math.log(sharpness))
        if kind == "lme" and learn != "fixed":
            self.log_sharpness: Tensor = nn.Parameter(start)
        else:
            self.register_buffer("log_sharpness", start, persistent=False)

    def split(self, local: Tensor) -> tuple[Tensor, ...]:
        """A predictor's output as (logits,), or as (logits, attention logits) from its two halves."""
        if self.kind != "attention":
            return (local,)
        logits, attention = local.chunk(2, dim=1)
        return logits, _ATTENTION_BOUND * torch.tanh(attention / _ATTENTION_BOUND)  # so that exp() stays finite

    def forward(self, local: Tensor) -> Tensor:
        """(batch, outputs, rows, steps) to (batch, classes)."""
        logits, *attention = self.split(local.flatten(2))
        if attention:
            return (logits * attention[0].softmax(2)).sum(2)
        if self.kind == "max":
            return logits.amax(2)
        if self.kind == "mean":
            return logits.mean(2)
        sharpness = self.log_sharpness.exp()
        return ((logits * sharpness[:, None]).logsumexp(2) - math.log(logits.shape[2])) / sharpness

    def stored_sharpness(self) -> list[float]:
        """The sharpness as `NetworkSpec` has it: -1 for the maximum, and 0 for a mean, weighted by attention or not."""
        if self.kind == "lme":
            return self.log_sharpness.exp().tolist()
        # A new kind must fail here, since it would otherwise be scored as another.
        return {"max": [-1.0], "mean": [0.0], "attention": [0.0]}[self.kind]
