"""Out-of-fold scores: every file is scored only by runs that saw nothing of its site or its recordist."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.competition.editions import Edition
from kitlib.competition.geography import species_near
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import METRICS
from kitlib.competition.reader import Competition
from kitlib.ensemble.fairness import FOCAL, Labelled, families_of, labelled_recordings, labelled_soundscapes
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
    digests: frozenset[str] = frozenset()  # of all its runs' networks, shipped or not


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
    kind: str  # SOUNDSCAPES or FOCAL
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
    def is_focal(self) -> bool:
        return self.kind == FOCAL

    @property
    def window_s(self) -> float:
        return CENTRAL_S if self.is_focal else self.competition.edition.window_s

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
        key = (candidate, rule.pooling, rule.rivalry, rule.overlap, rule.two_level)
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
    families = families_of(runs) if join_folds else [[run] for run in runs]
    sources = [labelled_soundscapes(competition), labelled_recordings(competition)]
    judged = [family for family in families if any(source.new_to(family).any() for source in sources)]
    notes = [
        f"{family[0].name} is left out: it is a refit without folds, or has heard every labelled file. "
        "To ship it, give run_dirs only runs like it."
        for family in families
        if judged and family not in judged
    ]
    notes += ["No labelled file is new to any run."] * (not judged)
    families = judged or families
    site_species = {site: species_near(competition.recordings, place) for site, place in (site_places or {}).items()}

    source, heard = _first_scorable(sources[1:] if focal else sources, families, cache, competition.edition, notes)
    files, windows = (table[table["path"].isin(list(heard))] for table in (source.files, source.windows))
    files = files.assign(count=source.count_windows(files["path"]))
    candidates = [_candidate(family, [heard[path] for path in files["path"]], cache) for family in families]
    metric = competition.edition.metric
    return HeldOut(competition, source.kind, metric, files, windows, candidates, site_species, notes)


def _first_scorable(
    sources: list[Labelled], families: list[list[Run]], cache: Path, edition: Edition, notes: list[str]
) -> tuple[Labelled, dict[str, dict[Run, Timeline]]]:
    """The first source that has a file for all families, or else the last, with its timelines by path and run."""
    for source in sources:
        wanted = _new_to_all(source, families, notes)
        if heard := stored_timelines(wanted, cache, edition.window_s / 2, central=source.kind == FOCAL):
            return source, heard
    return sources[-1], {}


def _new_to_all(source: Labelled, families: list[list[Run]], notes: list[str]) -> dict[str, list[Run]]:
    """The files that every family can be scored on, each with the runs that may score it."""
    new = np.array([source.new_to(family) for family in families])
    rows, sizes = np.flatnonzero(new.all(axis=0)), new.sum(axis=1)
    if len(rows) < sizes.max():
        notes.append(
            f"Only {len(rows)} {source.kind} are new to all members, though one has {sizes.max()}; "
            f"{families[sizes.argmin()][0].name} has {sizes.min()}. Train the same folds for each recipe."
        )
    if source.kind == FOCAL:
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_FOCAL_FILES])
    fair = {run: source.new_to([run]) for family in families for run in family}
    return {source.files["path"].iloc[row]: [run for run in fair if fair[run][row]] for row in rows}


def _candidate(family: list[Run], heard: list[dict[Run, Timeline]], cache: Path) -> Candidate:
    """Its folds are scored, and its finished refit is shipped if it has one."""
    shipped = [run for run in family if run.is_refit and run.info["state"] == "finished"]
    shipped = shipped or [run for run in family if not run.is_refit] or family
    name = shipped[0].name + f" +{len(shipped) - 1} folds" * (len(shipped) > 1)
    seconds = sum(cpu_seconds(run, cache) for run in shipped)
    timelines = [[(by_run[run], run.spec.classes) for run in family if run in by_run] for by_run in heard]
    member = Member(name, {run.name: run.spec.sha256 for run in shipped}, seconds)
    return Candidate(member, timelines, frozenset(run.spec.sha256 for run in family))
