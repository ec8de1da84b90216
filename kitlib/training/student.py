"""Distillation: a model with one more head, which learns a teacher's embeddings and is not exported."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kitlib.base.errors import KitError
from kitlib.models.model import Model

_WEIGHT = 10  # of the cosine distance, beside the loss on labels


class Student(nn.Module):
    """The head maps the mean and the maximum of what the model's last convolution is fed."""

    def __init__(self, model: Model, dimensions: int) -> None:
        super().__init__()
        self.model = model
        self.head = nn.Linear(2 * self._classifier().in_channels, dimensions)

    def _classifier(self) -> nn.Conv2d:
        convolutions = [module for module in self.model.predictor.modules() if isinstance(module, nn.Conv2d)]
        if not convolutions:
            raise KitError("To learn a teacher's embeddings, the predictor must end in a Conv2d.")
        return convolutions[-1]

    def forward(self, waves: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (batch, classes), and the weighted distance from `embeddings`; rows of zeros teach nothing."""
        fed = list[Tensor]()
        with self._classifier().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0])):
            logits = self.model(waves)
        features = fed[-1][: len(waves)].flatten(2)
        own = self.head(torch.cat([features.mean(2), features.amax(2)], dim=1)).float()
        return logits, _WEIGHT * ((1 - F.cosine_similarity(own, embeddings)) * embeddings.any(1)).mean()
