"""Out-of-fold (OOF) predictions: every file is scored only by runs that saw nothing of its group."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib import workspace
from kitlib.base.errors import KitError, listing
from kitlib.competition.folds import GROUPINGS, seeded_sample
from kitlib.competition.geography import species_near
from kitlib.competition.labels import label_grid, label_matrix
from kitlib.competition.metrics import Metric, OwnMetric, get_metric
from kitlib.competition.origins import Origins
from kitlib.competition.reader import Competition
from kitlib.competition.split import grouped, stored_grouping
from kitlib.ensemble.leakage import may_know_focal, scorable
from kitlib.ensemble.members import Groups, far_enough, is_in_a_probe, join_folds, make_members, named_groups, shipped
from kitlib.ensemble.mixtures import in_backgrounds
from kitlib.files.audio import duration
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import STEPS, PostProcessing, Scores, answer, member_scores
from kitlib.inference.priors import Priors, call_rates
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline, count_windows
from kitlib.scoring.stored import CENTRAL_S, central_excerpt, stored_timelines
from kitlib.submit.own_step import window_table

SOUNDSCAPES, FOCAL, MIXED = "soundscapes", "focal recordings", "focal recordings mixed into unseen backgrounds"
MOST_FOCAL_FILES = 600
_NO_SOUNDSCAPE = (
    "None of the {} labelled soundscapes is both readable and new to all members, so focal recordings stand in. "
    "A site, or a day, judges only runs that held out the whole of it: "
    "see folds.csv, and what their weights and teachers saw."
)


@dataclass(frozen=True, eq=False)
class OutOfFold:
    """Labelled files that all members can be scored on. There may be none.

    Attributes
    ----------
    files : `path`, `site`, `hour`, `group`, `count` (of windows, up to the last labelled one or the end of the audio).
    windows : the labelled ones: `path`, `start`, `end`, `labels`.
    timelines : for each member and file, those of its runs that may score the file.
    notes : which runs were left out, and why.
    unscored : members that belong in a blend, though these files cannot judge them.
    group_by : what the soundscapes' `group` is: a site, a day or a file.
    call_rates : for the site and hour priors. A file's own group never counts towards its prior.
    """

    competition: Competition
    kind: str  # SOUNDSCAPES, FOCAL or MIXED
    metric: str | OwnMetric
    files: pd.DataFrame
    windows: pd.DataFrame
    timelines: dict[Member, list[list[Timeline]]]
    site_species: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unscored: list[Member] = field(default_factory=list)
    call_rates: list[dict] = field(default_factory=list)
    group_by: str = "site"
    parent: "tuple[OutOfFold, np.ndarray] | None" = None
    _pooled: dict = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        kind = f"synthetic {self.kind}" if self.competition.synthetic else self.kind
        text = f"{len(self.files)} held-out {kind}"
        if sites := sorted(set(self.files["site"]) - {""}):
            text += f" ({', '.join(sites)})"
        if self.is_focal:
            return text
        stands_alone = self.files["group"].isin(self.files.get("id", [])).any()  # a name may give no site or day
        return f"{text}, {GROUPINGS['file' if stands_alone else self.group_by]}"

    @property
    def members(self) -> list[Member]:
        return list(self.timelines)

    def measure(self, metric: str | OwnMetric = "") -> Metric:
        """What these predictions are judged by, unless another `metric` is given."""
        return get_metric(metric or self.metric, self.competition.edition.wants_decisions)

    @property
    def decides(self) -> bool:
        """Whether the metric judges yes or no, and not scores."""
        return self.measure().decisions

    @property
    def is_focal(self) -> bool:
        return self.kind != SOUNDSCAPES

    @cached_property
    def window_s(self) -> float:
        return CENTRAL_S if self.is_focal else label_grid(self.windows, self.competition.edition.window_s)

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

    @cached_property
    def _prior(self) -> np.ndarray | None:
        if self.is_focal or not self.call_rates:
            return None
        priors = Priors(self.call_rates, self.competition.classes)
        return np.concatenate([priors.shift(*place) for place in self.files[["site", "hour", "group"]].to_numpy()])

    def table(self, values: np.ndarray) -> pd.DataFrame:
        """(all windows, classes) values, after the columns `row_id`, `file`, `site` and `hour`."""
        competition = self.competition
        edition = competition.edition if self.is_focal else competition.edition.replace(window_s=self.window_s)
        return window_table(values, self.files["path"], self.files["count"], edition, competition.classes)

    def scores(self, member: Member, rule: PostProcessing) -> Scores:
        """A member's logits for all windows of all files."""
        key = (member, _pooling_part(rule))
        if key not in self._pooled and self.parent:
            self._pooled[key] = self.parent[0].scores(member, rule).only(self.parent[1])
        elif key not in self._pooled:
            by_file = [
                member_scores(lines, count, self.window_s, rule, self.competition.classes, self.site_species.get(site))
                for lines, count, site in zip(self.timelines[member], self.files["count"], self.files["site"])
            ]
            self._pooled[key] = Scores.join(by_file)._replace(spread=member.spread, prior=self._prior)
        return self._pooled[key]

    def answer(self, blend: Blend) -> np.ndarray:
        """What a blend of these members would submit: (all windows, classes)."""
        scores = [self.scores(member, blend.rule) for member in blend.members]
        return answer(scores, blend.rule, blend.stages[-1], self.decides)

    def score(
        self, values: np.ndarray, windows: np.ndarray | slice = slice(None), metric: str | OwnMetric = ""
    ) -> float:
        """The metric of `values`, (all windows, classes), on the labelled windows or on a selection of them."""
        values = values[self.rows[windows]]
        competition = self.competition
        if values.dtype == bool and competition.scored_classes != competition.classes:
            values &= np.isin(competition.classes, competition.scored_classes)
        return self.measure(metric).function(self.truth[windows], values, self.foreign[windows])

    def only(self, keep: np.ndarray) -> "OutOfFold":
        """The files where the mask `keep` holds."""
        return dataclasses.replace(
            self, files=self.files[keep], windows=self.windows[keep[self.file_of]], parent=(self, keep), _pooled={}
        )

    def for_classes(self, classes: Sequence[str]) -> "OutOfFold":
        """Only `classes` are scored, as for a specialist."""
        scored = [name for name in self.competition.scored_classes if name in classes]
        return dataclasses.replace(self, competition=dataclasses.replace(self.competition, scored_classes=scored))

    def judged_by(self, metric: str | OwnMetric | None) -> "OutOfFold":
        return dataclasses.replace(self, metric=metric or self.metric)


@functools.cache
def _pooling_part(rule: PostProcessing) -> PostProcessing:
    """Rules that agree in this give a member the same logits."""
    return rule.without(*(name for name, step in STEPS.items() if step.acts_on != "logits"))


def predict_oof(
    competition: Competition,
    runs: Sequence[Run],
    work_dir: StrPath,
    *,
    members: Sequence[str] | Blend = (),
    group_by: str = "",
    focal: bool = False,
    mixed: bool = True,
    site_places: Mapping[str, Sequence[float]] | None = None,
) -> OutOfFold:
    """Score runs on labelled soundscapes, or on focal recordings if `focal` or if no soundscape is new to all.

    Parameters
    ----------
    work_dir : where timelines are cached.
    members : exactly these, by the names of runs or members, or a blend's. By default, all that can be scored.
    group_by : only runs of this grouping are scored, and outside models. By default the work folder's, if a run has it.
    mixed : focal recordings are first mixed into backgrounds, since clean ones flatter a model.
    site_places : {site: [latitude, longitude]}. There, only species recorded within 60 km are predicted.
    """
    notes: list[str] = []
    groups = _of_these_classes(
        named_groups(runs, members) if members else join_folds(runs), competition, members, notes
    )
    groups = {name: far_enough(folds, notes) for name, folds in groups.items()}
    competition, others = _in_one_grouping(competition, groups, group_by, work_dir)
    if not members:
        fitting = [name for name, folds in groups.items() if not others.issuperset(folds)]
        cause = f"it is not split by {competition.group_by}. Set `group_by`, or name it in `weights` to ship it."
        groups = _keep(groups, fitting, cause, notes)
        distinct = [name for name, folds in groups.items() if not is_in_a_probe(folds[0], groups)]
        groups = _keep(groups, distinct, "its probe holds its head. Name it in `weights` to ship both.", notes)
    elif others:
        notes.append(
            f"Not split by {competition.group_by}, and so not scored: {listing(sorted(r.name for r in others))}."
        )
    sources = {SOUNDSCAPES: _soundscapes(competition), MIXED if mixed else FOCAL: _recordings(competition)}
    origins = Origins(competition)
    masks = {
        kind: {run: scorable(files, run, origins) & (run not in others) for folds in groups.values() for run in folds}
        for kind, (files, _) in sources.items()
    }
    judged = {
        name: folds
        for name, folds in groups.items()
        if any(by_run[run].any() for by_run in masks.values() for run in folds)
    }
    if judged and not members:
        cause = "it is a refit without folds, or has seen every labelled file. Name it in `weights` to ship it."
        groups = _keep(groups, judged, cause, notes)

    for kind in [kind for kind in sources if not (focal and kind == SOUNDSCAPES)]:
        files, windows = sources[kind]
        scored = {name: folds for name, folds in judged.items() if kind == SOUNDSCAPES or not may_know_focal(folds)}
        wanted = _new_to_all(kind, files, scored, masks[kind], notes) if scored else {}
        excerpt = {
            FOCAL: lambda path: ("central", lambda: central_excerpt(path)),
            MIXED: in_backgrounds(competition, wanted),
        }
        if found := dict(stored_timelines(wanted, work_dir, competition.validation_window_s, excerpt.get(kind))):
            break
        if kind == SOUNDSCAPES and scored and len(windows):
            notes.append(_NO_SOUNDSCAPE.format(files["labelled"].sum()))
    scored = scored if found else {}
    if scored and not members:
        usable = [
            name for name, folds in groups.items() if name in scored or shipped(folds)[0].info["state"] != "stopped"
        ]
        groups = _keep(groups, usable, "it was stopped, and has no score. Resume it, or name it in `weights`.", notes)
    unscored = [name for name in groups if name not in scored]
    if unjudged := [name for name in unscored if not others.issuperset(groups[name])]:
        notes.append(f"No labelled file is known to be new to {listing(unjudged)}, so no score includes that.")
        if any(map(may_know_focal, groups.values())):
            notes[-1] += " An outside model has probably trained on the focal recordings."
    files = files[files["path"].isin(list(found))]
    windows = windows[windows["path"].isin(list(found))]
    files = files.assign(
        count=_count_windows(files, windows, competition.validation_window_s) if kind == SOUNDSCAPES else 1
    )
    made = make_members(competition, groups, scored, work_dir)
    timelines = {
        made[name]: [[found[path][run] for run in folds if run in found[path]] for path in files["path"]]
        for name, folds in scored.items()
    }
    site_species = {site: species_near(competition.recordings, place) for site, place in (site_places or {}).items()}
    takes_priors = competition.takes_submissions and not competition.edition.wants_decisions
    return OutOfFold(
        competition, kind, competition.edition.metric, files, windows, timelines, site_species, notes,
        [made[name] for name in unscored], call_rates(competition) if takes_priors else [], competition.group_by,
    )  # fmt: skip


def _in_one_grouping(
    competition: Competition, groups: Groups, group_by: str, work_dir: StrPath
) -> tuple[Competition, set[Run]]:
    """The competition in the grouping that judges, and the runs of any other."""
    usual = stored_grouping(competition, workspace.folds_table(Path(work_dir).expanduser()))
    # A run that does not say has the work folder's grouping, and an outside model belongs to every one.
    groupings = {
        run: run.info["group_by"] or usual
        for folds in groups.values()
        for run in folds
        if run.info["state"] != "imported"
    }
    present = list(groupings.values())
    competition = grouped(competition, group_by or (usual if usual in present or not present else present[0]))
    others = {run for run, grouping in groupings.items() if grouping != competition.group_by}
    if competition.windows.empty:  # only focal recordings can judge, and their folds are the same
        others.clear()
    if all(others.issuperset(folds) for folds in groups.values()):
        raise KitError(f"None of {listing(groups)} is split by {group_by}. Train with that `group_by` first.")
    return competition, others


def _of_these_classes(groups: Groups, competition: Competition, named: object, notes: list[str]) -> Groups:
    fitting = [name for name, folds in groups.items() if not set(folds[0].spec.classes).isdisjoint(competition.classes)]
    if len(fitting) < len(groups) and (named or not fitting):
        foreign = [name for name in groups if name not in fitting]
        raise KitError(f"{listing(foreign)}: trained on other classes than those of {competition.folder}.")
    return _keep(groups, fitting, "it was trained on other classes.", notes)


def _keep(groups: Groups, kept: Collection[str], cause: str, notes: list[str]) -> Groups:
    notes += [f"{name} is left out: {cause}" for name in groups if name not in kept]
    return {name: folds for name, folds in groups.items() if name in kept}


def oof_of_blend(
    competition: Competition,
    runs: Sequence[Run],
    work_dir: StrPath,
    blend: Blend,
    focal: bool = False,
    mixed: bool = True,
) -> tuple[OutOfFold, Blend]:
    """A stored blend's out-of-fold predictions, and that blend with only the members that they can judge."""
    group_by = blend.report.get("group_by", "")
    oof = predict_oof(competition, runs, work_dir, members=blend, group_by=group_by, focal=focal, mixed=mixed)
    weights = {member.name: weight for member, weight in zip(blend.members, blend.stages[-1].weights)}
    spreads = {member.name: member.spread for member in blend.members}
    timelines = {
        dataclasses.replace(member, spread=spreads[member.name]): lines for member, lines in oof.timelines.items()
    }
    oof = dataclasses.replace(
        oof, timelines=timelines, site_species=blend.site_species, call_rates=oof.call_rates if blend.call_rates else []
    )
    stage = blend.stages[-1]._replace(weights=[weights[member.name] for member in oof.members])
    return oof, dataclasses.replace(
        Blend.of(competition, oof.members, blend.rule, stage), calibration=blend.calibration
    )


def _soundscapes(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    """All soundscapes, since the unlabelled ones tell what a run has seen, and the labelled windows."""
    files = competition.soundscapes
    windows = competition.whole_windows()
    return files.assign(labelled=files["path"].isin(windows["path"])), windows


def _recordings(competition: Competition) -> tuple[pd.DataFrame, pd.DataFrame]:
    files = competition.recordings.drop_duplicates("path").assign(site="", hour=np.nan, labelled=True)
    labels = [(primary, *others) for primary, others in zip(files["primary_label"], files["secondary_labels"])]
    return files, pd.DataFrame({"path": files["path"], "start": 0.0, "end": float(CENTRAL_S), "labels": labels})


def _count_windows(files: pd.DataFrame, windows: pd.DataFrame, window_s: float) -> np.ndarray:
    """How many windows each file has: as in a submission, or up to its last label if that is later."""
    labelled = (windows.groupby("path")["end"].max() / window_s).round()
    return np.array([max(count_windows(duration(path), window_s), labelled[path]) for path in files["path"]], int)


def _new_to_all(
    kind: str, files: pd.DataFrame, members: Groups, masks: dict[Run, np.ndarray], notes: list[str]
) -> dict[str, list[Run]]:
    """The files that every member can be scored on, each with the runs that may score it."""
    new = np.array([np.any([masks[run] for run in folds], axis=0) for folds in members.values()])
    paths = files[["path"]].reset_index(drop=True)[new.all(axis=0)]
    sizes = new.sum(axis=1)
    if len(paths) < sizes.max():
        notes.append(
            f"Only {len(paths)} {kind} are new to all members, though one has {sizes.max()}; "
            f"{list(members)[sizes.argmin()]} has {sizes.min()}. Train the same folds for each recipe, "
            "and give folds that belong together one `member`."
        )
    paths = seeded_sample(paths, MOST_FOCAL_FILES) if kind != SOUNDSCAPES else paths
    runs = list(dict.fromkeys(run for folds in members.values() for run in folds))
    return {path: [run for run in runs if masks[run][row]] for row, path in paths["path"].items()}
