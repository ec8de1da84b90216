"""The rows of submission.csv, in each edition's form."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import Edition, read_sample, read_scored_classes, recognise
from kitlib.competition.row_ids import RowId, settle

_VISIBLE_SAMPLE_ROWS = 3
_TEST_FOLDER = re.compile(r"(?<![a-z])(test|hidden|eval)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Form:
    """What a competition wants back for its test `files`.

    `classes` are the columns of the values, and `asked` those to submit, in order. `sample` holds the sample's row ids,
    and `headings` its names for the kit's columns.
    """

    edition: Edition
    classes: list[str]
    asked: list[str]
    files: Sequence[Path] = ()
    sample: Sequence[str] = ()
    headings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_folder(
        cls, folder: Path, edition: Edition, classes: list[str], scored: list[str], files: Sequence[Path]
    ) -> "Form":
        """The form of the competition in `folder`, checked against what a bundle was made for."""
        sample = read_sample(folder, edition)
        if not (folder / edition.test_dir).is_dir():
            if sample is None:
                raise KitError(
                    f"{folder} is not a competition folder: it has no {edition.test_dir}/ or {edition.sample_table}."
                )
            # The hidden run would take a renamed folder for an empty one, and submit the sample's rows.
            if others := [path.name for path in folder.glob("*/") if _TEST_FOLDER.search(path.name)]:
                raise KitError(f"{folder} has {listing(others)}, but no {edition.test_dir}. Set test_dir in `edition`.")
        found = edition if sample is None else recognise(folder, sample, edition) or edition
        if found.form != edition.form:
            raise KitError(
                f"The bundle was made for {edition.year}'s submission form, but {folder} has {found.year}'s."
            )
        if sample is not None and edition.form == "columns":
            asked = [name for name in sample.columns if name != "row_id"]
            strangers = set(asked) ^ set(classes)
        else:
            asked = read_scored_classes(folder) or scored
            folders = [path.name for path in (folder / edition.audio_dir).glob("[!.]*/")] if edition.year else []
            strangers = {*asked, *folders} - set(classes)
        if strangers:
            raise KitError(
                f"The bundle was made for other classes than {folder}. Only one has: {listing(sorted(strangers))}."
            )
        if sample is None:
            return cls(edition, classes, asked, files)
        return cls(edition, classes, asked, files, list(sample["row_id"]), sample.attrs["headings"])

    @cached_property
    def row_id(self) -> RowId:
        """The form of the sample's ids. Without a sample, windows are named by their end."""
        edition = self.edition
        in_ids = self.asked if edition.form == "pairs" else []
        if self.sample:
            return settle(self.sample, edition.row_id, edition.window_s, in_ids, self._names)
        return RowId(edition.row_id or ("{file}_{class}_{end}" if in_ids else "{file}_{end}"), edition.window_s)

    def __str__(self) -> str:
        rows = f"windows of {self.edition.window_s:g} s" if self.row_id.fields else "each file's highest scores"
        return f"Rows are named {self.row_id.template}, and hold {rows}."

    @cached_property
    def _names(self) -> list[str]:
        """What the ids call each file. 2021's have its number and site, and leave out the date."""
        if self.edition.form == "labels" and not any(re.search(r"_\d{8}(?!\d)", row) for row in self.sample[:1]):
            return [re.sub(r"^(\d+_[^_]+)_.*", r"\1", file.stem) for file in self.files]
        return [file.stem for file in self.files]

    def _row_ids(self, counts: Sequence[int]) -> list[str]:
        """The ids of each file's first `counts` windows."""
        templates = [self.row_id.at(window) for window in range(max(counts, default=0))]
        classes = self.asked if self.edition.form == "pairs" else [""]
        parts = [template.replace("{class}", name).split("{file}") for template in templates for name in classes]
        return [name.join(part) for name, count in zip(self._names, counts) for part in parts[: count * len(classes)]]

    def table(self, scored: Mapping[Path, np.ndarray]) -> pd.DataFrame:
        """The submission, from the (windows, classes) values of the files that were scored.

        Other rows get each class's median, or no call. Without files, the rows are the sample's.
        """
        if not self.row_id.fields:
            scored = {file: values.max(axis=0, keepdims=True) for file, values in scored.items()}
        columns = [self.classes.index(name) for name in self.asked]
        filler = np.full(len(columns), 0 if self.edition.wants_decisions else 1 / len(columns))
        if scored and not self.edition.wants_decisions:
            filler = np.median(np.concatenate(list(scored.values()))[:, columns], axis=0)
        counts = self._counts(scored)
        values = np.tile(filler.astype(float), (sum(counts), 1))
        for file, first in zip(self.files, np.cumsum([0, *counts])):
            if file in scored:
                values[first : first + len(scored[file])] = scored[file][:, columns]
        table = self._cells(values)
        table.index = pd.Index(self._row_ids(counts), dtype=object)
        if table.index.has_duplicates:
            raise KitError(f"Two test files have the same row ids, such as {table.index[table.index.duplicated()][0]}.")
        if self._sample_is_full:
            blank = self._cells(filler[None]).iloc[0]
            table = table.reindex(self.sample).fillna(blank).astype(table.dtypes)
        return table.rename_axis("row_id").reset_index().rename(columns=self.headings)

    def gaps(self, scored: Mapping[Path, np.ndarray]) -> list[str]:
        """Where the rows of a full sample and the windows of the test files differ, in sentences."""
        if not self._sample_is_full:
            return []
        listed = set(self.sample)
        counts = [len(scored.get(file, ())) for file in self.files]
        # Ids that count windows do not tell their length. It shows only here, in how many a file has.
        if scored and self.row_id.fields and not self.row_id.is_timed:
            reading = self.row_id.read(self.sample, self.asked)
            if reading and abs((rows := max(reading.windows) + 1) - max(counts)) > 1:
                raise KitError(
                    f"{self.edition.sample_table} has {rows} windows to a file, but the test files have "
                    f"{max(counts)} of {self.edition.window_s:g} s. "
                    'Give their length in 05_ensemble, as in edition={"window_s": 3}.'
                )
        padded = set(self._row_ids(self._counts(scored)))
        computed = set(self._row_ids(counts))
        gaps = {
            "rows of the sample match no window of a test file, and are filled in": listed - padded,
            "windows of the test files have no row in the sample, and are left out": computed - listed,
        }
        return [f"{len(ids)} {what}: {listing(sorted(ids), 3)}." for what, ids in gaps.items() if ids]

    def _counts(self, scored: Mapping[Path, np.ndarray]) -> list[int]:
        """Windows per file. An unscored or short file gets as many as is usual; only 2021's lengths vary."""
        if not self.row_id.fields:
            return [1] * len(self.files)
        nominal = round(self.edition.test_file_s / self.edition.window_s)
        seen = Counter(map(len, scored.values()))
        usual = nominal if nominal in seen or not seen else max(seen, key=lambda count: (seen[count], count))
        fewest = 0 if self.edition.form == "labels" else usual
        return [max(fewest, len(scored[file])) if file in scored else usual for file in self.files]

    @cached_property
    def _sample_is_full(self) -> bool:
        """Whether the sample lists the rows to submit, and is no mere example of them."""
        if not self.files:
            return True
        if len(self.sample) <= _VISIBLE_SAMPLE_ROWS:
            return False
        firsts = self._row_ids([1] * len(self.files))
        if 2 * len(set(firsts).intersection(self.sample)) >= len(firsts):
            return True
        named = self.row_id.read(self.sample, self.asked)
        if not named or 2 * len(named.files) >= len(self.files):
            raise KitError(
                f"The rows of {self.edition.sample_table}, such as {self.sample[0]}, match few or none of the test "
                f"files. The first row of {self.files[0].name} would be {firsts[0]}."
            )
        return False

    def _cells(self, values: np.ndarray) -> pd.DataFrame:
        if self.edition.form == "labels":
            names = np.array(self.asked)
            return pd.DataFrame({"birds": [" ".join(names[row > 0]) or "nocall" for row in values]}, dtype=object)
        if self.edition.form == "pairs":
            return pd.DataFrame({"target": values.ravel() > 0})
        return pd.DataFrame(values, columns=self.asked)
