"""Mixing waveforms, a batch at a time on the training device. The front end holds the spectral augmentations."""

from typing import NamedTuple

import torch
from torch import Tensor

from kitlib.recipes import Recipe

LEVEL = 0.05  # the RMS that `equal_levels` gives


class Batch(NamedTuple):
    waves: Tensor  # (batch, samples)
    targets: Tensor  # (batch, classes), from 0 to 1
    weights: Tensor  # (batch,), of each example in the loss
    noise: Tensor  # (batch, samples), or (batch, 0) where there is none

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))


def augment(batch: Batch, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Level, mix up and add noise, as the recipe says. Returns waves and targets."""
    waves, targets, noise = batch.waves, batch.targets, batch.noise
    if recipe.equal_levels:
        waves, noise = equal_level(waves), equal_level(noise)
    if recipe.mixup:
        waves, targets = mixup(waves, targets, recipe.mixup)
    if noise.shape[1]:
        waves, targets = add_noise(waves, targets, noise, recipe.noise_mix, recipe.noise_only, recipe.noise_rescale)
    if recipe.equal_levels and (recipe.compression, recipe.median) != ("log", "on"):
        # Other front ends hear the gain, and must learn with the levels that they will meet.
        waves = waves * (_rms(batch.waves) / LEVEL)
    return waves, targets


def _rms(waves: Tensor) -> Tensor:
    return (waves.norm(dim=1, keepdim=True) / max(1, waves.shape[1]) ** 0.5).clamp(min=1e-6)


def equal_level(waves: Tensor) -> Tensor:
    """Scale each example to the same RMS."""
    return waves * (LEVEL / _rms(waves))


def mixup(waves: Tensor, targets: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Add another example, at 0.3 to 1 of its level, to a `share` of them. The labels are united."""
    chance, gain = torch.rand(2, len(waves), 1, device=waves.device)
    mixed = chance < share
    return waves.addcmul(mixed * (0.3 + 0.7 * gain), waves.roll(1, 0)), targets.maximum(mixed * targets.roll(1, 0))


def add_noise(
    waves: Tensor, targets: Tensor, noise: Tensor, most: float, noise_only: float, rescale: bool
) -> tuple[Tensor, Tensor]:
    """(1 - p) waves + p noise, with p uniform in [0, most).

    A share `noise_only` gets p = 1 and no labels. With `rescale` the noise first gets a peak uniform in [0, 1).
    """
    p, chance, peak = torch.rand(3, len(waves), 1, device=waves.device)
    if rescale:
        noise = noise * (peak / noise.abs().amax(1, keepdim=True).clamp(min=1e-6))
    alone = chance < noise_only
    return waves.lerp(noise, torch.where(alone, 1.0, p * most)), targets * ~alone
