"""Held-out focal recordings in held-out backgrounds: what stands in for labelled soundscapes where there are none."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kitlib.backgrounds import BACKGROUND_S, SNR_DB, coloured_noise, without_events
from kitlib.base.errors import AudioError
from kitlib.competition.origins import unseen
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import file_version, fingerprint
from kitlib.inference.run import Run
from kitlib.scoring.stored import Excerpt, central_excerpt


def in_backgrounds(competition: Competition, wanted: Mapping[str, Sequence[Run]]) -> Excerpt:
    """Each recording gets a soundscape that its runs have not seen, or else made-up noise. Its name is the seed."""

    @functools.cache
    def new_to(*runs: Run) -> list[str]:
        soundscapes = competition.soundscapes
        return list(soundscapes["path"][unseen(soundscapes, frozenset().union(*(run.seen for run in runs)))]) or [""]

    def excerpt(path: str) -> tuple[object, Callable[[], np.ndarray]]:
        choices = new_to(*wanted[path])
        background = choices[_seed(path) % len(choices)]
        return ["mixed", file_version(background)], functools.partial(_mix, path, background)

    return excerpt


def _seed(path: str) -> int:
    return int(fingerprint(Path(path).name), 16)


def _mix(path: str, background: str) -> np.ndarray:
    samples = central_excerpt(path)
    rng = np.random.default_rng(_seed(path))
    try:
        noise = audio.loop(audio.read_excerpt(background, 0, BACKGROUND_S), BACKGROUND_S * audio.RATE)
        noise = without_events(noise, rng)
    except AudioError:
        noise = coloured_noise(rng)
    ratios = 10 ** (-rng.uniform(*SNR_DB, -(-len(samples) // len(noise))) / 20)  # a new one for each repeat
    noise = np.outer(ratios * samples.std() / max(noise.std(), 1e-9), noise).ravel()[: len(samples)]
    mixed = samples + noise.astype(np.float32)
    return mixed * (samples.std() / max(mixed.std(), 1e-9))
