"""Keeping leakage out of scores: a run may be scored only on files of sites and recordists that it has not seen."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.competition.folds import unseen
from kitlib.inference.run import Run


def scorable(files: pd.DataFrame, runs: Sequence[Run]) -> np.ndarray:
    """A mask of the labelled `files` (`id`, `group`, `labelled`) that one of `runs` may be scored on."""
    return files["labelled"].to_numpy() & np.any([unseen(files, run.seen) for run in runs if not run.is_refit], axis=0)


def join_folds(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each member: those that differ in their fold alone."""
    members, repeats = defaultdict(list), Counter[tuple]()
    for run in runs:
        repeats[run.info["family"], run.info["fold"]] += 1
        members[run.info["family"], repeats[run.info["family"], run.info["fold"]]].append(run)
    return list(members.values())
