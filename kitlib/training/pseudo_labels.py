"""Pseudo-labels: what teachers find in the unlabelled soundscapes, as soft targets for a student."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, check_choice
from kitlib.base.settings import Positive, checked
from kitlib.competition.folds import unseen_groups
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, atomic_folder, read_document, write_manifest
from kitlib.inference.blend import Blend, Member
from kitlib.inference.bundle import Bundle, member_runs
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.predict import predict
from kitlib.inference.run import Run


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Model-labelled windows."""

    windows: pd.DataFrame  # `file`, `start`, `end`
    targets: np.ndarray  # (windows, classes), from 0 to 1
    classes: list[str]
    taught: list[str]  # the classes that a teacher knows
    teachers: list[str]
    seen: frozenset[str]  # the recordings that the teachers saw

    def save(self, folder: StrPath) -> None:
        with atomic_folder(folder, "pseudo") as scratch:
            files, times = self.windows["file"].to_numpy(str), self.windows[["start", "end"]].to_numpy(float)
            np.savez(scratch / "labels.npz", targets=self.targets.astype(np.float16), files=files, times=times)
            names = {"classes": self.classes, "taught": self.taught, "teachers": self.teachers}
            write_manifest(scratch, "pseudo", names | {"seen": sorted(self.seen)})

    @classmethod
    def load(cls, folder: StrPath, classes: Sequence[str]) -> "PseudoLabels":
        if not Path(folder, "pseudo.json").exists():
            raise KitError(f"There are no pseudo-labels in {folder}. Make them with 04_pseudo_label.")
        stored = read_document(Path(folder, "pseudo.json"))
        if stored["classes"] != list(classes):
            raise KitError(f"The pseudo-labels in {folder} were made for other classes.")
        with np.load(Path(folder, "labels.npz")) as arrays:
            starts, ends = arrays["times"].T
            windows = pd.DataFrame({"file": arrays["files"].astype(object), "start": starts, "end": ends})
            targets = arrays["targets"]
        return cls(windows, targets, stored["classes"], stored["taught"], stored["teachers"], frozenset(stored["seen"]))

    def unseen_sites(self, competition: Competition) -> list[str]:
        """The labelled sites, or days of a site, that can still judge a student."""
        return unseen_groups(competition.soundscapes, self.seen)

    def mass(self, competition: Competition) -> pd.DataFrame:
        """The sum of the targets, by class (rows) and site (columns)."""
        sites = self.windows["file"].map(competition.soundscapes.set_index("file")["site"]).replace("", "unknown")
        return pd.DataFrame(self.targets.astype(float), columns=self.classes).groupby(sites.rename("site")).sum().T


def sharpen(probabilities: np.ndarray, power: float, cap: float) -> np.ndarray:
    """Raise to `power`, which quiets unsure classes, then scale down the windows whose labels sum to over `cap`."""
    targets = probabilities**power
    return targets / np.maximum(1, targets.sum(axis=1, keepdims=True) / cap)


def pseudo_label(
    competition: Competition,
    runs: Sequence[Run],
    teachers: Sequence[str] | Blend,
    power: float = 1.5,
    cap: float = 1.0,
    most_files: int | None = None,
) -> PseudoLabels:
    """Label the unlabelled soundscapes with a blend, or with named runs whose logits are averaged.

    `most_files` limits the work to a seeded sample of them.
    """
    power, cap = checked("power", power, Positive), checked("cap", cap, Positive)
    unlabelled = competition.soundscapes[~competition.soundscapes["labelled"]]
    if unlabelled.empty:
        raise KitError(f"{competition.folder} has no unlabelled soundscapes in {competition.edition.soundscape_dir}.")
    unlabelled = unlabelled.sample(frac=1, random_state=0)[:most_files].sort_index()
    blend = teachers if isinstance(teachers, Blend) else _equal_blend(competition, runs, teachers)
    used = [run for member in member_runs(blend, runs) for run in member]
    known = {name for run in used for name in run.spec.classes}
    if blend.classes != competition.classes or not known & set(competition.classes):
        raise KitError(f"The teachers were made for other classes than those of {competition.folder}.")
    table = predict(Bundle.of_runs(blend, runs), unlabelled["path"])
    windows = table[["file", "start", "end"]].assign(file=table["file"].map(unlabelled.set_index("path")["file"]))
    return PseudoLabels(
        windows,
        sharpen(table[blend.classes].to_numpy(), power, cap),
        blend.classes,
        [name for name in blend.classes if name in known],
        [run.name for run in used],
        frozenset().union(*(run.seen for run in used)),
    )


def _equal_blend(competition: Competition, runs: Sequence[Run], names: Sequence[str]) -> Blend:
    digests = {run.name: run.spec.sha256 for run in runs}
    for name in names:
        check_choice("teacher", name, digests)
    return Blend.of(competition, [Member(name, {name: digests[name]}) for name in names], PostProcessing())
