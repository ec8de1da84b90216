"""Out-of-fold scores: every file is scored only by runs that saw nothing of its site or its recordist."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.competition.folds import recordist_groups, soundscape_groups
from kitlib.competition.geography import species_near
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import METRICS
from kitlib.competition.reader import Competition
from kitlib.ensemble.timelines import CENTRAL_S, cpu_seconds, stored_timelines
from kitlib.errors import KitError
from kitlib.inference.blend import Member
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline
from kitlib.inference.windows import Rule, Scores, member_scores
from kitlib.storage import StrPath

MOST_FOCAL_FILES = 600


class Candidate(NamedTuple):
    """A possible member, and per file the timeline and classes of each of its runs that may score it."""

    member: Member
    timelines: list[list[tuple[Timeline, list[str]]]]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Labelled files that all candidates can be scored on. There may be none.

    Attributes
    ----------
    files : `path`, `site`, `group`, `count` (of windows, up to the last labelled one or the end of the audio).
    windows : the labelled ones: `path`, `start`, `end`, `labels`.
    notes : which runs were left out, and why.
    """

    competition: Competition
    kind: str  # "soundscapes" or "focal recordings"
    metric: str
    files: pd.DataFrame
    windows: pd.DataFrame
    candidates: list[Candidate]
    site_species: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    parent: "tuple[HeldOut, np.ndarray] | None" = None
    _pooled: dict = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        kind = f"{'synthetic ' * self.competition.synthetic}{self.kind}"
        sites = ", ".join(sorted(set(self.files["site"]) - {""}))
        return f"{len(self.files)} held-out {kind}" + f" ({sites})" * bool(sites)

    @property
    def window_s(self) -> float:
        return self.competition.edition.window_s if self.kind == "soundscapes" else CENTRAL_S

    @cached_property
    def file_of(self) -> np.ndarray:
        """(labelled windows,): each one's row in `files`."""
        return pd.Index(self.files["path"]).get_indexer(self.windows["path"])

    @cached_property
    def rows(self) -> np.ndarray:
        """(labelled windows,): each one's row among the windows of all files."""
        firsts = (self.files["count"].cumsum() - self.files["count"]).to_numpy(int)
        return firsts[self.file_of] + (self.windows["start"].to_numpy(float) / self.window_s).round().astype(int)

    @cached_property
    def truth(self) -> np.ndarray:
        """(labelled windows, classes). Classes that the edition does not score have no positives."""
        classes = self.competition.classes
        return label_matrix(self.windows["labels"], classes) & np.isin(classes, self.competition.scored_classes)

    @cached_property
    def foreign(self) -> np.ndarray:
        """(labelled windows,): how many of each one's labels are outside the class list."""
        known = set(self.competition.classes)
        return np.array([len(set(labels) - known) for labels in self.windows["labels"]], int)

    def scores(self, candidate: int, rule: Rule) -> Scores:
        """A candidate's logits for all windows of all files."""
        key = (candidate, rule.pooling, rule.overlap, rule.two_level)
        if key not in self._pooled and self.parent:
            self._pooled[key] = self.parent[0].scores(candidate, rule).only(self.parent[1])
        elif key not in self._pooled:
            layout = (self.window_s, rule, self.competition.classes)
            files = zip(self.candidates[candidate].timelines, self.files["count"], self.files["site"])
            self._pooled[key] = Scores.join(
                [member_scores(t, n, *layout, self.site_species.get(s)) for t, n, s in files]
            )
        return self._pooled[key]

    def score(self, values: np.ndarray, windows: np.ndarray | slice = slice(None), metric: str = "") -> float:
        """The metric of `values`, (all windows, classes), on the labelled windows or on a selection of them."""
        values, competition = values[self.rows[windows]], self.competition
        if values.dtype == bool and competition.scored_classes != competition.classes:
            values &= np.isin(competition.classes, competition.scored_classes)
        return METRICS[metric or self.metric].function(self.truth[windows], values, self.foreign[windows])

    def only(self, keep: np.ndarray) -> "HeldOut":
        """The files where the mask `keep` holds."""
        parts = {"files": self.files[keep], "windows": self.windows[keep[self.file_of]]}
        return dataclasses.replace(self, **parts, parent=(self, keep), _pooled={})

    def judged_by(self, metric: str) -> "HeldOut":
        return dataclasses.replace(self, metric=metric)


def hold_out(
    competition: Competition,
    runs: Sequence[Run],
    work_dir: StrPath,
    *,
    focal: bool = False,
    join_folds: bool = True,
    site_places: Mapping[str, Sequence[float]] | None = None,
) -> HeldOut:
    """Score runs on labelled soundscapes, or on focal recordings if `focal` or if no soundscape is fair to all.

    With `join_folds` a recipe's folds are one candidate, for which its refit is shipped if there is one.
    At the sites in `site_places` ({site: [latitude, longitude]}), only species recorded within 60 km are predicted.
    """
    cache = Path(work_dir, "timelines")
    for run in runs:
        if not set(run.spec.classes) & set(competition.classes):
            raise KitError(f"The run {run.folder} was trained on other classes than those of {competition.folder}.")
    families = _families(runs) if join_folds else [[run] for run in runs]
    splits = {"soundscapes": _soundscapes(competition), "focal recordings": _focal_recordings(competition)}
    judged = [family for family in families if any(_new_to(family, *split).any() for split in splits.values())]
    notes = [
        f"{family[0].name} is left out: it is a refit without folds, or has heard every labelled file. "
        "To ship it, give run_dirs only runs like it."
        for family in families
        if judged and family not in judged
    ]
    notes += ["No labelled file is new to any run."] * (not judged)
    members = [_member(family, cache) for family in judged or families]
    site_species = {site: species_near(competition.recordings, place) for site, place in (site_places or {}).items()}

    for kind, (files, windows) in list(splits.items())[focal:]:
        fair = {run: _new_to([run], files, windows) for family in judged for run in family}
        new = np.array([_new_to(family, files, windows) for family in judged] or [np.zeros(len(files), bool)])
        rows = np.flatnonzero(new.all(axis=0))
        if len(rows) < (sizes := new.sum(axis=1)).max():
            notes.append(
                f"Only {len(rows)} {kind} are new to all members, though one has {sizes.max()}; "
                f"{members[sizes.argmin()].name} has {sizes.min()}. Train the same folds for each recipe."
            )
        if kind != "soundscapes":
            rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_FOCAL_FILES])
        wanted = {files["path"].iloc[row]: [run for run in fair if fair[run][row]] for row in rows}
        heard = stored_timelines(wanted, cache, competition.edition.window_s / 2, central=kind != "soundscapes")
        if heard:
            break
    files, windows = files[files["path"].isin(list(heard))], windows[windows["path"].isin(list(heard))]
    candidates = [
        Candidate(
            member, [[(heard[p][run], run.spec.classes) for run in family if run in heard[p]] for p in files["path"]]
        )
        for member, family in zip(members, judged or families)
    ]
    window_s = competition.edition.window_s if kind == "soundscapes" else CENTRAL_S
    labelled_to = windows.groupby("path")["end"].max()
    ends = [max(labelled_to[path], *(line.times[-1] for line in heard[path].values())) for path in files["path"]]
    files = files.assign(count=np.ceil(np.array(ends) / window_s - 1e-6).astype(int))
    return HeldOut(competition, kind, competition.edition.metric, files, windows, candidates, site_species, notes)


def _families(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ in their fold alone. A second run of one fold, with other teachers say, starts anew."""
    families, repeats = defaultdict(list), Counter[tuple]()
    for run in runs:
        repeats[run.info["family"], run.info["fold"]] += 1
        families[run.info["family"], repeats[run.info["family"], run.info["fold"]]].append(run)
    return list(families.values())


def _member(family: list[Run], cache: Path) -> Member:
    shipped = [run for run in family if run.is_refit and run.info["state"] == "finished"]
    shipped = shipped or [run for run in family if not run.is_refit] or family
    name = shipped[0].name + f" +{len(shipped) - 1} folds" * (len(shipped) > 1)
    return Member(name, {run.name: run.spec.sha256 for run in shipped}, sum(cpu_seconds(run, cache) for run in shipped))


def _unseen(files: pd.DataFrame, seen: frozenset[str]) -> np.ndarray:
    return ~files["group"].isin(files["group"][files["id"].isin(seen)]).to_numpy()


def _new_to(family: list[Run], files: pd.DataFrame, windows: pd.DataFrame) -> np.ndarray:
    """A mask of the labelled files that one of these runs may be scored on."""
    unseen = [_unseen(files, run.seen) for run in family if not run.is_refit]
    return files["path"].isin(windows["path"]).to_numpy() & np.any(unseen, axis=0)


def unheard_groups(competition: Competition, seen: frozenset[str]) -> list[str]:
    """The labelled sites, or days of a site, of which no recording is among `seen`."""
    files = competition.soundscapes.assign(group=soundscape_groups(competition.soundscapes))
    return sorted(set(files["group"][_unseen(files, seen) & files["labelled"]]))


def _soundscapes(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    files = competition.soundscapes.assign(group=soundscape_groups(competition.soundscapes))
    windows, window_s = competition.windows.merge(files[["file", "path"]], on="file"), competition.edition.window_s
    off_grid = windows[(windows["start"] % window_s != 0) | (windows["end"] - windows["start"] != window_s)]
    if len(off_grid):
        file, start, end = off_grid.iloc[0][["file", "start", "end"]]
        table = competition.folder / competition.edition.labels_table
        raise KitError(f"{table}: {file} from {start:g} to {end:g} s is not one of the {window_s:g} s windows.")
    return files, windows


def _focal_recordings(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    recordings = competition.recordings.drop_duplicates("path")
    files = recordings.assign(site="", group=recordist_groups(recordings) if len(recordings) else 0)
    labels = [(primary, *others) for primary, others in zip(files["primary_label"], files["secondary_labels"])]
    return files, pd.DataFrame({"path": files["path"], "start": 0.0, "end": float(CENTRAL_S), "labels": labels})
