"""What training, export and starting weights need of a model, whether a recipe or a user made it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.files.audio import RATE, trial_noise
from kitlib.recipes import Recipe


class AnyModel(nn.Module, ABC):
    """Waveforms (batch, samples) at 32 kHz to float32 logits (batch, classes). `build_model` sets the attributes."""

    recipe: Recipe
    n_classes: int
    remake: Callable[[int], "AnyModel"]  # the same layers for another number of classes

    def forward(self, waves: Tensor) -> Tensor:
        return self.logits_and_features(waves)[0]

    @abstractmethod
    def logits_and_features(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and (batch, width) features for distillation."""

    @abstractmethod
    def body_parameters(self) -> list[nn.Parameter]:
        """What may be pretrained, and so follows `pretrained_rate` and `freeze_steps`."""

    @torch.no_grad()
    def count_features(self) -> int:
        """The width of the features, from a trial on two excerpts of noise."""
        noise = torch.from_numpy(trial_noise(2 * round(self.recipe.excerpt_s * RATE)))
        was_training = self.training
        _, features = self.eval().logits_and_features(noise.view(2, -1).to(next(self.parameters()).device))
        self.train(was_training)
        return features.shape[1]

    def class_axes(self) -> dict[str, dict[int, int]]:
        """For each tensor that grows with the classes: those axes, each with its entries per class."""
        with torch.random.fork_rng(devices=[]):
            wider = self.remake(self.n_classes + 1).state_dict()
        return {
            key: {axis: extra for axis, extra in enumerate(np.subtract(wider[key].shape, tensor.shape)) if extra}
            for key, tensor in self.state_dict().items()
            if wider[key].shape != tensor.shape
        }
