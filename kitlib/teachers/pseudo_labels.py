"""Pseudo-labels: what teachers find in the unlabelled soundscapes, as soft targets for a student."""

import dataclasses
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.base.settings import Count, Positive, checked
from kitlib.competition.folds import Fold, seeded_sample
from kitlib.competition.origins import is_group, unseen_groups
from kitlib.competition.reader import Competition
from kitlib.competition.split import grouped
from kitlib.files import mounts
from kitlib.files.storage import StrPath, atomic_folder, fingerprint, lock, read_document, write_manifest
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.inference.timeline import window_places
from kitlib.teachers.teacher import OTHER_FOLDS, Teachers, for_fold, teachers_by_fold, teaching_timelines

_LOWEST_POWER = 0.6  # that `power` may come to by default
_HIGHEST_POWER = 1.5
_NETWORKS_POWER = 1.5  # a student that is taught its teacher's doubts only copies them
_ROUNDING = 0.01  # by which the same targets may differ between machines


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Model-labelled windows."""

    windows: pd.DataFrame  # `file`, `start`, `end`
    targets: np.ndarray  # (windows, classes), from 0 to 1
    classes: list[str]
    taught: list[str]  # the classes that a teacher knows; the others are unknown, not absent
    teachers: list[str]
    seen: frozenset[str]  # the recordings that the teachers saw
    source: str = ""  # a digest of the teachers' experiments and of the settings, whatever their folds
    origin: str = ""  # stands for the targets in a student's identity, where they are not stored bit for bit
    by_fold: dict[int, "PseudoLabels"] = field(default_factory=dict)  # from the teachers of that fold alone

    def for_fold(self, fold: Fold) -> "PseudoLabels":
        return for_fold({"all": self, **self.by_fold}, fold)  # type: ignore[dict-item]

    @property
    def folds(self) -> list[int]:
        """Those that have teachers of their labels."""
        return [fold for fold in self.by_fold if fold != OTHER_FOLDS]

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "PseudoLabels":
        """These labels after your own function of (windows, classes) targets. A row of NaN drops its window."""
        trial = np.random.default_rng(0).random((200, len(self.classes))) ** np.arange(1, 201)[:, None]
        effect = np.nan_to_num(change(trial), nan=-1).round(3).tolist()
        return dataclasses.replace(
            self,
            targets=np.asarray(change(self.targets.astype(np.float32)), np.float16),
            source=fingerprint([self.source, effect]),
            by_fold={fold: labels.map(change) for fold, labels in self.by_fold.items()},
        )

    def save(self, folder: StrPath) -> Path:
        """Store them as the latest round: in `folder`, or else in `folder-2`, `folder-3`, ... Returns where.

        If the latest round, here or in an input of a Kaggle session, is these labels, they keep its number.
        """
        first = Path(folder).expanduser()
        with lock(first):
            rounds = stored_rounds(first)
            number = max(rounds, default=0)
            is_new = not rounds or not self._is_stored_in(rounds[number])
            if is_new:
                number += 1
            target = first if number == 1 else first.with_name(f"{first.name}-{number}")
            if is_new:
                self._write(target)
            elif not (target / "pseudo.json").exists():
                # Another machine rounds differently, and a student that resumes needs the very same targets.
                with atomic_folder(target, "pseudo") as scratch:
                    for name in ("labels.npz", "pseudo.json"):
                        shutil.copyfile(rounds[number] / name, scratch / name)
        return target

    def _is_stored_in(self, folder: Path) -> bool:
        if read_document(folder / "pseudo.json")["classes"] != self.classes:
            return False
        stored = PseudoLabels.load(folder, self.classes)
        if stored.source != self.source or stored.windows.to_numpy().tolist() != self.windows.to_numpy().tolist():
            return False
        return self._is_like(stored) and all(
            self.by_fold[fold]._is_like(stored.for_fold(fold)) for fold in self.by_fold
        )

    def _is_like(self, other: "PseudoLabels") -> bool:
        saw_the_same = all(map(is_group, self.seen ^ other.seen))
        are_close = np.allclose(self.targets, other.targets, 0, _ROUNDING, equal_nan=True)
        return self.teachers == other.teachers and saw_the_same and are_close

    def _manifest(self) -> dict:
        folds = {str(fold): labels._metadata() for fold, labels in self.by_fold.items()}
        return self._metadata() | {"classes": self.classes, "source": self.source, "folds": folds}

    def _write(self, folder: Path) -> None:
        parts = {"": self} | {f"-{fold}": labels for fold, labels in self.by_fold.items()}
        with atomic_folder(folder, "pseudo") as scratch:
            arrays: dict = {f"targets{suffix}": labels.targets.astype(np.float16) for suffix, labels in parts.items()}
            files = self.windows["file"].to_numpy(str)
            times = self.windows[["start", "end"]].to_numpy(float)
            np.savez(scratch / "labels.npz", files=files, times=times, **arrays)
            write_manifest(scratch, "pseudo", self._manifest())

    def _metadata(self) -> dict:
        return {"taught": self.taught, "teachers": self.teachers, "seen": sorted(self.seen)}

    @classmethod
    def load(cls, folder: StrPath, classes: Sequence[str]) -> "PseudoLabels":
        if not Path(folder, "pseudo.json").exists():
            raise KitError(f"There are no pseudo-labels in {folder}. Make them with 04_pseudo_label.")
        stored = read_document(Path(folder, "pseudo.json"))
        if stored["classes"] != list(classes):
            raise KitError(f"The pseudo-labels in {folder} were made for other classes.")
        source = stored.get("source") or fingerprint(stored["teachers"])
        with np.load(Path(folder, "labels.npz")) as arrays:
            starts, ends = arrays["times"].T
            windows = pd.DataFrame({"file": arrays["files"].astype(object), "start": starts, "end": ends})

            def part(metadata: dict, suffix: str) -> PseudoLabels:
                names = (stored["classes"], metadata["taught"], metadata["teachers"], frozenset(metadata["seen"]))
                return cls(windows, arrays[f"targets{suffix}"], *names, source, metadata.get("origin", ""))

            by_fold = {int(fold): part(metadata, f"-{fold}") for fold, metadata in stored.get("folds", {}).items()}
            return dataclasses.replace(part(stored, ""), by_fold=by_fold)

    def mass(self, competition: Competition) -> pd.DataFrame:
        """The sum of the targets, by class (rows) and site (columns)."""
        sites = self.windows["file"].map(competition.soundscapes.set_index("file")["site"]).replace("", "unknown")
        return pd.DataFrame(self.targets.astype(float), columns=self.classes).groupby(sites.rename("site")).sum().T


def stored_rounds(first: Path) -> dict[int, Path]:
    """By number, the rounds that go by the name of `first`: beside it, or else in an input of a Kaggle session."""
    rounds = {}
    for place in [*mounts.attached(), first.parent]:
        for manifest in place.glob("*/pseudo.json"):
            if named := re.fullmatch(re.escape(first.name) + r"(?:-(\d+))?", manifest.parent.name):
                rounds[int(named[1] or 1)] = manifest.parent
    return rounds


def sharpen(probabilities: np.ndarray, power: float | None, cap: float) -> np.ndarray:
    """Raise to `power`, then scale down the windows whose labels sum to over `cap`.

    By default it is the power that takes the median window's top class to 0.5. So a timid teacher is lifted, but
    not one whose windows already hold a whole label each: that would mostly lift the many absent classes.
    """
    if not power:
        typical = float(np.clip(np.median(probabilities.max(axis=1)), 1e-6, 0.99))
        may_lift = min(cap, probabilities.sum(axis=1).mean()) <= 1
        power = np.clip(np.log(0.5) / np.log(typical), _LOWEST_POWER if may_lift else 1, _HIGHEST_POWER)
    targets = probabilities.astype(np.float32) ** np.float32(power)
    return targets / np.maximum(1, targets.sum(axis=1, keepdims=True) / cap)


def pseudo_label(
    competition: Competition,
    runs: Sequence[Run],
    teachers: Sequence[str] | Blend,
    power: float | None = None,
    cap: float | None = None,
    most_files: int | None = None,
    work_dir: StrPath | None = None,
) -> PseudoLabels:
    """Label the unlabelled soundscapes with a blend, or with named runs or members whose logits are averaged.

    Each of the teachers' folds gets labels of its own, so that a student on that fold can still be scored.
    `power` and `cap` are those of `sharpen`. With neither, the kit's own networks get a power of 1.5,
    or of 1 where no soundscape is labelled.
    `most_files` limits the work to a seeded sample. With a `work_dir`, no file is scored twice, even after a kill.
    """
    by_fold = teachers_by_fold(competition, runs, teachers)
    for fold, group in by_fold.items():
        title = "Any other fold" if fold == OTHER_FOLDS else f"Fold {fold}"
        group_by = max(run.info["group_by"] for run in group.runs)  # an outside model has none
        groups = listing(unseen_groups(grouped(competition, group_by).soundscapes, group.seen), 12)
        print(
            f"{title} is labelled by {', '.join(run.name for run in group.runs)}. "
            f"Labelled {group_by or 'site'}s that can still judge a student: {groups}"
        )
    if power is None and cap is None and not by_fold["all"].has_outside_model:
        power = _NETWORKS_POWER if len(competition.windows) else 1  # their `caution` has then done as much
    return label_soundscapes(competition, by_fold, work_dir, power, cap, most_files)


def label_soundscapes(
    competition: Competition,
    by_fold: dict[Fold, Teachers],
    work_dir: StrPath | None,
    power: float | None = None,
    cap: float | None = None,
    most_files: int | None = None,
) -> PseudoLabels:
    """Without a `cap`, each of several species in a window keeps its whole label."""
    power = None if power is None else checked("power", power, Positive)
    cap = None if cap is None else checked("cap", cap, Positive)
    unlabelled = competition.soundscapes[~competition.soundscapes["labelled"]]
    window_s = competition.edition.window_s
    if most_files is not None:
        unlabelled = seeded_sample(unlabelled, checked("most_files", most_files, Count)).sort_index()
    files = dict(zip(unlabelled["path"], unlabelled["file"]))
    runs = list(dict.fromkeys(run for group in by_fold.values() for run in group.runs))
    durations: dict[str, float] = {}
    values = {fold: list[np.ndarray]() for fold in by_fold}
    for path, timelines in teaching_timelines(files, runs, work_dir, window_s):
        durations[files[path]] = timelines[runs[0]].duration_s
        for fold, group in by_fold.items():
            values[fold].append(group.probabilities(path, timelines).astype(np.float32))
    if not durations:
        raise KitError(f"{competition.folder} has no unlabelled soundscapes in {competition.edition.soundscape_dir}.")
    windows = window_places(durations.items(), window_s)
    settings = [power, cap or 1.0, most_files]  # stored students have a 1 here
    source = fingerprint([by_fold["all"].family, settings])
    labels = {}
    for fold, group in by_fold.items():
        targets = sharpen(np.concatenate(values.pop(fold)), power, cap or np.inf).astype(np.float16)
        origin = fingerprint(
            [group.family, [run.digest for run in group.runs], group.blend.calibration, settings, list(durations)]
        )
        names = (competition.classes, group.known_classes, [run.name for run in group.runs], group.seen)
        labels[fold] = PseudoLabels(windows, targets, *names, source, origin)
    return dataclasses.replace(labels.pop("all"), by_fold={int(fold): part for fold, part in labels.items()})
