"""Scoring any audio, outside the competition."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing, listing_causes
from kitlib.base.parallel import for_each_file, threads_per_file
from kitlib.files.audio import find_audio
from kitlib.files.storage import StrPath
from kitlib.inference.bundle import Bundle, Scorer


def predict(bundle_dir: StrPath | Bundle, paths: StrPath | Iterable[StrPath]) -> pd.DataFrame:
    """Score audio files, and folders of them, window by window.

    Returns
    -------
    A row per window: `file`, `start`, `end` (seconds), and a probability per class. A file that cannot be read
    has no rows; it is printed with its cause, and listed in the table's `attrs["failures"]`.
    """
    files = find_audio(paths)
    bundle = bundle_dir if isinstance(bundle_dir, Bundle) else Bundle.open(bundle_dir)
    scorer, blend = Scorer(bundle, threads_per_file(len(files))), bundle.blend
    if clash := {"file", "start", "end"} & set(blend.classes):
        raise KitError(f"A class is named like a column of the result: {listing(clash)}.")
    rows, values, failures = list[tuple](), list[np.ndarray](), dict[str, str]()
    for file, scored in for_each_file(scorer, files, "Scoring", failures):
        values.append(blend.probabilities(scored))
        starts = np.arange(len(values[-1])) * float(blend.edition.window_s)
        ends = np.minimum(starts + blend.edition.window_s, scored[0].duration_s)
        rows += zip([str(file)] * len(starts), starts, ends)
    if not rows:
        raise KitError(f"No file could be read: {listing_causes(failures)}")
    table = pd.DataFrame(rows, columns=["file", "start", "end"])
    table = table.join(pd.DataFrame(np.concatenate(values), columns=blend.classes))
    table.attrs["failures"] = failures
    return table
