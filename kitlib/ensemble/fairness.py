"""Which labelled files a run may be scored on: those of whose site or recordist it has heard nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.audio import duration
from kitlib.competition.folds import recordist_groups, soundscape_groups, unheard
from kitlib.competition.labels import unite_labels
from kitlib.competition.reader import Competition
from kitlib.ensemble.timelines import CENTRAL_S
from kitlib.errors import KitError
from kitlib.inference.run import Run
from kitlib.inference.timeline import count_windows

SOUNDSCAPES, FOCAL = "soundscapes", "focal recordings"


class Labelled(NamedTuple):
    """A competition's files of one `kind`, and their labels.

    Attributes
    ----------
    files : `path`, `id`, `site`, `group` (what is held out together). Unlabelled ones tell what a run has heard.
    windows : `path`, `start`, `end` (seconds), `labels`.
    """

    kind: str
    window_s: float
    files: pd.DataFrame
    windows: pd.DataFrame

    def new_to(self, runs: Sequence[Run]) -> np.ndarray:
        """A mask of the labelled files that one of these runs may be scored on."""
        new = [unheard(self.files, run.seen) for run in runs if not run.is_refit]
        return self.files["path"].isin(self.windows["path"]).to_numpy() & np.any(new, axis=0)

    def count_windows(self, paths: Iterable[str]) -> np.ndarray:
        """How many windows each file has: as in a submission, or up to its last label if that is later."""
        labelled = (self.windows.groupby("path")["end"].max() / self.window_s).round()
        heard = {path: 1 if self.kind == FOCAL else count_windows(duration(path), self.window_s) for path in paths}
        return np.array([max(count, labelled[path]) for path, count in heard.items()], int)


def unheard_groups(competition: Competition, seen: frozenset[str]) -> list[str]:
    """The labelled sites, or days of a site, of which no recording is among `seen`."""
    files = _grouped_soundscapes(competition)
    return sorted(set(files["group"][unheard(files, seen) & files["labelled"]]))


def _grouped_soundscapes(competition: Competition) -> pd.DataFrame:
    return competition.soundscapes.assign(group=soundscape_groups(competition.soundscapes))


def labelled_soundscapes(competition: Competition) -> Labelled:
    """Rows that are a fraction of the edition's window are united. A window that they only partly cover is unknown."""
    files, window_s = _grouped_soundscapes(competition), competition.edition.window_s
    rows = competition.windows.merge(files[["file", "path"]], on="file")
    length = rows["end"] - rows["start"]
    if len(off_grid := rows[(window_s % length != 0) | (rows["start"] % length != 0)]):
        file, start, end = off_grid.iloc[0][["file", "start", "end"]]
        table = competition.folder / competition.edition.labels_table
        raise KitError(f"{table}: {file} from {start:g} to {end:g} s is not one of the {window_s:g} s windows.")
    rows = rows.assign(start=rows["start"] // window_s * window_s, length=length)
    united = rows.groupby(["path", "start"], as_index=False).agg({"length": "sum", "labels": unite_labels})
    windows = united[united["length"] >= window_s].reset_index(drop=True)
    return Labelled(SOUNDSCAPES, window_s, files, windows.assign(end=windows["start"] + window_s))


def labelled_recordings(competition: Competition) -> Labelled:
    recordings = competition.recordings.drop_duplicates("path")
    files = recordings.assign(site="", group=recordist_groups(recordings) if len(recordings) else 0)
    labels = [(primary, *others) for primary, others in zip(files["primary_label"], files["secondary_labels"])]
    windows = pd.DataFrame({"path": files["path"], "start": 0.0, "end": float(CENTRAL_S), "labels": labels})
    return Labelled(FOCAL, CENTRAL_S, files, windows)


def families_of(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ in their fold alone. A second run of one fold, with other teachers say, starts anew."""
    families, repeats = defaultdict(list), Counter[tuple]()
    for run in runs:
        repeats[run.info["family"], run.info["fold"]] += 1
        families[run.info["family"], repeats[run.info["family"], run.info["fold"]]].append(run)
    return list(families.values())
