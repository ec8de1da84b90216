"""What differs between the years, as data, and how to tell them apart."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from kitlib.base.errors import KitError, check_choice
from kitlib.base.settings import Checked, Count, Positive, Whole
from kitlib.competition.metrics import METRICS
from kitlib.competition.row_ids import RowId, window_length
from kitlib.files.tables import read_table


@dataclass(frozen=True)
class Edition(Checked):
    """One year's layout and rules. The defaults are 2026's."""

    noun = "edition setting"

    year: Whole = 2026  # 0 for a folder per species
    slug: str = "birdclef-2026"
    train_table: str = "train.csv"
    audio_dir: str = "train_audio"
    soundscape_dir: str = "train_soundscapes"
    labels_table: str = "train_soundscapes_labels.csv"
    test_dir: str = "test_soundscapes"
    detections_are_labels: bool = False  # whether a model's tables among the soundscapes count as the truth
    # A score column per class, names in one cell, or a row per class.
    form: Literal["columns", "labels", "pairs"] = "columns"
    metric: str = "macro_auc"
    window_s: Positive = 5.0
    time_limit_minutes: Positive = 90.0
    test_files: Count = 600
    test_file_s: Positive = 60.0
    row_id: str = ""  # a template such as "{file}_{start}"; empty: the form that the sample submission has

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("metric", self.metric, METRICS)
        if self.form != "columns" and not self.wants_decisions:
            raise KitError(f"The metric {self.metric} needs scores, but this edition's submission holds decisions.")
        if self.row_id:
            RowId(self.row_id, self.window_s).check(per_class=self.form == "pairs")

    @property
    def wants_decisions(self) -> bool:
        return METRICS[self.metric].decisions

    def within(self, minutes: float | None) -> "Edition":
        """This edition under another time limit, or under its own if that is None."""
        return self if minutes is None else self.replace(time_limit_minutes=minutes)


def _edition(year: int, minutes: float, files: int, file_s: float, **layout: Any) -> Edition:
    if year < 2025:
        layout["train_table"] = "train_metadata.csv"
    return Edition(year, f"birdclef-{year}", time_limit_minutes=minutes, test_files=files, test_file_s=file_s, **layout)


_LAYOUT_2021 = {"audio_dir": "train_short_audio", "labels_table": "train_soundscape_labels.csv", "form": "labels"}
EDITIONS = {
    2021: _edition(2021, 540, 80, 600, metric="row_f1", **_LAYOUT_2021),
    2022: _edition(2022, 540, 5500, 60, metric="balanced_accuracy", form="pairs"),
    2023: _edition(2023, 120, 200, 600, metric="padded_cmap"),
    2024: _edition(2024, 120, 1100, 240, soundscape_dir="unlabeled_soundscapes"),
    2025: _edition(2025, 90, 700, 60),
    2026: _edition(2026, 90, 600, 60),
}
SPECIES_FOLDERS = Edition(year=0, slug="", audio_dir="")


def read_sample(folder: Path) -> pd.DataFrame | None:
    """The folder's sample submission, if it has one."""
    path = folder / "sample_submission.csv"
    return read_table(path, ["row_id"], keep_case=True) if path.exists() else None


def read_scored_classes(folder: Path) -> list[str] | None:
    """The classes that 2022 scores."""
    path = folder / "scored_birds.json"
    try:
        return [str(name) for name in json.loads(path.read_text(encoding="utf-8-sig"))] if path.exists() else None
    except (ValueError, TypeError) as error:
        raise KitError(f"{path} is not a JSON list of class names: {error}") from error


def recognise(folder: Path, sample: pd.DataFrame | None) -> Edition | None:
    """The edition of a competition folder, or None if it has none of a competition's tables."""
    edition = _by_layout(folder, sample)
    if edition is None or sample is None:
        return edition
    in_ids = read_scored_classes(folder) or []
    return edition.replace(window_s=window_length(list(sample["row_id"]), edition.window_s, in_ids))


def _by_layout(folder: Path, sample: pd.DataFrame | None) -> Edition | None:
    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    columns = [] if sample is None else [name.lower() for name in sample.columns[1:]]
    first_id = "" if sample is None else "".join(sample["row_id"][:1])
    named = re.search(r"(?:birdclef-|^BC)(20\d\d)", f"{first_id} {folder.resolve().name}")
    year = int(named[1]) if named else 0
    if columns == ["birds"] or has("train_short_audio", "train_soundscape_labels.csv"):
        return EDITIONS[2021]
    if columns == ["target"] or has("scored_birds.json"):
        return EDITIONS[2022]
    if has("train_metadata.csv") or (
        len(columns) in (264, 182) and year < 2025 and not has("train.csv", "taxonomy.csv")
    ):
        return EDITIONS[2024 if year == 2024 or has("unlabeled_soundscapes") or len(columns) == 182 else 2023]
    if not columns and not has("train.csv", "taxonomy.csv"):
        return None
    if year <= 2026:
        return EDITIONS[2026 if year == 2026 or has("train_soundscapes_labels.csv") else 2025]
    return Edition(year, f"birdclef-{year}")
