"""Distillation: a model with one more head, which learns a teacher's embeddings and is not exported."""

from torch import Tensor, nn
from torch.nn import functional as F

from kitlib.models.any_model import AnyModel

_WEIGHT = 10  # of the cosine distance, beside the loss on labels


class Student(nn.Module):
    """The head maps the model's features to the teacher's `dimensions`."""

    def __init__(self, model: AnyModel, dimensions: int) -> None:
        super().__init__()
        self.model = model
        self.head = nn.Linear(model.count_features(), dimensions)

    def forward(self, waves: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (batch, classes), and the weighted distance from `embeddings`; rows of zeros teach nothing."""
        logits, features = self.model.logits_and_features(waves)
        distances = 1 - F.cosine_similarity(self.head(features).float(), embeddings)
        return logits, _WEIGHT * (distances * embeddings.any(1)).mean()
