"""Drawing examples. A batch depends on the seed and the step alone, so resuming needs no stored random state."""

import collections
import contextlib
import gc
import itertools
import mmap
import shutil
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from kitlib.backgrounds import BACKGROUND_S, cluttered_noise, coloured_noise, with_strange_calls, without_events
from kitlib.base.errors import KitError, listing_causes
from kitlib.base.parallel import read_ahead
from kitlib.files import audio
from kitlib.recipes import Recipe
from kitlib.training.augment import Batch
from kitlib.training.clips import Clip, ClipReader
from kitlib.training.dataset import NOISE_SOURCES, Dataset
from kitlib.training.speed import keep_freed_memory

# A guide may miss a call, and must not hide it.
UNGUIDED_SHARE = 0.1
_ATTEMPTS = 200  # to draw a file that can be read
_SYNTHETIC_BACKGROUNDS = 500
_DRAWS_TO_SEARCH = 2  # before a recording is decoded whole for its salience
_ECHO_GAP = 4  # batches that are read between two uses of one


class Loader:
    """Batches of excerpts, with the noise to mix into them. `augment` does the mixing, on the training device."""

    def __init__(self, dataset: Dataset, recipe: Recipe, seed: int, reader: ClipReader) -> None:
        self.dataset = dataset
        self.recipe = recipe
        self.seed = seed
        self.reader = reader
        reader.keep(clip.path for clip in dataset.noise.files + dataset.noise.no_call)
        keep_freed_memory()
        self._pool_edges = np.cumsum(dataset.shares)
        self._clip_edges = [np.cumsum(pool.chances) for pool in dataset.pools]
        self._noise_edges = np.cumsum(dataset.noise.shares(recipe))
        self._no_labels = np.zeros(len(dataset.classes), np.float32)
        # Forked readers share this memory, and its pages cost nothing until they are written.
        shape = (recipe.backgrounds + _SYNTHETIC_BACKGROUNDS, BACKGROUND_S * audio.RATE)
        self._backgrounds = np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * shape[0] * shape[1]))
        self._is_made = np.ndarray(shape[0], bool, mmap.mmap(-1, shape[0]))

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """One process's part of the batch of a step. Each batch that is read serves `echo` steps, some way apart."""
        number, turn = divmod(step, self.recipe.echo)
        return self._read(number + turn * _ECHO_GAP, rank, world_size)

    def batches(
        self, first_step: int, readers: int, rank: int = 0, world_size: int = 1, pinned: bool = False
    ) -> Generator[Batch, None, None]:
        """The batches from `first_step` on. Several `readers` are processes if they can be, and else threads."""
        echo = self.recipe.echo
        first, first_turn = divmod(first_step, echo)
        recent = collections.deque[Batch](maxlen=(echo - 1) * _ECHO_GAP + 1)
        with contextlib.closing(self._read_from(first, readers, rank, world_size, pinned)) as fresh:
            for batch in fresh:
                recent.append(batch)
                if len(recent) == recent.maxlen:
                    yield from (recent[turn * _ECHO_GAP] for turn in range(first_turn, echo))
                    first_turn = 0

    def _read(self, number: int, rank: int, world_size: int) -> Batch:
        recipe = self.recipe
        rngs = (np.random.default_rng([self.seed, number, at]) for at in range(rank, recipe.batch_size, world_size))
        # A run that goes by the clock is known only to get this far.
        examples = max(number, recipe.steps / recipe.echo) * recipe.batch_size
        return _collate([self._example(rng, examples) for rng in rngs])

    def _read_from(
        self, first: int, readers: int, rank: int, world_size: int, pinned: bool
    ) -> Generator[Batch, None, None]:
        numbers = itertools.count(first)
        # Processes hand over sound and noise in shared memory, of which a container may have only 64 MB.
        held = 2 * readers + 2 + (0 if pinned else (self.recipe.echo - 1) * _ECHO_GAP)
        in_flight = held * self.recipe.batch_size * self.recipe.excerpt_s * audio.RATE * 8
        if readers == 1 or sys.platform != "linux" or shutil.disk_usage("/dev/shm").free < in_flight:
            yield from read_ahead(lambda number: self._read(number, rank, world_size), numbers, readers, readers + 1)
            return
        self.reader.keep_now()  # or each process would keep a copy
        gc.collect()  # a forked process that frees something of the GPU's is aborted
        options = {"num_workers": readers, "pin_memory": pinned, "multiprocessing_context": "fork"}
        for batch, unreadable in DataLoader(_Reads(self, rank, world_size), None, sampler=numbers, **options):  # type: ignore[arg-type]
            self.reader.unreadable.update(unreadable)
            if isinstance(batch, KitError):
                raise batch
            yield batch

    def validation_batches(self, threads: int = 1) -> Iterator[Batch]:
        """The central excerpts of the held-out recordings, with nothing added."""
        pool = self.dataset.validation
        size = self.recipe.batch_size
        nothing = np.zeros(0)

        def read(first: int) -> list[tuple]:
            examples = []
            for clip, target in zip(pool.clips[first : first + size], pool.targets[first:]):
                if (wave := self.reader.excerpt_at(clip, self.recipe.excerpt_s, 0.5)) is not None:
                    examples.append((audio.downmix(wave), target, 1.0, nothing, self._no_labels, nothing))
            return examples

        return map(_collate, filter(None, read_ahead(read, range(0, len(pool.clips), size), threads, threads + 1)))

    def _example(self, rng: np.random.Generator, examples: float) -> tuple:
        """The parts of a `Batch`, in a run that reads so many `examples`."""
        source = _draw(self._pool_edges, rng)
        pool = self.dataset.pools[source]
        is_focal = source == 0
        length_s = self.recipe.excerpt_s
        for _ in range(_ATTEMPTS):
            row = _draw(self._clip_edges[source], rng)
            clip = pool.clips[row]
            draws = examples * self.dataset.shares[source] * pool.chances[row] / self._clip_edges[source][-1]
            start = self._start(clip, is_focal, draws, rng)
            if (wave := self.reader.excerpt(clip, length_s, start)) is not None:
                if not is_focal:  # a window leaves no room to shift the excerpt, and would always be the same
                    wave = np.roll(wave, rng.integers(len(wave)), axis=0)
                target = pool.targets[row]
                embedding = np.zeros(0)
                if soft_targets := self.dataset.soft_targets:
                    embedding, soft_labels = soft_targets.targets_for(clip.path, start, start + length_s)
                    target = np.fmax(target, soft_labels) if is_focal else target
                return self._downmix(wave, rng), target, pool.weights[row], *self._noise(is_focal, rng), embedding
        raise self._unreadable(pool.clips)

    def _unreadable(self, clips: list[Clip]) -> KitError:
        causes = self.reader.unreadable
        failed = {clip.path: causes[clip.path] for clip in clips if clip.path in causes}
        return KitError(f"Hardly any of these files can be read: {listing_causes(failed)}")

    def _start(self, clip: Clip, is_focal: bool, draws: float, rng: np.random.Generator) -> float:
        """Uniform, or centred on a stretch that is drawn by its probability of a bird, or by its salience.

        `draws` is how often the run samples this file. For rarely sampled ones, scan only the first 10 s:
        a whole file costs six excerpts.
        """
        guide = self.dataset.guides.get(clip.path)
        length_s = self.recipe.excerpt_s
        if guide is None and is_focal and self.recipe.salient:
            guide = self.reader.salience(clip.path, whole=draws >= _DRAWS_TO_SEARCH or clip.start > 0)
        if guide is None or rng.random() < UNGUIDED_SHARE:
            return self.reader.start(clip, length_s, rng.random())
        inside = (guide[:, 1] > clip.start) & (guide[:, 0] < clip.end)
        first, last, _ = guide[_draw(np.cumsum((guide[:, 2] + 1e-6) * inside), rng)]
        latest_start = self.reader.start(clip, length_s, 1)
        return float(np.clip(rng.uniform(first, last) - length_s / 2, clip.start, latest_start))

    def _noise(self, is_focal: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Samples, and their targets."""
        noise = self.dataset.noise
        length_s = self.recipe.excerpt_s
        if not self._noise_edges[-1]:
            return np.zeros(0), self._no_labels
        # A soundscape's window has a background already.
        chance = self.recipe.noise_mix * (1 if is_focal else self.recipe.window_noise)
        if self.recipe.snr_db and rng.random() >= chance:
            return np.zeros(round(length_s * audio.RATE), np.float32), self._no_labels
        source = NOISE_SOURCES[_draw(self._noise_edges, rng)]
        if source in ("soundscapes", "synthetic"):
            samples = self._background(source == "soundscapes", int(rng.integers(self.recipe.backgrounds)))
            samples = audio.loop(np.roll(samples, rng.integers(len(samples))), round(length_s * audio.RATE))
            return samples, np.where(noise.steady_classes & (source == "soundscapes"), np.nan, 0)
        clips = noise.files if source == "files" else noise.no_call
        for _ in range(_ATTEMPTS):
            clip = clips[rng.integers(len(clips))]
            if (wave := self.reader.excerpt_at(clip, length_s, rng.random())) is not None:
                return self._downmix(wave, rng), self._no_labels
        raise self._unreadable(clips)

    def _background(self, is_real: bool, number: int) -> np.ndarray:
        """One of the recipe's `backgrounds`. Each is made when it is first drawn, and kept in memory."""
        number = number if is_real else number % _SYNTHETIC_BACKGROUNDS
        row = _SYNTHETIC_BACKGROUNDS + number if is_real else number
        if not self._is_made[row]:
            rng = np.random.default_rng([self.seed, is_real, number])
            clips = self.dataset.noise.soundscapes
            wave = self.reader.excerpt_at(clips[number % len(clips)], BACKGROUND_S, rng.random()) if is_real else None
            if wave is None:
                noise = cluttered_noise(rng) if number % 4 else coloured_noise(rng)
                self._backgrounds[row] = with_strange_calls(noise, self.recipe.strange_calls, rng)
            else:
                self._backgrounds[row] = without_events(audio.downmix(wave), rng)
            self._is_made[row] = True
        return self._backgrounds[row]

    def _downmix(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if samples.shape[1] != 2 or not self.recipe.random_downmix:
            return audio.downmix(samples)
        left = rng.random()
        return audio.downmix(samples * np.array([2 * left, 2 - 2 * left], np.float32))


@dataclass
class _Reads:
    """A `Loader` as a reading process sees it."""

    loader: Loader
    rank: int
    world_size: int

    def __getitem__(self, number: int) -> tuple[Batch | KitError, dict[str, str]]:
        """A batch, and the files that have failed. An error is returned, since PyTorch would reword it."""
        try:
            return self.loader._read(number, self.rank, self.world_size), self.loader.reader.unreadable
        except KitError as error:
            return error, {}


def _draw(edges: np.ndarray, rng: np.random.Generator) -> int:
    """An index, by cumulative chances."""
    return int(edges.searchsorted(rng.random() * edges[-1]))


def _collate(examples: list[tuple]) -> Batch:
    if get_worker_info():  # in a reading process, PyTorch stacks them straight into shared memory
        return Batch(*default_collate([[np.asarray(part, np.float32) for part in example] for example in examples]))
    # In a thread, PyTorch would start a second team of OpenMP threads, which costs the training steps a third.
    return Batch(*(torch.from_numpy(np.array(parts, np.float32)) for parts in zip(*examples)))
