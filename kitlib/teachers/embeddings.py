"""Embeddings: what a run's classifier is fed, as the mean over each window. They are timelines without classes."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.files.audio import find_audio
from kitlib.files.storage import StrPath
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.network import Network
from kitlib.inference.run import Run, work_of
from kitlib.inference.timeline import Timeline, count_windows, window_places
from kitlib.scoring.stored import stored_timelines


def window_embeddings(timeline: Timeline, window_s: float) -> np.ndarray:
    """(windows, dimensions) float16, from the timeline of a run's `embedder`."""
    starts = np.arange(count_windows(timeline.duration_s, window_s)) * window_s
    return timeline.pool(starts, starts + window_s).logits.astype(np.float16)


def embed_samples(network: Network, samples: np.ndarray, window_s: float = 5) -> np.ndarray:
    """(windows, dimensions) for 32 kHz mono audio in memory, by `run.embedder.network()`."""
    return window_embeddings(compute_timelines([network], [samples], window_s)[0], window_s)


def embed(run_dir: StrPath, paths: StrPath | Iterable[StrPath], window_s: float = 5) -> pd.DataFrame:
    """Embed audio files, and folders of them, with an outside model or any trained run.

    Each file's embeddings are stored in the run's work folder as they come, so they are computed only once.

    Returns
    -------
    A row per window: `file`, `start`, `end` (seconds), and a float32 column per dimension, numbered from 0.
    """
    run = Run.open(run_dir)
    wanted = {str(path): [run, run.embedder] for path in find_audio(paths)}
    embedded = {}
    for path, lines in stored_timelines(wanted, work_of(run.folder), window_s):
        embedded[path, lines[run].duration_s] = window_embeddings(lines[run.embedder], window_s)
    if not embedded:
        raise KitError("None of the files could be read.")
    values = pd.DataFrame(np.concatenate(list(embedded.values()), dtype=np.float32))
    return window_places(embedded, window_s).join(values)
