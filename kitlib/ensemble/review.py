"""Where a blend goes wrong, on files that none of its runs heard."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.competition.metrics import class_auc
from kitlib.competition.reader import Competition
from kitlib.ensemble.heldout import HeldOut, hold_out
from kitlib.ensemble.timelines import central_span
from kitlib.ensemble.tuning import Plan, untuned_plan
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.inference.windows import Rule, average, probabilities
from kitlib.storage import StrPath

_MOST_PER_CLASS = 2  # so that one confusion does not fill the page


@dataclass(frozen=True, eq=False)
class Review:
    """Probabilities are (all windows of `held`, classes), and NaN for a class that was not trained."""

    held: HeldOut
    plan: Plan
    blended: np.ndarray
    members: dict[str, np.ndarray]
    about: str

    def __str__(self) -> str:
        return "\n- ".join([f"{self.about}, on {self.held}.", *self.held.notes])

    def class_table(self) -> pd.DataFrame:
        """Scores of the classes that are labelled in these files, the worst first."""
        held, truth, competition = self.held, self.held.truth, self.held.competition
        table = competition.taxonomy[["common_name", "class_name"]].set_axis(["name", "taxon"], axis=1)
        table["recordings"] = competition.recordings["primary_label"].value_counts().reindex(table.index, fill_value=0)
        table["labelled windows"] = truth.sum(axis=0)
        for name, values in {"AUC": self.blended, **{f"AUC of {n}": v for n, v in self.members.items()}}.items():
            table[name] = class_auc(truth, np.nan_to_num(values[held.rows]))
        if (called := self._called()) is not None:
            table["precision"] = (called & truth).sum(axis=0) / pd.Series(called.sum(axis=0), table.index)
            table["recall"] = (called & truth).sum(axis=0) / table["labelled windows"]
        return table[truth.any(axis=0)].sort_values("AUC", kind="stable")

    def false_alarms(self, count: int = 5) -> pd.DataFrame:
        """The highest probabilities of a class that is not in the window's label."""
        called = self._called()
        return self._cases(self.blended, ~self.held.truth & (True if called is None else called), count)

    def misses(self, count: int = 5) -> pd.DataFrame:
        """The lowest probabilities of a class that is in the window's label."""
        called = self._called()
        return self._cases(-self.blended, self.held.truth & (True if called is None else ~called), count)

    def disagreements(self, count: int = 5) -> pd.DataFrame:
        """The widest gaps between the members' probabilities."""
        values = list(self.members.values()) or [self.blended]
        gaps = np.fmax.reduce(values) - np.fmin.reduce(values)
        return self._cases(gaps, gaps[self.held.rows] > 0, count)

    def _called(self) -> np.ndarray | None:
        """(labelled windows, classes) decisions, in the editions that submit them."""
        decides = self.held.competition.edition.wants_decisions and self.members
        return self.plan.answer(self.held)[self.held.rows] if decides else None

    def _cases(self, badness: np.ndarray, eligible: np.ndarray, count: int) -> pd.DataFrame:
        """The worst cases, each pair of file and class once. The index is the row in `held.windows`."""
        held, competition = self.held, self.held.competition
        badness, names = badness[held.rows], competition.taxonomy["common_name"]
        rows, columns = np.nonzero(eligible & ~np.isnan(badness) & names.index.isin(competition.scored_classes))
        pairs = pd.DataFrame({"row": rows, "column": columns, "file": held.file_of[rows]})
        pairs = pairs.iloc[np.argsort(-badness[rows, columns], kind="stable")].drop_duplicates(["file", "column"])
        pairs, cases = pairs.groupby("column").head(_MOST_PER_CLASS).head(count), []
        for row, column in zip(pairs["row"], pairs["column"]):
            path, start, end, labels = held.windows.iloc[row][["path", "start", "end", "labels"]]
            if held.is_focal:  # its central part was scored
                start, end = central_span(path)
            heard = ", ".join(names.get(label, label) for label in labels) or "no call"
            scores = self.blended[held.rows[row], column]
            cases.append((Path(path).name, start, end, names.index[column], names.iloc[column], scores, heard))
        headings = ["file", "start", "end", "class", "name", "probability", "labelled as"]
        return pd.DataFrame(cases, index=pairs["row"].to_numpy(), columns=headings)


def review(competition: Competition, runs: Sequence[Run], work_dir: StrPath, blend_path: StrPath) -> Review:
    """Review the blend at `blend_path`, or the plain mean of all runs if there is none of these runs."""
    blend = Blend.load(blend_path) if Path(blend_path).exists() else None
    family_of = {run.spec.sha256: run.info["family"] for run in runs}
    shipped = [set(member.runs.values()) for member in blend.members] if blend else []
    if blend and blend.classes == competition.classes and set().union(*shipped) <= set(family_of):
        families = {family_of[digest] for digest in set().union(*shipped)}  # a refit's folds stand in for it
        held = hold_out(competition, [run for run in runs if run.info["family"] in families], work_dir)
        held, stage = dataclasses.replace(held, site_species=blend.site_species), blend.stages[-1]
        weights = {
            number: weight
            for digests, weight in zip(shipped, stage.weights)
            for number, candidate in enumerate(held.candidates)
            if digests & candidate.digests
        }
        plan = Plan(list(weights), stage._replace(weights=list(weights.values())), blend.rule)
        about = "The blend (its search saw these labels, so its scores here flatter it a little)"
    else:
        held = hold_out(competition, runs, work_dir)
        plan = untuned_plan(range(len(held.candidates)), Rule())
        about = f"The plain mean of all runs ({'the blend is of other runs' if blend else 'there is no blend yet'})"
    if held.files.empty:
        return Review(held, plan, np.zeros((0, len(competition.classes))), {}, about)
    scores = {held.candidates[number].member.name: held.scores(number, plan.rule) for number in plan.order}
    rule = plan.rule.for_probabilities()
    blended = probabilities(average(list(scores.values()), plan.stage.weights), rule)
    return Review(held, plan, blended, {name: probabilities(own, rule) for name, own in scores.items()}, about)
