"""Keeping leakage out of scores: a run may be scored only on files of sites and recordists that it has not seen."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.competition.folds import ANY_FOCAL, unseen
from kitlib.inference.run import Run


def scorable(files: pd.DataFrame, runs: Sequence[Run]) -> np.ndarray:
    """A mask of the labelled `files` (`id`, `group`, `labelled`) that one of `runs` may be scored on."""
    return files["labelled"].to_numpy() & np.any([unseen(files, run.seen) for run in runs if not run.is_refit], axis=0)


def may_know_focal(runs: Sequence[Run]) -> bool:
    """Whether one is an outside model, or has learnt from one, which will have trained on xeno-canto too."""
    return any(ANY_FOCAL in run.seen for run in runs)
