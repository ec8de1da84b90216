"""Keeping leakage out of scores: a run may be scored only on files of groups that it has not seen."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.competition.origins import ANY_FOCAL, Origins, unseen
from kitlib.inference.run import Run


def scorable(files: pd.DataFrame, run: Run, origins: Origins) -> np.ndarray:
    """A mask of the `labelled` recordings, or soundscapes, of whose `group` a run has seen nothing."""
    if run.is_refit:
        return np.zeros(len(files), bool)
    return files["labelled"].to_numpy() & unseen(files, origins.inherit(run.seen))


def may_know_focal(runs: Sequence[Run]) -> bool:
    """Whether one is an outside model, or has learnt from one, which will have trained on xeno-canto too."""
    return any(ANY_FOCAL in run.seen for run in runs)
