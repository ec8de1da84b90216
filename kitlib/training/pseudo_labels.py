"""Pseudo-labels: what teachers find in the unlabelled soundscapes, as soft targets for a student."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.base.settings import Count, Positive, checked
from kitlib.competition.folds import Fold, seeded_sample, unseen_groups
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, atomic_folder, fingerprint, lock, read_document, write_manifest
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.inference.stored import stored_timelines
from kitlib.inference.timeline import window_places
from kitlib.training.teacher import Teachers, teachers_by_fold

_POWERS = (0.6, 1.5)  # what `power` may come to by default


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
    origin: str = ""  # a digest of the very teachers, settings and files
    by_fold: dict[int, "PseudoLabels"] = field(default_factory=dict)  # from the teachers of that fold alone

    def for_fold(self, fold: Fold) -> "PseudoLabels":
        return self if isinstance(fold, str) else self.by_fold.get(fold, self)

    def save(self, folder: StrPath) -> Path:
        """Store them in `folder`, or as the next round in `folder-2`, `folder-3`, ... if that holds others.

        If the latest round is these labels, it is returned.
        """
        first = Path(folder).expanduser()
        names = itertools.chain([first], (first.with_name(f"{first.name}-{number}") for number in itertools.count(2)))
        with lock(first):
            latest = None
            while ((free := next(names)) / "pseudo.json").exists():
                latest = free
            if latest and self._manifest().items() <= read_document(latest / "pseudo.json").items():
                return latest
            self._write(free)
        return free

    def _manifest(self) -> dict:
        folds = {str(fold): own._story() for fold, own in self.by_fold.items()}
        return self._story() | {"classes": self.classes, "source": self.source, "folds": folds}

    def _write(self, folder: Path) -> None:
        parts = {"": self} | {f"-{fold}": own for fold, own in self.by_fold.items()}
        with atomic_folder(folder, "pseudo") as scratch:
            arrays: dict = {f"targets{suffix}": own.targets.astype(np.float16) for suffix, own in parts.items()}
            files, times = self.windows["file"].to_numpy(str), self.windows[["start", "end"]].to_numpy(float)
            np.savez(scratch / "labels.npz", files=files, times=times, **arrays)
            write_manifest(scratch, "pseudo", self._manifest())

    def _story(self) -> dict:
        return {"taught": self.taught, "teachers": self.teachers, "seen": sorted(self.seen), "origin": self.origin}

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

            def part(story: dict, suffix: str) -> PseudoLabels:
                names = (stored["classes"], story["taught"], story["teachers"], frozenset(story["seen"]))
                return cls(windows, arrays[f"targets{suffix}"], *names, source, story.get("origin", ""))

            by_fold = {int(fold): part(story, f"-{fold}") for fold, story in stored.get("folds", {}).items()}
            return dataclasses.replace(part(stored, ""), by_fold=by_fold)

    def mass(self, competition: Competition) -> pd.DataFrame:
        """The sum of the targets, by class (rows) and site (columns)."""
        sites = self.windows["file"].map(competition.soundscapes.set_index("file")["site"]).replace("", "unknown")
        return pd.DataFrame(self.targets.astype(float), columns=self.classes).groupby(sites.rename("site")).sum().T


def sharpen(probabilities: np.ndarray, power: float | None, cap: float) -> np.ndarray:
    """Raise to `power`, then scale down the windows whose labels sum to over `cap`.

    By default it is the power that takes the median window's top class to 0.5: a timid teacher is lifted.
    """
    typical = float(np.clip(np.median(probabilities.max(axis=1)), 1e-6, 0.99))
    targets = probabilities.astype(np.float32) ** np.float32(power or np.clip(np.log(0.5) / np.log(typical), *_POWERS))
    return targets / np.maximum(1, targets.sum(axis=1, keepdims=True) / cap)


def pseudo_label(
    competition: Competition,
    runs: Sequence[Run],
    teachers: Sequence[str] | Blend,
    power: float | None = None,
    cap: float = 1.0,
    most_files: int | None = None,
    work_dir: StrPath | None = None,
) -> PseudoLabels:
    """Label the unlabelled soundscapes with a blend, or with named runs or members whose logits are averaged.

    Each of the teachers' folds gets labels of its own, so that a student on that fold can still be scored.
    `most_files` limits the work to a seeded sample. With a `work_dir`, no file is scored twice, even after a kill.
    """
    by_fold = teachers_by_fold(competition, runs, teachers)
    for fold, own in by_fold.items():
        sites = ", ".join(unseen_groups(competition.soundscapes, own.seen)) or "none"
        print(
            f"Fold {fold} is labelled by {', '.join(run.name for run in own.runs)}. "
            f"Labelled sites that can still judge a student: {sites}"
        )
    return label_soundscapes(competition, by_fold, work_dir, power, cap, most_files)


def label_soundscapes(
    competition: Competition,
    by_fold: dict[Fold, Teachers],
    work_dir: StrPath | None,
    power: float | None = None,
    cap: float = 1.0,
    most_files: int | None = None,
) -> PseudoLabels:
    power, cap = None if power is None else checked("power", power, Positive), checked("cap", cap, Positive)
    unlabelled, window_s = competition.soundscapes[~competition.soundscapes["labelled"]], competition.edition.window_s
    if most_files is not None:
        unlabelled = seeded_sample(unlabelled, checked("most_files", most_files, Count)).sort_index()
    files = dict(zip(unlabelled["path"], unlabelled["file"]))
    runs = list(dict.fromkeys(run for own in by_fold.values() for run in own.runs))
    durations, values = dict[str, float](), {fold: list[np.ndarray]() for fold in by_fold}
    for path, timelines in stored_timelines(dict.fromkeys(files, runs), work_dir, window_s):
        durations[files[path]] = timelines[runs[0]].duration_s
        for fold, own in by_fold.items():
            values[fold].append(own.probabilities(path, timelines).astype(np.float32))
    if not durations:
        raise KitError(f"{competition.folder} has no unlabelled soundscapes in {competition.edition.soundscape_dir}.")
    windows, settings = window_places(durations.items(), window_s), [power, cap, most_files]
    source, labels = fingerprint([by_fold["all"].experiment, settings]), {}
    for fold, own in by_fold.items():
        targets = sharpen(np.concatenate(values.pop(fold)), power, cap).astype(np.float16)
        origin = fingerprint(
            [own.experiment, [run.digest for run in own.runs], own.blend.calibration, settings, list(durations)]
        )
        names = (competition.classes, own.known_classes, [run.name for run in own.runs], own.seen)
        labels[fold] = PseudoLabels(windows, targets, *names, source, origin)
    return dataclasses.replace(labels.pop("all"), by_fold={int(fold): own for fold, own in labels.items()})
