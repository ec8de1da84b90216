"""Embeddings: what a run's classifier is fed, as the mean over each window. They are timelines without classes."""

import dataclasses
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.files.audio import find_audio
from kitlib.files.storage import StrPath, atomic_file, file_digest
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.network import EMBEDDING, Network
from kitlib.inference.run import Run, work_of
from kitlib.inference.stored import stored_timelines
from kitlib.inference.timeline import Timeline, count_windows


def embedder(run: Run) -> Run:
    """`run`, but read for its embeddings."""
    spec, folder = run.spec, run.folder
    output = spec.embedding if spec.is_outside else EMBEDDING
    if not output:
        raise KitError(f"{run.folder} has no embedding output. Import it again, with `embedding: NAME` if it has one.")
    if output not in [entry.name for entry in run.network().session.get_outputs()]:
        from kitlib.inference.graphs import expose_embedding  # nothing else here needs the onnx package

        folder = Path(tempfile.mkdtemp(), run.name)
        with atomic_file(folder / "model.onnx") as scratch:
            expose_embedding(run.onnx_path, scratch)
        spec = dataclasses.replace(spec, sha256=file_digest(folder / "model.onnx"))
    reading = {
        "output": output,
        "classes": [],
        "sharpness": [0.0],
        "softmax": False,
        "head": "",
        "columns": None,
        "relatives": None,
        "probabilities": False,
    }
    return Run(folder, run.info | {"network": spec.to_json() | reading})


def window_embeddings(timeline: Timeline, window_s: float) -> np.ndarray:
    """(windows, dimensions) float16, from an `embedder`'s timeline."""
    starts = np.arange(count_windows(timeline.duration_s, window_s)) * window_s
    return timeline.pool(starts, starts + window_s).logits.astype(np.float16)


def embed_samples(network: Network, samples: np.ndarray, window_s: float = 5) -> np.ndarray:
    """(windows, dimensions) for 32 kHz mono audio in memory, by `embedder(run).network()`."""
    return window_embeddings(compute_timelines([network], [samples], window_s)[0], window_s)


def embed(run_dir: StrPath, paths: StrPath | Iterable[StrPath], window_s: float = 5) -> pd.DataFrame:
    """Embed audio files, and folders of them, with an outside model or one of the kit's own runs.

    Each file's embeddings are stored in the run's work folder as they come, so they are computed only once.

    Returns
    -------
    A row per window: `file`, `start`, `end` (seconds), and a float32 column per dimension, numbered from 0.
    """
    run = Run.open(run_dir)
    reader, rows, values = embedder(run), [], []
    wanted = {str(path): [reader] for path in find_audio(paths)}
    for path, lines in stored_timelines(wanted, work_of(run.folder), window_s):
        values.append(window_embeddings(lines[reader], window_s))
        starts = np.arange(len(values[-1])) * float(window_s)
        rows += [(path, start, min(start + window_s, lines[reader].duration_s)) for start in starts]
    if not rows:
        raise KitError("None of the files could be read.")
    table = pd.DataFrame(rows, columns=["file", "start", "end"])
    return table.join(pd.DataFrame(np.concatenate(values, dtype=np.float32)))
