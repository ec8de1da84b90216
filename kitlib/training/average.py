"""EMA: a moving average of a model's weights."""

import copy

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kitlib.models.any_model import AnyModel


class WeightAverage(nn.Module):
    """`module` is the averaged model. It takes in the norms' statistics too, so they need no second pass."""

    def __init__(self, model: AnyModel, decay: float) -> None:
        super().__init__()
        self.module = copy.deepcopy(model).eval()
        self.decay = min(decay, 1 - 1e-9)
        # Listed once: walking through the layers takes as long as a GPU's whole step.
        self._averaged = _float_tensors(self.module)
        self._latest = _float_tensors(model)

    def update(self, steps: int) -> None:
        """As in Adam's bias correction, only the `steps` so far are weighed, and not the start."""
        corrected_decay = 1 - (1 - self.decay) / (1 - self.decay**steps)
        get_ema_multi_avg_fn(corrected_decay)(self._averaged, self._latest, steps)


def _float_tensors(model: nn.Module) -> list[Tensor]:
    """Each once, though a layer may have two names."""
    tensors = [*model.parameters(), *model.buffers()]
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
