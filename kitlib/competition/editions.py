"""What differs between the years, as data, and how to tell them apart."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.base.settings import Checked, Count, Positive, Whole
from kitlib.competition.metrics import METRICS
from kitlib.competition.row_ids import RowId, window_length
from kitlib.files.tables import MissingColumn, column_key, read_table

RECORDING_COLUMNS = [
    "primary_label",
    "filename",
    "secondary_labels",
    "author",
    "collection",
    "latitude",
    "longitude",
    "rating",
]
NAME_COLUMNS = ["common_name", "scientific_name", "class_name"]
_LABEL_COLUMNS = ["filename", "start", "end", "primary_label"]
_LABEL_COLUMNS_2021 = ["site", "audio_id", "seconds", "birds"]
_SAMPLE_COLUMNS = ["row_id", "birds", "target"]
COLUMNS = sorted({*RECORDING_COLUMNS, *NAME_COLUMNS, *_LABEL_COLUMNS, *_LABEL_COLUMNS_2021, *_SAMPLE_COLUMNS})


@dataclass(frozen=True)
class Edition(Checked):
    """One year's layout and rules. The defaults are 2026's, and docs/new-edition.md explains each field."""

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
    taxonomy_table: str = "taxonomy.csv"
    sample_table: str = "sample_submission.csv"
    columns: dict[str, str] = field(default_factory=dict, hash=False)  # from the tables' names to those of `COLUMNS`

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("metric", self.metric, METRICS)
        if self.form != "columns" and not self.wants_decisions:
            raise KitError(f"The metric {self.metric} needs scores, but this edition's submission holds decisions.")
        if self.row_id:
            RowId(self.row_id, self.window_s).check(per_class=self.form == "pairs")
        if unknown := [ours for ours in self.columns.values() if ours not in ("", *COLUMNS)]:
            raise KitError(
                f"columns is {{their name: the kit's name}}, and the kit has no column {listing(unknown)}. "
                f"Its names are: {', '.join(COLUMNS)}."
            )

    @property
    def label_columns(self) -> list[str]:
        return _LABEL_COLUMNS_2021 if self.form == "labels" and self.year <= 2026 else _LABEL_COLUMNS

    def renaming(self, table: str, typed: str) -> str | None:
        """The key of `columns` that applies to a table's column: `table:column`, or else `column`."""
        keys = {column_key(theirs): theirs for theirs in self.columns}
        return keys.get(column_key(f"{table}:{typed}"), keys.get(column_key(typed)))

    def column_name(self, table: str, typed: str) -> str:
        """What the kit calls a table's column."""
        theirs = self.renaming(table, typed)
        return column_key(typed) if theirs is None else self.columns[theirs]

    def read(self, folder: Path, table: str, required: Sequence[str]) -> pd.DataFrame | None:
        """One of this edition's tables, with its columns under the kit's names. None if it is not there."""
        if not (folder / table).is_file():
            return None
        try:
            name = functools.partial(self.column_name, table)
            return read_table(folder / table, required, keep_case=table == self.sample_table, column_name=name)
        except MissingColumn as error:
            remedy = "If it has another name now, set edition: {columns: {their_name: our_name}}."
            raise MissingColumn(f"{error} {remedy}") from error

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


def read_sample(folder: Path, names: Edition = EDITIONS[2026]) -> pd.DataFrame | None:
    """The folder's sample submission, if it has one. `attrs["headings"]` has its own names for the kit's columns."""
    sample = names.read(folder, names.sample_table, ["row_id"])
    if sample is None:
        return None
    headings = {names.column_name(names.sample_table, typed): typed for typed in sample.attrs["header"]}
    if headings.get(""):
        raise KitError(f"edition: columns cannot ignore {headings['']} in {names.sample_table}: a submission needs it.")
    sample.attrs["headings"] = {ours: headings[ours] for ours in _SAMPLE_COLUMNS if ours in headings}
    if sample.shape[1] == 2:  # with more, all others are classes
        sample = sample.rename(columns={typed: ours for ours, typed in sample.attrs["headings"].items()})
    return sample


def read_scored_classes(folder: Path) -> list[str] | None:
    """The classes that 2022 scores."""
    path = folder / "scored_birds.json"
    try:
        return [str(name) for name in json.loads(path.read_text(encoding="utf-8-sig"))] if path.exists() else None
    except (ValueError, TypeError) as error:
        raise KitError(f"{path} is not a JSON list of class names: {error}") from error


def recognise(folder: Path, sample: pd.DataFrame | None, names: Edition = EDITIONS[2026]) -> Edition | None:
    """The edition of a competition folder, or None if it has none of a competition's tables under these `names`."""
    edition = _by_layout(folder, sample, names)
    if edition is None or sample is None:
        return edition
    in_ids = read_scored_classes(folder) or []
    return edition.replace(window_s=window_length(list(sample["row_id"]), edition.window_s, in_ids))


def _by_layout(folder: Path, sample: pd.DataFrame | None, names: Edition) -> Edition | None:
    def has(*files: str) -> bool:
        return any((folder / file).exists() for file in files)

    columns = [] if sample is None else [name.lower() for name in sample.columns if name != "row_id"]
    first_id = "" if sample is None else "".join(sample["row_id"][:1])
    named = re.search(r"(?:birdclef\D*?|^BC)(20\d\d)", f"{first_id} {folder.resolve().name}", re.IGNORECASE)
    year = int(named[1]) if named else 0
    if names.year > 2026:
        year = names.year
    has_tables = has(names.train_table, names.taxonomy_table)
    if year > 2026 and (columns or has_tables or has("train_metadata.csv")):
        train_table = "train_metadata.csv" if has("train_metadata.csv") else "train.csv"
        like = EDITIONS[2021 if columns == ["birds"] else 2022 if columns == ["target"] else 2026]
        return Edition(year, f"birdclef-{year}", train_table, form=like.form, metric=like.metric)
    if columns == ["birds"] or has("train_short_audio", "train_soundscape_labels.csv"):
        return EDITIONS[2021]
    if columns == ["target"] or has("scored_birds.json"):
        return EDITIONS[2022]
    if has("train_metadata.csv") or (len(columns) in (264, 182) and year < 2025 and not has_tables):
        return EDITIONS[2024 if year == 2024 or has("unlabeled_soundscapes") or len(columns) == 182 else 2023]
    if not columns and not has_tables:
        return None
    return EDITIONS[2026 if year == 2026 or has("train_soundscapes_labels.csv") else 2025]


def read_edition(folder: Path, settings: dict[str, Any]) -> tuple[Edition, pd.DataFrame | None]:
    """The edition that a folder is recognised as, and its sample. Only those `settings` apply that recognise it."""
    given = {key: value for key, value in settings.items() if key.endswith(("_table", "columns", "year"))}
    names = Edition().replace(**given)
    sample = read_sample(folder, names)
    return recognise(folder, sample, names) or SPECIES_FOLDERS, sample
