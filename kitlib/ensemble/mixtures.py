"""Held-out focal recordings in held-out backgrounds: what stands in for labelled soundscapes where there are none."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kitlib.backgrounds import BACKGROUND_S, SNR_DB, coloured_noise, without_events
from kitlib.base.errors import AudioError
from kitlib.competition.folds import unseen
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import fingerprint
from kitlib.inference.run import Run
from kitlib.inference.stored import Excerpt, central_excerpt


def in_backgrounds(competition: Competition, wanted: Mapping[str, Sequence[Run]]) -> Excerpt:
    """Each recording gets a soundscape that its runs have not seen, or made-up noise. Its name is the seed."""

    @functools.cache
    def new_to(*runs: Run) -> list[str]:
        soundscapes = competition.soundscapes
        return list(soundscapes["path"][unseen(soundscapes, frozenset().union(*(run.seen for run in runs)))])

    def excerpt(path: str) -> tuple[object, Callable[[], np.ndarray]]:
        seed, paths = int(fingerprint(Path(path).name), 16), new_to(*wanted[path])
        background = paths[seed % len(paths)] if paths else ""
        return ["mixed", background], functools.partial(_mixture, path, background, np.random.default_rng(seed))

    return excerpt


def _mixture(path: str, background: str, rng: np.random.Generator) -> np.ndarray:
    samples, gain = central_excerpt(path), 10 ** (-rng.uniform(*SNR_DB) / 20)
    try:
        noise = without_events(
            audio.loop(audio.read_excerpt(background, 0, BACKGROUND_S), BACKGROUND_S * audio.RATE), rng
        )
    except AudioError:
        noise = coloured_noise(rng)
    mixed = samples + audio.loop(noise, len(samples)) * (gain * samples.std() / max(noise.std(), 1e-9))
    return mixed * (samples.std() / max(mixed.std(), 1e-9))
