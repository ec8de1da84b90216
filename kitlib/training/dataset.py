"""What a run learns from, and what it is validated on. No audio is decoded here."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kitlib.recipes import Recipe
from kitlib.training.clips import Clip

NOISE_SOURCES = ("files", "no_call", "soundscapes", "synthetic")


@dataclass(frozen=True)
class Pool:
    """Clips to draw from, with their `targets` (clips, classes), relative `chances` and loss `weights` (clips,)."""

    clips: list[Clip]
    targets: np.ndarray  # from 0 to 1; NaN where it is unknown
    chances: np.ndarray
    weights: np.ndarray
    origin: str = ""  # stands for the `targets` if they are a model's: their last bits differ between machines


@dataclass(frozen=True)
class Noise:
    """The backgrounds that a run may mix in."""

    files: list[Clip]
    no_call: list[Clip]
    soundscapes: list[Clip]  # unlabelled: their events are taken out
    steady_classes: np.ndarray  # (classes,), a mask of those that may stay in such a background

    def shares(self, recipe: Recipe) -> np.ndarray:
        """Of each of `NOISE_SOURCES`. All are 0 if no noise is mixed in."""
        # Made-up noise stands for sites that training never meets, and it alone is sure to hold no frog.
        made_up = bool(recipe.backgrounds and recipe.noise_mix)
        shares = np.array([bool(self.files), bool(self.no_call), bool(self.soundscapes), made_up], float)
        others = shares.sum() - shares[1]
        if recipe.site_noise and self.no_call and others:
            shares *= (1 - recipe.site_noise) / others
            shares[1] = recipe.site_noise
        return shares


class SoftTargets(Protocol):
    """Further targets for any excerpt: an embedding to imitate, and soft labels."""

    @property
    def dimensions(self) -> int:
        """Of the embeddings."""

    def targets_for(self, path: str, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """The embedding (dimensions,), and the labels (classes,)."""


@dataclass(frozen=True)
class Dataset:
    classes: list[str]  # those with an example: the model's outputs
    may_be_steady: np.ndarray  # (classes,), a mask: frogs, insects, and those of no known taxon
    pools: list[Pool]  # focal recordings, labelled windows, pseudo-labelled windows
    shares: list[float]  # of each pool among the examples
    validation: Pool
    noise: Noise
    guides: dict[str, np.ndarray]  # by path: (stretches, 3) of start, end and the probability of a bird
    seen: frozenset[str]  # where all that it holds is from: see `competition.origins`
    soft_targets: SoftTargets | None = None

    @property
    def training_clips(self) -> list[Clip]:
        noise = [*self.noise.files, *self.noise.no_call, *self.noise.soundscapes]
        return [*noise, *(clip for pool in self.pools for clip in pool.clips)]
