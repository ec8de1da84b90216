"""Drawing examples. A batch depends on the seed and the step alone, so resuming needs no stored random state."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from kitlib.base.errors import KitError, listing_causes
from kitlib.files import audio
from kitlib.recipes import Recipe
from kitlib.training.augment import Batch
from kitlib.training.clips import Clip, ClipReader
from kitlib.training.dataset import Dataset

# The presence model may miss a call, and must not hide it.
UNGUIDED_SHARE = 0.1
_ATTEMPTS = 200
Part = TypeVar("Part")


class Loader:
    def __init__(self, dataset: Dataset, recipe: Recipe, seed: int, reader: ClipReader) -> None:
        self.dataset, self.recipe, self.seed, self.reader = dataset, recipe, seed, reader
        self._pool_edges = np.cumsum(dataset.shares)
        self._clip_edges = [np.cumsum(pool.chances) for pool in dataset.pools]

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """One process's part of the batch of a step."""
        numbers = range(rank, self.recipe.batch_size, world_size)
        return _collate([self._example(np.random.default_rng([self.seed, step, number])) for number in numbers])

    def batches(
        self, first_step: int, threads: int, rank: int = 0, world_size: int = 1
    ) -> Generator[Batch, None, None]:
        """The batches from `first_step` on, read ahead by `threads` threads."""
        return _read_ahead(lambda step: self.batch(step, rank, world_size), itertools.count(first_step), threads)

    def validation_batches(self, threads: int = 1) -> Iterator[Batch]:
        """The central excerpts of the held-out recordings, with nothing added."""
        pool, size = self.dataset.validation, self.recipe.batch_size

        def read(first: int) -> list[tuple]:
            rows = zip(pool.clips[first : first + size], pool.targets[first:])
            excerpts = [(self.reader.excerpt(clip, self.recipe.excerpt_s, 0.5), target) for clip, target in rows]
            return [(audio.downmix(wave), target, 1.0, np.zeros(0)) for wave, target in excerpts if wave is not None]

        return map(_collate, filter(None, _read_ahead(read, range(0, len(pool.clips), size), threads)))

    def _example(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
        source = _draw(self._pool_edges, rng)
        pool, crops = self.dataset.pools[source], self.recipe.crops if source == 0 else 1
        for _ in range(_ATTEMPTS):
            row = _draw(self._clip_edges[source], rng)
            if (wave := self._loudest_crop(pool.clips[row], crops, rng)) is not None:
                return wave, pool.targets[row], pool.weights[row], self._noise(rng)
        raise self._unreadable(pool.clips)

    def _unreadable(self, clips: list[Clip]) -> KitError:
        causes = self.reader.unreadable
        own = {clip.path: causes[clip.path] for clip in clips if clip.path in causes}
        return KitError(f"Hardly any of these files can be read: {listing_causes(own)}")

    def _loudest_crop(self, clip: Clip, crops: int, rng: np.random.Generator) -> np.ndarray | None:
        found = [self.reader.excerpt(clip, self.recipe.excerpt_s, self._position(clip, rng)) for _ in range(crops)]
        readable = [crop for crop in found if crop is not None]
        return (
            self._downmix(max(readable, key=lambda crop: np.einsum("ij,ij->", crop, crop)), rng) if readable else None
        )

    def _position(self, clip: Clip, rng: np.random.Generator) -> float:
        """Uniform, or centred on a stretch that is drawn by its probability of a bird."""
        guide = self.dataset.guides.get(clip.path)
        if guide is None or rng.random() < UNGUIDED_SHARE:
            return rng.random()
        start, end, _ = guide[_draw(np.cumsum(guide[:, 2] + 1e-6), rng)]
        slack = max(1e-9, self.reader.duration(clip.path) - self.recipe.excerpt_s)
        return float(np.clip((rng.uniform(start, end) - self.recipe.excerpt_s / 2) / slack, 0, 1))

    def _noise(self, rng: np.random.Generator) -> np.ndarray:
        own, sites = self.dataset.noise, self.dataset.site_noise
        clips = sites if sites and (not own or rng.random() < self.recipe.site_noise) else own
        if not clips:
            return np.zeros(0, np.float32)
        for _ in range(_ATTEMPTS):
            noise = self.reader.excerpt(clips[rng.integers(len(clips))], self.recipe.excerpt_s, rng.random())
            if noise is not None:
                return self._downmix(noise, rng)
        raise self._unreadable(clips)

    def _downmix(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if samples.shape[1] != 2 or not self.recipe.random_downmix:
            return audio.downmix(samples)
        left = rng.random()
        return left * samples[:, 0] + (1 - left) * samples[:, 1]


def _read_ahead(read: Callable[[int], Part], numbers: Iterable[int], threads: int) -> Generator[Part, None, None]:
    """`map` in threads, which stay only a little ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        jobs = (pool.submit(read, number) for number in numbers)
        ahead = deque(itertools.islice(jobs, threads + 1))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(jobs, 1))


def _draw(edges: np.ndarray, rng: np.random.Generator) -> int:
    """An index, by cumulative chances."""
    return int(edges.searchsorted(rng.random() * edges[-1]))


def _collate(examples: list[tuple]) -> Batch:
    return Batch(*(torch.from_numpy(np.array(part, np.float32)) for part in zip(*examples)))
