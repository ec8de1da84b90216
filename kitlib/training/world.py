"""Distributed training, as the loop sees it. `experiments/launch.py` starts the processes."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import distributed

Result = TypeVar("Result")


class World(NamedTuple):
    """This process among those that train one model. Rank 0 keeps the clock and writes the files."""

    rank: int
    size: int
    device: torch.device

    def broadcast(self, value: Result) -> Result:
        """Rank 0's value, on every process."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def mean(self, values: torch.Tensor) -> np.ndarray:
        """The mean of `values` over the processes."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values.cpu().numpy().astype(float) / self.size
