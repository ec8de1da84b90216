"""Out-of-fold (OOF) predictions: every file is scored only by runs that saw nothing of its site or its recordist."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition.folds import validation_sample
from kitlib.competition.geography import species_near
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import METRICS
from kitlib.competition.reader import Competition
from kitlib.ensemble.leakage import join_folds, scorable
from kitlib.files.audio import duration
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import PostProcessing, Scores, answer, member_scores
from kitlib.inference.run import Run
from kitlib.inference.stored import CENTRAL_S, cpu_seconds, stored_timelines
from kitlib.inference.timeline import Timeline, count_windows

SOUNDSCAPES, FOCAL = "soundscapes", "focal recordings"
MOST_FOCAL_FILES = 600


@dataclass(frozen=True, eq=False)
class OutOfFold:
    """Labelled files that all members can be scored on. There may be none.

    Attributes
    ----------
    files : `path`, `site`, `group`, `count` (of windows, up to the last labelled one or the end of the audio).
    windows : the labelled ones: `path`, `start`, `end`, `labels`.
    timelines : for each member and file, those of its runs that may score the file.
    notes : which runs were left out, and why.
    """

    competition: Competition
    kind: str  # SOUNDSCAPES or FOCAL
    metric: str
    files: pd.DataFrame
    windows: pd.DataFrame
    timelines: dict[Member, list[list[Timeline]]]
    site_species: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    parent: "tuple[OutOfFold, np.ndarray] | None" = None
    _pooled: dict = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        kind = f"{'synthetic ' * self.competition.synthetic}{self.kind}"
        sites = ", ".join(sorted(set(self.files["site"]) - {""}))
        return f"{len(self.files)} held-out {kind}" + f" ({sites})" * bool(sites)

    @property
    def members(self) -> list[Member]:
        return list(self.timelines)

    @property
    def decides(self) -> bool:
        """Whether the metric judges yes or no, and not scores."""
        return METRICS[self.metric].decisions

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

    def scores(self, member: Member, rule: PostProcessing) -> Scores:
        """A member's logits for all windows of all files."""
        key = (member, rule.pooling, rule.rivalry, rule.overlap, rule.two_level, rule.species_set)
        if key not in self._pooled and self.parent:
            self._pooled[key] = self.parent[0].scores(member, rule).only(self.parent[1])
        elif key not in self._pooled:
            layout = (self.window_s, rule, self.competition.classes)
            files = zip(self.timelines[member], self.files["count"], self.files["site"])
            self._pooled[key] = Scores.join(
                [member_scores(t, n, *layout, self.site_species.get(s)) for t, n, s in files]
            )
        return self._pooled[key]

    def answer(self, blend: Blend) -> np.ndarray:
        """What a blend of these members would submit: (all windows, classes)."""
        scores = [self.scores(member, blend.rule) for member in blend.members]
        return answer(scores, blend.rule, blend.stages[-1], self.decides)

    def score(self, values: np.ndarray, windows: np.ndarray | slice = slice(None), metric: str = "") -> float:
        """The metric of `values`, (all windows, classes), on the labelled windows or on a selection of them."""
        values, competition = values[self.rows[windows]], self.competition
        if values.dtype == bool and competition.scored_classes != competition.classes:
            values &= np.isin(competition.classes, competition.scored_classes)
        return METRICS[metric or self.metric].function(self.truth[windows], values, self.foreign[windows])

    def only(self, keep: np.ndarray) -> "OutOfFold":
        """The files where the mask `keep` holds."""
        parts = {"files": self.files[keep], "windows": self.windows[keep[self.file_of]]}
        return dataclasses.replace(self, **parts, parent=(self, keep), _pooled={})

    def judged_by(self, metric: str) -> "OutOfFold":
        return dataclasses.replace(self, metric=metric)


def predict_oof(
    competition: Competition,
    runs: Sequence[Run],
    work_dir: StrPath,
    *,
    focal: bool = False,
    by_member: bool = True,
    site_places: Mapping[str, Sequence[float]] | None = None,
) -> OutOfFold:
    """Score runs on labelled soundscapes, or on focal recordings if `focal` or if no soundscape is new to all.

    Parameters
    ----------
    work_dir : where timelines are cached.
    by_member : a recipe's folds are one member, for which its refit is shipped if there is one. Else each run is one.
    site_places : {site: [latitude, longitude]}. There, only species recorded within 60 km are predicted.
    """
    for run in runs:
        if not set(run.spec.classes) & set(competition.classes):
            raise KitError(f"The run {run.folder} was trained on other classes than those of {competition.folder}.")
    members = join_folds(runs) if by_member else [[run] for run in runs]
    sources = {SOUNDSCAPES: _soundscapes(competition), FOCAL: _recordings(competition)}
    judged = [own for own in members if any(scorable(files, own).any() for files, _ in sources.values())]
    notes = [
        f"{own[0].name} is left out: it is a refit without folds, or has seen every labelled file. "
        "To ship it, give run_dirs only runs like it."
        for own in members
        if judged and own not in judged
    ]
    notes += ["No labelled file is new to any run."] * (not judged)
    members = judged or members
    site_species = {site: species_near(competition.recordings, place) for site, place in (site_places or {}).items()}

    for kind in [FOCAL] if focal else sources:
        files, windows = sources[kind]
        wanted = _new_to_all(kind, files, members, notes)
        if found := dict(stored_timelines(wanted, work_dir, competition.edition.window_s / 2, central=kind == FOCAL)):
            break
    files, windows = (table[table["path"].isin(list(found))] for table in (files, windows))
    files = files.assign(count=1 if kind == FOCAL else _count_windows(files, windows, competition.edition.window_s))
    timelines = {
        _member(own, work_dir): [[found[path][run] for run in own if run in found[path]] for path in files["path"]]
        for own in members
    }
    return OutOfFold(competition, kind, competition.edition.metric, files, windows, timelines, site_species, notes)


def _soundscapes(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    """All soundscapes, since the unlabelled ones tell what a run has seen, and the labelled windows."""
    files, windows = competition.soundscapes, competition.whole_windows()
    return files.assign(labelled=files["path"].isin(windows["path"])), windows


def _recordings(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    files = competition.recordings.drop_duplicates("path").assign(site="", labelled=True)
    labels = [(primary, *others) for primary, others in zip(files["primary_label"], files["secondary_labels"])]
    return files, pd.DataFrame({"path": files["path"], "start": 0.0, "end": float(CENTRAL_S), "labels": labels})


def _count_windows(files: pd.DataFrame, windows: pd.DataFrame, window_s: float) -> np.ndarray:
    """How many windows each file has: as in a submission, or up to its last label if that is later."""
    labelled = (windows.groupby("path")["end"].max() / window_s).round()
    return np.array([max(count_windows(duration(path), window_s), labelled[path]) for path in files["path"]], int)


def _new_to_all(kind: str, files: pd.DataFrame, members: list[list[Run]], notes: list[str]) -> dict[str, list[Run]]:
    """The files that every member can be scored on, each with the runs that may score it."""
    new = np.array([scorable(files, own) for own in members])
    paths, sizes = files[["path"]].reset_index(drop=True)[new.all(axis=0)], new.sum(axis=1)
    if len(paths) < sizes.max():
        notes.append(
            f"Only {len(paths)} {kind} are new to all members, though one has {sizes.max()}; "
            f"{members[sizes.argmin()][0].name} has {sizes.min()}. Train the same folds for each recipe."
        )
    paths = validation_sample(paths, MOST_FOCAL_FILES) if kind == FOCAL else paths
    allowed = {run: scorable(files, [run]) for own in members for run in own}
    return {path: [run for run in allowed if allowed[run][row]] for row, path in paths["path"].items()}


def _member(runs: list[Run], work_dir: StrPath) -> Member:
    """Its folds are scored, and its finished refit is shipped if it has one."""
    folds = [run for run in runs if not run.is_refit]
    shipped = [run for run in runs if run.is_refit and run.info["state"] == "finished"] or folds or runs
    name = shipped[0].name + f" +{len(shipped) - 1} folds" * (len(shipped) > 1)
    ships, scored_by = ({run.name: run.spec.sha256 for run in some} for some in (shipped, folds))
    return Member(name, ships, sum(cpu_seconds(run, work_dir) for run in shipped), scored_by)
