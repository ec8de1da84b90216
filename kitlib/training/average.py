"""A moving average of a model's weights."""

import copy

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kitlib.models.any_model import AnyModel


class WeightAverage(nn.Module):
    """`module` is the averaged model. It takes in the norms' statistics too, so they need no second pass."""

    def __init__(self, model: AnyModel, decay: float) -> None:
        super().__init__()
        self.module, self.decay = copy.deepcopy(model).eval(), min(decay, 1 - 1e-9)
        # Listed once: walking through the layers takes as long as a GPU's whole step.
        self._own, self._latest = (
            [values for values in one.state_dict().values() if values.is_floating_point()]
            for one in (self.module, model)
        )

    def update(self, steps: int) -> None:
        """As in Adam's bias correction, only the `steps` so far are weighed, and not the start."""
        get_ema_multi_avg_fn(1 - (1 - self.decay) / (1 - self.decay**steps))(self._own, self._latest, steps)
