"""Reading a folder of further recordings: an earlier edition, downloads, or a folder per species."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from kitlib.base.errors import KitError
from kitlib.competition.editions import read_sample, recognise
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition, read_competition
from kitlib.files.audio import audio_in
from kitlib.files.tables import MissingColumn, read_table

_XENO_CANTO = re.compile(r"(?:XC)?(\d+)(?:\D.*)?", re.IGNORECASE)
# A table beside the audio, as xeno-canto's API and its downloaders write it: the columns of the id and the recordist.
_METADATA = [("filename", "author"), ("filename", "recordist"), ("id", "rec"), ("id", "recordist"), ("id", "author")]


def plain(names: pd.Series) -> pd.Series:
    """Without case, accents or punctuation."""
    return names.astype(str).str.normalize("NFKD").str.casefold().str.replace(r"[\W_]", "", regex=True)


def class_by_any_name(competition: Competition) -> Callable[[pd.Series], pd.Series]:
    """From codes, scientific names or common names to classes; "" for none."""
    taxonomy = competition.taxonomy
    spellings = [taxonomy["common_name"], taxonomy["scientific_name"], taxonomy.index.to_series()]
    classes = {name: code for names in spellings for code, name in plain(names).items() if name}
    return lambda names: plain(names).map(classes).fillna("")


def read_extra_folder(folder: Path, competition: Competition) -> pd.DataFrame:
    """Rows like `Competition.recordings`, with the `name` that each had there. Other classes have no label."""
    if not (files := audio_in(folder)):
        raise KitError(f"No audio was found in the extra folder {folder}.")
    to_class = class_by_any_name(competition)
    if recognise(folder, read_sample(folder)):
        other = read_competition(folder)
        spellings = (other.taxonomy["scientific_name"], other.taxonomy.index.to_series(), other.taxonomy["common_name"])
        ours = pd.concat(map(to_class, spellings)).replace("", np.nan).groupby(level=0).first().dropna().to_dict()
        rows = other.recordings.assign(name=other.recordings["primary_label"])
        secondary = [tuple(ours[name] for name in names if name in ours) for names in rows["secondary_labels"]]
        return rows.assign(primary_label=rows["name"].map(ours).fillna(""), secondary_labels=secondary)
    # A class is named by a folder, or by a part of "XC123 - Common Name - Genus species.mp3".
    parts = pd.Series(
        [[*file.relative_to(folder.parent).parts[-2::-1], *file.stem.split(" - ")[:0:-1]] for file in files]
    ).explode()
    parts = pd.concat([parts, parts.str.split("_").str[0]])  # BirdNET's "Genus species_Common Name"
    labels, ids = (
        to_class(parts).replace("", np.nan).groupby(level=0).first().fillna(""),
        pd.Series(map(recording_id, files)),
    )
    rows = pd.DataFrame(
        {"path": map(str, files), "id": ids, "primary_label": labels, "name": [file.parent.name for file in files]}
    )
    listed = _listed_recordists(folder)
    authors = [
        listed.get(catalogue_number(file.stem)) or (_tagged_recordist(file) if label else "")
        for file, label in zip(files, labels)
    ]
    return rows.assign(
        filename=[f"{file.parent.name}/{file.name}" for file in files],
        author=authors,
        secondary_labels=[()] * len(rows),
    )


def catalogue_number(name: str) -> str:
    """xeno-canto's number, however a download or a spreadsheet spells it; or else the name itself."""
    found = _XENO_CANTO.fullmatch(name)
    return f"XC{found[1]}" if found else name


def _listed_recordists(folder: Path) -> dict[str, str]:
    recordists: dict[str, str] = {}
    for path in sorted([*folder.glob("[!.]*.csv"), *folder.glob("*/[!.]*.csv")]):
        for key, author in _METADATA:
            with contextlib.suppress(MissingColumn):
                table = read_table(path, [key, author])
                recordists |= zip(table[key].map(recording_id).map(catalogue_number), table[author])
    return recordists


def _tagged_recordist(file: Path) -> str:
    """xeno-canto writes the recordist into a download's artist tag."""
    with contextlib.suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as opened:
        return opened.artist.strip()
    return ""
