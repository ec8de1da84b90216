"""Reading a competition folder, or a folder per species."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition import coverage
from kitlib.competition.editions import NAME_COLUMNS, SPECIES_FOLDERS, Edition, read_edition, read_scored_classes
from kitlib.competition.folds import recordist_groups, soundscape_groups
from kitlib.competition.labels import (
    audio_names,
    describe_soundscapes,
    label_grid,
    parse_labels,
    read_windows,
    unite_labels,
)
from kitlib.competition.names import recording_id
from kitlib.competition.species import BACKGROUND_NAMES, ClassFinder, is_negative
from kitlib.files import audio
from kitlib.files.storage import StrPath, relative_name
from kitlib.files.tables import folded, numbers, refuse_cells


@dataclass(frozen=True, eq=False)
class Competition:
    """A competition's tables, cleaned. Of its audio, only the labelled soundscapes' lengths have been read.

    Attributes
    ----------
    classes : in submission order.
    scored_classes : the classes that the metric looks at; all but in 2022.
    recordings : one row per focal recording: `filename` (below the audio folder), `path`, `id` (the file's stem),
        `primary_label`, `secondary_labels` (a tuple), `author`, `collection`, `latitude`, `longitude`, `rating`
        (NaN where unrated), and `group`: those of a recordist, and copies, are held out together.
    taxonomy : indexed by class: `common_name`, `scientific_name`, `class_name` (the taxon, such as Aves).
    soundscapes : `file`, `path`, `id`, `site`, `day`, `hour`, `labelled`, and `group`: a site, or its day.
    windows : the labelled windows: `file`, `start`, `end` (seconds), `labels` (a tuple, empty for no call).
    backgrounds : in a folder per species, the recordings in Noise, Background, Other and Silence, which are no class.
    foreign_labels : the names in the tables that are outside the class list, each with where it stands.
    notes : what was not used, what is not there, what was odd in the tables, and what was done about it.
    """

    folder: Path
    edition: Edition
    classes: list[str] = field(repr=False)
    scored_classes: list[str] = field(repr=False)
    recordings: pd.DataFrame = field(repr=False)
    taxonomy: pd.DataFrame = field(repr=False)
    soundscapes: pd.DataFrame = field(repr=False)
    windows: pd.DataFrame = field(repr=False)
    backgrounds: list[Path] = field(repr=False)
    foreign_labels: dict[str, str] = field(repr=False)
    notes: list[str] = field(repr=False)
    n_folds: int = field(default=0, repr=False)  # once it is split: then `recordings` and `soundscapes` have a `fold`
    group_by: str = field(default="", repr=False)  # what that split holds soundscapes out by: site, day or file

    @property
    def synthetic(self) -> bool:
        """Whether this is the kit's generated demo."""
        return (self.folder / "demo.json").exists()

    @property
    def takes_submissions(self) -> bool:
        """False for a folder of one's own recordings, which has nothing to score."""
        return any((self.folder / name).exists() for name in (self.edition.sample_table, self.edition.test_dir))

    @property
    def names(self) -> dict[str, list[str]]:
        """The common and the scientific name of each class."""
        return _names(self.taxonomy)

    @property
    def validation_window_s(self) -> float:
        """The edition's window, or a label row's length where the rows cannot tell what is in such a window."""
        return label_grid(self.windows, self.edition.window_s)

    def whole_windows(self) -> pd.DataFrame:
        """The labels in windows of `validation_window_s`: `path`, `start`, `end` (seconds), `labels`.

        Rows that are a fraction of a window are united. A window that they only partly cover is unknown.
        """
        rows = self.windows.merge(self.soundscapes[["file", "path"]], on="file")
        window_s = self.validation_window_s
        length = rows["end"] - rows["start"]
        if len(off_grid := rows[(window_s % length != 0) | (rows["start"] % length != 0)]):
            file, start, end = off_grid.iloc[0][["file", "start", "end"]]
            table = self.folder / self.edition.labels_table
            raise KitError(f"{table}: {file} from {start:g} to {end:g} s is not one of the {window_s:g} s windows.")
        rows = rows.assign(start=rows["start"] // window_s * window_s, length=length)
        united = rows.groupby(["path", "start"], as_index=False).agg({"length": "sum", "labels": unite_labels})
        windows = united[united["length"] >= window_s].reset_index(drop=True)
        return windows.assign(end=windows["start"] + window_s)

    def __str__(self) -> str:
        layout = f"{self.edition.year} layout" if self.edition.year else "a folder per species"
        head = (
            f"{self.folder} ({'synthetic, ' if self.synthetic else ''}{layout}): {len(self.classes)} classes, "
            f"{len(self.recordings):,} recordings, {len(self.soundscapes):,} soundscapes "
            f"({self.soundscapes['labelled'].sum()} labelled)"
        )
        return "\n- ".join([head, *self.notes])


def read_competition(folder: StrPath, **settings: Any) -> Competition:
    """Read the tables of a BirdCLEF folder (2021 onward), or list a folder that has a sub-folder per species.

    `settings` replace fields of the recognised `Edition`, such as `columns`, `window_s` or `time_limit_minutes`.
    """
    folder = Path(folder).expanduser().absolute()
    if not folder.is_dir():
        raise KitError(f"The data folder {folder} does not exist.")
    recognised, sample = read_edition(folder, settings)
    edition = recognised.replace(**settings)
    tables = _read_tables(folder, edition, sample)
    coverage.check_names(folder, edition, recognised, tables)
    notes = coverage.unused(folder, edition, tables)
    table, backgrounds = (_train_table(tables, edition), []) if edition.year else _list_species_folders(folder, notes)
    taxa = tables.get(edition.taxonomy_table, table)
    labels = tables.get(edition.labels_table)
    if sample is not None and edition.form == "columns":
        classes = [name for name in sample.columns if name != "row_id"]
    else:
        in_shared_folders = [] if edition.year else ";".join(table["secondary_labels"]).split(";")
        classes = sorted({*taxa["primary_label"], *in_shared_folders} - {""})
    files = audio_names(folder / edition.soundscape_dir)
    if not classes:  # only the soundscapes' table is there
        classes = sorted(set().union(*read_windows(folder, edition, labels, ClassFinder({}), files, [])["labels"]))
    if not classes:
        raise KitError(f"{folder} names no classes: {edition.train_table} is missing or empty. {' '.join(notes)}")

    taxonomy = _taxonomy(taxa, classes, edition)
    finder = ClassFinder(_names(taxonomy))
    recordings, foreign = _clean_recordings(table, folder, edition, finder, notes)
    windows = read_windows(folder, edition, labels, finder, files, notes)
    foreign |= dict.fromkeys(sorted(set().union(*windows["labels"]) - {*classes, *foreign}), edition.labels_table)
    soundscapes = describe_soundscapes(folder / edition.soundscape_dir, files, windows)
    if not edition.year:
        recordings["secondary_target"] = 1.0  # a folder "A,B" means both alike
    recordings["group"] = recordist_groups(recordings)
    soundscapes["group"] = soundscape_groups(soundscapes)
    if len(siteless := soundscapes["file"][soundscapes["site"] == ""]):
        notes.append(
            f"{edition.soundscape_dir}/: the names of {len(siteless):,} files give no site: {listing(siteless, 3)}. "
            "Each day or file of them is held out alone, so a run may be scored on a site that it trained on."
        )
    scored = read_scored_classes(folder) or classes
    if edition.year:
        notes += coverage.lacking(folder, edition, tables, taxonomy, labelled=len(windows) > 0)
    if sample is not None:
        notes += coverage.row_id_notes(folder, edition, sample, scored)
    return Competition(
        folder, edition, classes, scored, recordings, taxonomy, soundscapes, windows, backgrounds, foreign, notes
    )


def _read_tables(folder: Path, edition: Edition, sample: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """Those of the edition's tables that are there, by name."""
    tables = {
        edition.train_table: edition.read(folder, edition.train_table, ["primary_label", "filename"]),
        edition.taxonomy_table: edition.read(folder, edition.taxonomy_table, ["primary_label"]),
        edition.labels_table: edition.read(folder, edition.labels_table, edition.label_columns),
        edition.sample_table: sample,
    }
    return {name: table for name, table in tables.items() if table is not None}


def _train_table(tables: dict[str, pd.DataFrame], edition: Edition) -> pd.DataFrame:
    table = tables.get(edition.train_table, pd.DataFrame(columns=["primary_label", "filename"], dtype=object))
    refuse_cells(table, "primary_label", table["primary_label"] == "", "is empty")
    return table


def _species_folders(folder: Path) -> list[Path]:
    children = [
        child
        for child in sorted(folder.iterdir())
        if child.is_dir() and not audio.is_system_folder(child.name)
        if not child.name.startswith("__") and child.name != SPECIES_FOLDERS.soundscape_dir
    ]
    with_audio = [child for child in children if any(audio.is_audio(file.name) for file in child.iterdir())]
    if len(with_audio) < max(2, len(children) / 2):
        raise KitError(
            f"{folder} is not a competition folder: it has no sample_submission.csv, train.csv or "
            "train_metadata.csv, and it is not a folder with audio directly in a sub-folder per species. "
            f"It has: {listing(sorted(path.name for path in folder.iterdir()), 20)}. "
            "If its tables have other names, set train_table and sample_table in `edition`."
        )
    return children


def _list_species_folders(folder: Path, notes: list[str]) -> tuple[pd.DataFrame, list[Path]]:
    """A folder per species as a training table, and its backgrounds."""
    children = _species_folders(folder)
    alone = ClassFinder({child.name: () for child in children if "," not in child.name})
    rows = []
    backgrounds = []
    negatives = []
    for child in children:
        names = [name.strip() for name in child.name.split(",") if name.strip()]
        # "Robin,Wren" is BirdNET's way to list two species, but "Warbler, Yellow" is one.
        if child.name.count(",") == child.name.count(", ") and not any(map(alone.find, names)):
            names = [child.name]
        labels = [alone.spell(name) for name in names if not is_negative(name) and name.lower() not in BACKGROUND_NAMES]
        for name in audio_names(child):
            if any(map(is_negative, [child.name, *name.split("/")[:-1]])):
                negatives.append(Path(child.name, name).parent.as_posix())
            elif labels:
                rows.append((labels[0], ";".join(labels[1:]), f"{child.name}/{name}"))
            else:
                backgrounds.append(child / name)
    if negatives:
        folders = listing(sorted(set(negatives)))
        notes.append(f"{folders}: these {len(negatives):,} recordings are negative examples, and are not used.")
    if backgrounds:
        folders = listing(sorted({path.relative_to(folder).parts[0] for path in backgrounds}))
        notes.append(f"{folders}: these {len(backgrounds):,} recordings are background, and no class.")
    return pd.DataFrame(rows, columns=["primary_label", "secondary_labels", "filename"], dtype=object), backgrounds


def _clean_recordings(
    table: pd.DataFrame, folder: Path, edition: Edition, finder: ClassFinder, notes: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """`Competition.recordings`, and the `foreign_labels` among them. What is odd goes into `notes`."""

    def note(count: int, text: str) -> None:
        if count:
            notes.append(f"{edition.train_table if edition.year else folder.name}: {count:,} {text}.")

    text = table.reindex(columns=["secondary_labels", "author", "collection"], fill_value="")
    primary = table["primary_label"].map(cache(finder.spell))
    known = set(finder.classes)
    source = folder / edition.train_table
    names = [relative_name(name, f"{source}, line {line}") for line, name in table["filename"].items()]
    at_the_top = {path.name for path in (folder / edition.audio_dir).glob("*.*")}
    names = [
        name if "/" in name or name in at_the_top else f"{relative_name(label, source)}/{name}"
        for name, label in zip(names, primary)
    ]
    names = _as_on_disk(names, folder / edition.audio_dir)
    listed = parse_labels(text["secondary_labels"], finder)
    root = str(folder / edition.audio_dir)
    columns = {
        "filename": names,
        "path": [root + os.sep + name for name in names],
        "id": [recording_id(name) for name in names],
        "primary_label": primary,
        "secondary_labels": [
            tuple(name for name in row if name in known and name != label) for row, label in zip(listed, primary)
        ],
        "author": text["author"].str.replace("\N{NO-BREAK SPACE}", " "),
        "collection": text["collection"],
    }
    recordings = pd.DataFrame(columns, index=table.index, dtype=object)
    for name in ("latitude", "longitude", "rating"):
        recordings[name] = numbers(table, name)
    note((recordings["rating"] == 0).sum(), "recordings have rating 0, which means unrated")
    recordings["rating"] = recordings["rating"].where(recordings["rating"] != 0)

    foreign = sorted({name for row in listed for name in row} - known)
    note(len(foreign), f"secondary labels are outside the class list and are dropped: {listing(foreign)}")
    note(sum(label in row for row, label in zip(listed, primary)), "rows repeat their primary label as a secondary one")
    outside = ~primary.isin(known)
    strangers = sorted(set(primary[outside]))
    note(outside.sum(), f"rows are dropped, their label being outside the class list: {listing(strangers)}")
    repeated = recordings.duplicated(["filename", "primary_label"])
    note(repeated.sum(), "rows repeat an earlier row's file and are dropped")
    recordings = recordings[~outside & ~repeated].reset_index(drop=True)

    if len(table):
        counts = recordings["primary_label"].value_counts().reindex(finder.classes, fill_value=0)
        without = counts.index[counts == 0]
        single = counts.index[counts == 1]
        note(len(without), f"classes have no recording: {listing(without)}")
        note(len(single), f"classes have one recording, which stays in training: {listing(single)}")
    note(recordings["id"].duplicated().sum(), "file names occur more than once; the copies share a fold")
    if "latitude" in table:
        note(recordings["latitude"].isna().sum(), "recordings have no coordinates")
    note((recordings["collection"] == "CSA").sum(), "CSA recordings may hold human speech; they are used as they are")
    return recordings, dict.fromkeys([*strangers, *foreign], edition.train_table)


def _as_on_disk(names: list[str], folder: Path) -> list[str]:
    """A table and a disk may differ in whether an accent is a character of its own."""
    lost = {name for name in names if not name.isascii() and not (folder / name).exists()}
    on_disk = {folded(name): name for name in audio_names(folder)} if lost else {}
    return [on_disk.get(folded(name), name) if name in lost else name for name in names]


def _names(taxonomy: pd.DataFrame) -> dict[str, list[str]]:
    return dict(zip(taxonomy.index, taxonomy[["common_name", "scientific_name"]].to_numpy().tolist()))


def _taxonomy(table: pd.DataFrame, classes: list[str], edition: Edition) -> pd.DataFrame:
    by_code = ClassFinder(dict.fromkeys(classes, ()))
    named = table.set_index(table["primary_label"].map(by_code.spell).rename("class"))
    taxonomy = named[~named.index.duplicated()].reindex(index=classes, columns=NAME_COLUMNS).astype(object).fillna("")
    # Until 2024 every class was a bird.
    taxon = "Aves" if 0 < edition.year <= 2024 else "Unknown"
    taxonomy["class_name"] = [name.capitalize() or taxon for name in taxonomy["class_name"]]
    taxonomy["common_name"] = [name or code for code, name in taxonomy["common_name"].items()]
    return taxonomy
