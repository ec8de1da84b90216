"""Where a blend goes wrong, on files that none of its runs saw."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.competition.corrections import ACTIONS
from kitlib.competition.metrics import class_ap, class_auc
from kitlib.competition.names import below_soundscapes
from kitlib.competition.reader import Competition
from kitlib.ensemble.oof import OutOfFold, oof_of_blend, predict_oof
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run
from kitlib.scoring.stored import central_span

_MOST_PER_CLASS = 2  # so that one confusion does not fill the page
_LIKELY = 0.5
_UNLIKELY = 0.1
_MOST_DOUBTED = 0.2  # labels that the blend contradicts, for each that it confirms


@dataclass(frozen=True, eq=False)
class Review:
    """Probabilities are (all windows of `oof`, classes), and NaN for a class that was not trained."""

    oof: OutOfFold
    blend: Blend
    blended: np.ndarray
    members: dict[str, np.ndarray]
    about: str

    def __str__(self) -> str:
        lines = [f"{self.about}, on {self.oof}.", *self.oof.notes]
        if self.members:
            auc, precision = self.class_table()[["AUC", "average precision"]].mean()
            lines[0] += f" Its probabilities have a macro AUC of {auc:.3f} and a cmAP of {precision:.3f}."
        return "\n- ".join(lines)

    def class_table(self) -> pd.DataFrame:
        """Scores of the classes that are labelled in these files, the worst first."""
        oof = self.oof
        truth = oof.truth
        competition = oof.competition
        table = competition.taxonomy[["common_name", "class_name"]].set_axis(["name", "taxon"], axis=1)
        table["recordings"] = competition.recordings["primary_label"].value_counts().reindex(table.index, fill_value=0)
        table["labelled windows"] = truth.sum(axis=0)
        for name, values in {"AUC": self.blended, **{f"AUC of {n}": v for n, v in self.members.items()}}.items():
            is_known = ~np.isnan(values).all(axis=0)
            table[name] = class_auc(truth & is_known, np.nan_to_num(values[oof.rows]))
        is_trained = ~np.isnan(self.blended).all(axis=0)
        precisions = class_ap(truth & is_trained, np.nan_to_num(self.blended[oof.rows]))
        table.insert(table.columns.get_loc("AUC") + 1, "average precision", precisions)
        if (called := self._called()) is not None:
            table["precision"] = (called & truth).sum(axis=0) / pd.Series(called.sum(axis=0), table.index)
            table["recall"] = (called & truth).sum(axis=0) / table["labelled windows"]
        return table[truth.any(axis=0)].sort_values("AUC", kind="stable")

    def false_alarms(self, count: int = 5) -> pd.DataFrame:
        """The highest probabilities of a class that is not in the window's label."""
        called = self._called()
        return self._cases(self.blended, ~self.oof.truth & (True if called is None else called), count)

    def misses(self, count: int = 5) -> pd.DataFrame:
        """The lowest probabilities of a class that is in the window's label."""
        called = self._called()
        return self._cases(-self.blended, self.oof.truth & (True if called is None else ~called), count)

    def disagreements(self, count: int = 5) -> pd.DataFrame:
        """The widest gaps between the members' probabilities."""
        values = list(self.members.values()) or [self.blended]
        gaps = np.fmax.reduce(values) - np.fmin.reduce(values)
        return self._cases(gaps, gaps[self.oof.rows] > 0, count)

    def label_errors(self, count: int = 50) -> pd.DataFrame:
        """Focal recordings in which another class is likely and no listed one is, as a table of `corrections`.

        Few labels are wrong, so a blend that contradicts many is wrong itself, and proposes nothing. It must also
        agree with at least half of the labels of both classes.
        """
        oof = self.oof
        truth = oof.truth
        classes = np.array(oof.competition.classes)
        values = np.nan_to_num(self.blended[oof.rows])
        others = values * ~truth
        proposed = others.argmax(axis=1)
        files = oof.files.iloc[oof.file_of].reindex(columns=["filename", "primary_label"])
        table = pd.DataFrame({"filename": files["filename"].to_numpy(), "primary_label": classes[proposed]})
        table[ACTIONS[1:]] = ""
        table["labelled_as"] = files["primary_label"].to_numpy()
        table["probability"] = others.max(axis=1).round(3)
        called = values > _LIKELY
        found = truth & (values >= _UNLIKELY)
        doubted = (others.max(axis=1) > _LIKELY) & ~found.any(axis=1) & oof.is_focal
        trusted = doubted.sum() <= _MOST_DOUBTED * (called & truth).any(axis=1).sum()
        precise = (called & truth).sum(axis=0) >= np.maximum(1, (called & ~truth).sum(axis=0))
        learnt = found.sum(axis=0) >= np.maximum(1, (truth & ~found).sum(axis=0))
        doubted &= trusted & precise[proposed] & (truth & learnt).any(axis=1)
        return table[doubted].sort_values("probability", ascending=False, kind="stable").head(count)

    def _called(self) -> np.ndarray | None:
        """(labelled windows, classes) decisions, in the editions that submit them."""
        decides = self.oof.competition.edition.wants_decisions and self.members
        return self.oof.answer(self.blend)[self.oof.rows] if decides else None

    def _cases(self, badness: np.ndarray, eligible: np.ndarray, count: int) -> pd.DataFrame:
        """The worst cases, each pair of file and class once. The index is the row in `oof.windows`."""
        oof = self.oof
        competition = oof.competition
        badness = badness[oof.rows]
        names = competition.taxonomy["common_name"]
        rows, columns = np.nonzero(eligible & ~np.isnan(badness) & names.index.isin(competition.scored_classes))
        pairs = pd.DataFrame({"row": rows, "column": columns, "file": oof.file_of[rows]})
        pairs = pairs.iloc[np.argsort(-badness[rows, columns], kind="stable")].drop_duplicates(["file", "column"])
        pairs = pairs.groupby("column").head(_MOST_PER_CLASS).head(count)
        cases = []
        for row, column in zip(pairs["row"], pairs["column"]):
            path, start, end, labels = oof.windows.iloc[row][["path", "start", "end", "labels"]]
            if oof.is_focal:  # its central part was scored
                start, end = central_span(path)
            labelled = ", ".join(names.get(label, label) for label in labels) or "no call"
            scores = self.blended[oof.rows[row], column]
            file = below_soundscapes(path, competition.edition.soundscape_dir)
            cases.append((file, start, end, names.index[column], names.iloc[column], scores, labelled))
        headings = ["file", "start", "end", "class", "name", "probability", "labelled as"]
        return pd.DataFrame(cases, index=pairs["row"].to_numpy(), columns=headings)


def review(
    competition: Competition,
    runs: Sequence[Run],
    work_dir: StrPath,
    blend_path: StrPath,
    focal: bool = False,
    group_by: str = "",
) -> Review:
    """Review the blend at `blend_path`, or the plain mean of all runs if there is none of these runs and `group_by`.

    With `focal`, on held-out focal recordings even if there are labelled soundscapes.
    """
    blend = Blend.load(blend_path) if Path(blend_path).exists() else None
    digests = {digest for run in runs for digest in (run.digest, run.spec.sha256)}
    if (
        blend
        and group_by in ("", blend.report.get("group_by") or group_by)
        and blend.classes == competition.classes
        and all(set(member.runs.values()) <= digests for member in blend.members)
    ):
        calibrated = {member.name for member in blend.members if member.scored_by}
        oof, blend = oof_of_blend(competition, runs, work_dir, blend, focal=focal, mixed=False)
        if calibrated != {member.name for member in oof.members}:  # it would overstate some of them without the others
            blend = dataclasses.replace(blend, calibration=blend.calibration and [1.0, 0.0])
        about = "The blend (its search saw these labels, so its scores here flatter it a little)"
    else:
        oof = predict_oof(competition, runs, work_dir, group_by=group_by, focal=focal, mixed=False)
        about = f"The plain mean of all runs ({'the blend is of other runs' if blend else 'there is no blend yet'})"
        blend = Blend.of(competition, oof.members, PostProcessing())
    if oof.files.empty:
        return Review(oof, blend, np.zeros((0, len(competition.classes))), {}, about)
    people = blend.for_probabilities()
    scores = {member.name: oof.scores(member, people.rule) for member in blend.members}
    singles = {
        name: np.where(np.isnan(single.windows), np.nan, people.probabilities([single]))
        for name, single in scores.items()
    }
    is_unknown = np.isnan(list(singles.values())).all(axis=0)
    return Review(oof, blend, np.where(is_unknown, np.nan, people.probabilities(list(scores.values()))), singles, about)
