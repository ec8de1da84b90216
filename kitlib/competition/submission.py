"""The rows of submission.csv, in each edition's form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import Edition, read_sample, read_scored_classes, recognise

_VISIBLE_SAMPLE_ROWS = 3


@dataclass(frozen=True, eq=False)
class Form:
    """What a competition wants back. `classes` are the columns of the values, `asked` those to submit, in order."""

    edition: Edition
    classes: list[str]
    asked: list[str]
    sample: pd.DataFrame | None = None

    @classmethod
    def of_folder(cls, folder: Path, edition: Edition, classes: list[str], scored: list[str]) -> "Form":
        """The form of the competition in `folder`, checked against what a bundle was made for."""
        sample = read_sample(folder) if folder.is_dir() else None
        if sample is None and not (folder / edition.test_dir).is_dir():
            raise KitError(
                f"{folder} is not a competition folder: it has no {edition.test_dir}/ or sample_submission.csv."
            )
        found = edition if sample is None else recognise(folder, sample) or edition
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
        return cls(edition, classes, asked, sample)

    def row_ids(self, file: Path, count: int) -> list[str]:
        """The ids of a file's first `count` windows, which are named by their end. "pairs" has one per class too."""
        ends = [f"{(index + 1) * self.edition.window_s:.10g}" for index in range(count)]
        if self.edition.form == "pairs":
            return [f"{file.stem}_{name}_{end}" for end in ends for name in self.asked]
        name = "_".join(file.stem.split("_")[:2]) if self.edition.form == "labels" else file.stem  # 2021 drops the date
        return [f"{name}_{end}" for end in ends]

    def table(self, files: Sequence[Path], scored: Mapping[Path, np.ndarray]) -> pd.DataFrame:
        """The submission for `files`, from the (windows, classes) values of those that were scored.

        Other rows get each class's median, or no call. Without files, the rows are the sample's.
        """
        columns = [self.classes.index(name) for name in self.asked]
        filler = np.full(len(columns), 0 if self.edition.wants_decisions else 1 / len(columns))
        if scored and not self.edition.wants_decisions:
            filler = np.median(np.concatenate(list(scored.values()))[:, columns], axis=0)
        counts, blank = self._counts(files, scored), self._cells(filler[None]).iloc[0]
        values = np.tile(filler.astype(float), (sum(counts), 1))
        for file, first in zip(files, np.cumsum([0, *counts])):
            if file in scored:
                values[first : first + len(scored[file])] = scored[file][:, columns]
        table = self._cells(values)
        table.index = pd.Index(
            [row for file, count in zip(files, counts) for row in self.row_ids(file, count)], dtype=object
        )
        if table.index.has_duplicates:
            raise KitError(f"Two test files have the same row ids, such as {table.index[table.index.duplicated()][0]}.")
        if (listed := self._listed_rows(files)) is not None:
            table = table.reindex(listed).fillna(blank).astype(table.dtypes)
        return table.rename_axis("row_id").reset_index()

    def _counts(self, files: Sequence[Path], scored: Mapping[Path, np.ndarray]) -> list[int]:
        """Windows per file. An unscored or short file gets as many as is usual; only 2021's lengths vary."""
        nominal, seen = round(self.edition.test_file_s / self.edition.window_s), Counter(map(len, scored.values()))
        usual = nominal if nominal in seen or not seen else max(seen, key=lambda count: (seen[count], count))
        fewest = 0 if self.edition.form == "labels" else usual
        return [max(fewest, len(scored[file])) if file in scored else usual for file in files]

    def _listed_rows(self, files: Sequence[Path]) -> list[str] | None:
        """The sample's rows, where it is a full one that lists most test files, or where there are no files."""
        if self.sample is None or (files and len(self.sample) <= _VISIBLE_SAMPLE_ROWS):
            return None
        rows = list(self.sample["row_id"])
        return rows if 2 * len({self.row_ids(file, 1)[0] for file in files} & set(rows)) >= len(files) else None

    def _cells(self, values: np.ndarray) -> pd.DataFrame:
        if self.edition.form == "labels":
            names = np.array(self.asked)
            return pd.DataFrame({"birds": [" ".join(names[row > 0]) or "nocall" for row in values]}, dtype=object)
        if self.edition.form == "pairs":
            return pd.DataFrame({"target": values.ravel() > 0})
        return pd.DataFrame(values, columns=self.asked)
