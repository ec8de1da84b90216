"""Mixing waveforms, a batch at a time on the training device. The front end holds the spectral augmentations."""

from typing import NamedTuple

import torch
from torch import Tensor

from kitlib.recipes import Recipe

LEVEL = 0.05  # the RMS that `equal_levels` gives
_SILENCE = 1e-6


class Batch(NamedTuple):
    waves: Tensor  # (batch, samples)
    targets: Tensor  # (batch, classes), from 0 to 1; NaN where it is unknown
    weights: Tensor  # (batch,), of each example in the loss
    noise: Tensor  # (batch, samples), or (batch, 0) where there is none
    noise_targets: Tensor  # (batch, classes): 0, or NaN for a class that may be in the noise
    embeddings: Tensor  # (batch, dimensions), a teacher's; (batch, 0) without one

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))


def augment(batch: Batch, recipe: Recipe) -> Batch:
    """Level, mix up and add noise, as the recipe says."""
    if recipe.echo > 1:
        batch = _shuffled(batch)
    if recipe.equal_levels or recipe.snr_db:  # a DC offset is no sound, and must not count in the levels
        batch = batch._replace(waves=without_dc(batch.waves), noise=without_dc(batch.noise))
    waves, targets, _, noise, _, embeddings = batch
    if recipe.equal_levels:
        waves = equal_level(waves)
        noise = equal_level(noise)
    if recipe.mixup:
        gains = mixup_gains(waves, recipe.mixup)
        waves = waves.addcmul(gains, waves.roll(1, 0))
        embeddings = embeddings.addcmul(gains, embeddings.roll(1, 0))
        targets = unite(targets, targets.roll(1, 0).where(gains > 0, 0))
    if noise.shape[1]:
        mix = add_background if recipe.snr_db else add_noise
        waves, audible = mix(waves, noise, recipe)
        targets = unite(targets.where(audible, 0), batch.noise_targets)
        embeddings = embeddings * audible
    if recipe.equal_levels and (recipe.compression != "log" or recipe.median in ("off", "offset")):
        # Other front ends hear the gain, and must learn with the levels that they will meet.
        waves = waves * (_rms(batch.waves) / LEVEL)
    return batch._replace(waves=waves, targets=targets, embeddings=embeddings)


def _shuffled(batch: Batch) -> Batch:
    """Each example gets another partner, and other noise. One that the loader gave no noise stays without."""
    order = shuffle_within_groups(batch.noise.any(1).float())
    of_example = ("waves", "targets", "weights", "embeddings")
    return batch._replace(**{name: getattr(batch, name)[order] for name in of_example})


def shuffle_within_groups(groups: Tensor) -> Tensor:
    """A random order in which each place gets a row of its own group, without waiting for the device."""
    by_group_at_random = (2 * groups + torch.rand_like(groups)).argsort()
    place_by_group = groups.argsort().argsort()
    return by_group_at_random[place_by_group]


def without_dc(waves: Tensor) -> Tensor:
    return waves - waves.mean(1, keepdim=True)


def _rms(waves: Tensor) -> Tensor:
    return (waves.norm(dim=1, keepdim=True) / max(1, waves.shape[1]) ** 0.5).clamp(min=_SILENCE)


def equal_level(waves: Tensor) -> Tensor:
    """Scale each example to the same RMS."""
    return waves * (LEVEL / _rms(waves))


def mixup_gains(waves: Tensor, share: float) -> Tensor:
    """(batch, 1): a `share` of the examples get another one added, at 0.3 to 1 of its level."""
    chance, gain = torch.rand(2, len(waves), 1, device=waves.device)
    return (chance < share) * (0.3 + 0.7 * gain)


def unite(targets: Tensor, others: Tensor) -> Tensor:
    """The labels of a mixture. A class stays unknown unless one of the two has it."""
    known = targets.fmax(others)
    return known.where(known > 0.5, targets.maximum(others))


def add_noise(waves: Tensor, noise: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The paper's mixing: (1 - p) waves + p noise, with p uniform in [0, `noise_mix`), or 1 for `noise_only`.

    With `noise_rescale` the noise first gets a peak uniform in [0, 1).
    Returns the mixtures, and a (batch, 1) mask of those that still hold their example.
    """
    p, chance, peak = torch.rand(3, len(waves), 1, device=waves.device)
    if recipe.noise_rescale:
        noise = noise * (peak / noise.abs().amax(1, keepdim=True).clamp(min=1e-6))
    audible = chance >= recipe.noise_only
    return waves.lerp(noise, torch.where(audible, p * recipe.noise_mix, 1.0)), audible


def add_background(waves: Tensor, noise: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """`add_noise` at a ratio of RMS that is uniform in `snr_db`. The level stays."""
    position, chance = torch.rand(2, len(waves), 1, device=waves.device)
    low, high = recipe.snr_db
    snr_db = low + position * (high - low)
    level = _rms(waves)
    noise_level = _rms(noise)
    audible = (chance >= recipe.noise_only) | (noise_level <= _SILENCE)
    mixed = (waves * audible).addcmul(level / noise_level * 10 ** (-snr_db / 20), noise)
    return mixed * (level / _rms(mixed)), audible
