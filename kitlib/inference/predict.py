"""Scoring any audio, outside the competition."""

import sys
from collections.abc import Iterable

import numpy as np
import pandas as pd

from kitlib.audio import find_audio
from kitlib.errors import AudioError, KitError, listing
from kitlib.inference.bundle import Bundle, Scorer
from kitlib.inference.chunks import for_each_file, threads_per_network
from kitlib.storage import StrPath


def predict(bundle_dir: StrPath | Bundle, paths: StrPath | Iterable[StrPath]) -> pd.DataFrame:
    """Score audio files, and folders of them, window by window.

    Returns
    -------
    A row per window: `file`, `start`, `end` (seconds), and a probability per class. A file that cannot be read
    has no rows; it is printed with its cause, and listed in the table's `attrs["failures"]`.
    """
    files = find_audio(paths)
    bundle = bundle_dir if isinstance(bundle_dir, Bundle) else Bundle.open(bundle_dir)
    scorer, blend = Scorer(bundle, threads_per_network(len(files))), bundle.blend
    if clash := {"file", "start", "end"} & set(blend.classes):
        raise KitError(f"A class is named like a column of the result: {listing(clash)}.")
    rows, values, failures = list[tuple](), list[np.ndarray](), {}
    for file, scored in zip(files, for_each_file(scorer, files)):
        if isinstance(scored, AudioError):
            print(f"Skipped {scored}", file=sys.stderr)
            failures[str(file)] = scored.cause
            continue
        values.append(blend.probabilities(scored.members))
        starts = np.arange(len(values[-1])) * float(blend.edition.window_s)
        ends = np.minimum(starts + blend.edition.window_s, scored.duration_s)
        rows += zip([str(file)] * len(starts), starts, ends)
    if not rows:
        raise KitError(f"No file could be read: {listing(f'{file} ({cause})' for file, cause in failures.items())}")
    table = pd.DataFrame(rows, columns=["file", "start", "end"])
    table = table.join(pd.DataFrame(np.concatenate(values), columns=blend.classes))
    table.attrs["failures"] = failures
    return table
