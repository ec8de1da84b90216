"""What reading a competition left unused, and what it had to do without."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import NAME_COLUMNS, RECORDING_COLUMNS, Edition
from kitlib.competition.submission import Form
from kitlib.files.audio import audio_in

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".json")
_MOST_NAMED = 20
_WITHOUT_PLACE = {
    "train_table": "no focal recordings",
    "audio_dir": "no focal audio",
    "soundscape_dir": "no soundscape audio",
    "labels_table": "only focal recordings can score a run",
    "sample_table": "the submission's rows and columns are a guess",
    "test_dir": "nothing to score",
}
_WITHOUT_COLUMN = {
    "author": "a recordist may be in several folds, which flatters focal scores",
    "secondary_labels": "species in the background are taught as absent",
    "latitude": "no choice of classes by place",
    "longitude": "no choice of classes by place",
    "class_name": "frogs and insects are not told from birds, or kept out of background noise",
    "scientific_name": "outside models and extra recordings match by code or common name only",
}


def check_names(folder: Path, edition: Edition, recognised: Edition, tables: Mapping[str, pd.DataFrame]) -> None:
    """Raise if the user named a table or a column that is not there."""
    for setting in (name for name in Edition.names() if name.endswith("_table")):
        name = getattr(edition, setting)
        if name != getattr(recognised, setting) and name not in tables:
            there = listing(sorted(path.name for path in folder.glob("*.csv")), _MOST_NAMED)
            raise KitError(f"edition: {setting} is {name!r}, which is not in {folder}. It has: {there}.")
    renamed = {edition.renaming(name, typed) for name, table in tables.items() for typed in table.attrs["header"]}
    if idle := [theirs for theirs in edition.columns if theirs not in renamed]:
        there = "; ".join(f"{name} has {listing(table.attrs['header'], _MOST_NAMED)}" for name, table in tables.items())
        raise KitError(f"edition: columns renames {listing(idle)}, which no table of {folder} has. {there}.")


def unused(folder: Path, edition: Edition, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """Notes on the tables, folders and columns that were passed over."""
    read = {*tables, edition.audio_dir, edition.soundscape_dir, edition.test_dir, "scored_birds.json", "demo.json"}
    read = {name.split("/")[0] for name in read}
    others = [path for path in sorted(folder.glob("[!._]*")) if path.name not in read]
    names = [path.name for path in others if path.suffix.lower() in _TABLE_SUFFIXES]
    if edition.year:  # or else each folder is a species
        names += [f"{path.name}/" for path in others if path.is_dir()]
    parts = [listing(names, _MOST_NAMED)] if names else []

    used = {
        edition.train_table: [*RECORDING_COLUMNS, *([] if edition.taxonomy_table in tables else NAME_COLUMNS)],
        edition.taxonomy_table: ["primary_label", *NAME_COLUMNS],
        edition.labels_table: edition.label_columns,
    }
    for name, columns in used.items():
        header = tables[name].attrs["header"] if name in tables else []
        if spare := [typed for typed in header if typed and edition.column_name(name, typed) not in columns]:
            parts.append(f"{name}'s {listing(spare, _MOST_NAMED)}")
    return [f"Not used: {'; '.join(parts)}."] if parts else []


def lacking(
    folder: Path, edition: Edition, tables: Mapping[str, pd.DataFrame], taxonomy: pd.DataFrame, labelled: bool
) -> list[str]:
    """Notes on the tables, folders and columns that are not there, each with what follows."""
    places = {getattr(edition, setting): effect for setting, effect in _WITHOUT_PLACE.items()}
    if labelled:  # perhaps by tables beside the soundscapes
        del places[edition.labels_table]
    absent = [f"{name} ({effect})" for name, effect in places.items() if not (folder / name).exists()]
    notes = [f"Not there: {', '.join(absent)}."] if absent else []

    train = tables.get(edition.train_table)
    missing = [name for name in RECORDING_COLUMNS if train is not None and name not in train]
    if train is not None and "author" in train and (train["author"] == "").all():
        missing.append("author")
    missing += [name for name in NAME_COLUMNS if taxonomy[name].isin(["", "Unknown"]).all()]
    if (folder / "demo.json").exists():  # made-up animals have none
        missing = [name for name in missing if name != "scientific_name"]
    return notes + [f"No {name}: {effect}." for name, effect in _WITHOUT_COLUMN.items() if name in missing]


def row_id_notes(folder: Path, edition: Edition, sample: pd.DataFrame, scored: list[str]) -> list[str]:
    """What the sample's ids are taken to be, if that is news. A `row_id` that would not write them is refused."""
    form = Form(edition, scored, scored, audio_in(folder / edition.test_dir), list(sample["row_id"]))
    try:
        is_usual = form.row_id.template.endswith("_{end}") and edition.window_s == Edition.window_s
    except KitError as error:
        if edition.row_id:
            raise
        return [f"{error} Until then, no submission can be written."]
    if form.row_id.fields and not form.row_id.is_timed:
        return [f"{form} The ids do not tell that length: check it, and set it as window_s in `edition`."]
    return [] if is_usual else [str(form)]
