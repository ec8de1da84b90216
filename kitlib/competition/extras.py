"""More recordings to train on: earlier editions, xeno-canto downloads, or a folder per species."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import read_sample, recognise
from kitlib.competition.folds import ALWAYS_TRAIN
from kitlib.competition.labels import recording_id
from kitlib.competition.reader import Competition, read_competition
from kitlib.files.audio import audio_in
from kitlib.files.storage import StrPath, as_paths, file_digest
from kitlib.files.tables import MissingColumn, read_table

_XENO_CANTO = re.compile(r"(?:XC)?(\d+)(?:\D.*)?", re.IGNORECASE)
# A table beside the audio, as xeno-canto's API and its downloaders write it: the columns of the id and the recordist.
_METADATA = [("filename", "author"), ("filename", "recordist"), ("id", "rec"), ("id", "recordist"), ("id", "author")]


def with_extras(competition: Competition, extra_dirs: StrPath | Iterable[StrPath]) -> Competition:
    """A competition `with_folds`, and more `recordings`, marked `extra`. They only ever train.

    One takes the fold of its recordist in the competition, and so stays out wherever that recordist is held out.
    """
    recordings = competition.recordings.assign(extra=False)
    for folder in as_paths(extra_dirs):
        found = _read_folder(folder, competition)
        matched = found[found["primary_label"] != ""]
        if matched.empty:
            raise KitError(
                f"No recording in {folder} is of one of the competition's classes. "
                "Name its sub-folders by class code or by scientific or common name."
            )
        new = matched[~_copies(matched, recordings)]
        recordists = recordings.set_index(_plain(recordings["author"])).drop(["", "unknown"], errors="ignore")
        relatives = recordists.groupby(level=0)[["fold", "group"]].max().reindex(_plain(new["author"]))
        folds, groups = (relatives[name].fillna(ALWAYS_TRAIN).to_numpy(int) for name in ("fold", "group"))
        recordings = pd.concat([recordings, new.assign(fold=folds, group=groups, extra=True)], ignore_index=True)
        others = listing(sorted(set(found["name"][found["primary_label"] == ""])))
        print(
            f"{folder}: {len(new):,} recordings join, {(new['author'] == '').sum():,} of them by an unknown recordist. "
            f"{len(matched) - len(new):,} are copies, and {len(found) - len(matched):,} of other classes: {others}."
        )
    return dataclasses.replace(competition, recordings=recordings)


def _plain(names: pd.Series) -> pd.Series:
    """Without case, accents or punctuation."""
    return names.astype(str).str.normalize("NFKD").str.casefold().str.replace(r"[\W_]", "", regex=True)


def class_by_any_name(competition: Competition) -> Callable[[pd.Series], pd.Series]:
    """From codes, scientific names or common names to classes; "" for none."""
    taxonomy = competition.taxonomy
    spellings = [taxonomy["common_name"], taxonomy["scientific_name"], taxonomy.index.to_series()]
    classes = {name: code for names in spellings for code, name in _plain(names).items() if name}
    return lambda names: _plain(names).map(classes).fillna("")


def _read_folder(folder: Path, competition: Competition) -> pd.DataFrame:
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
        listed.get(_number(file.stem)) or (_tagged_recordist(file) if label else "")
        for file, label in zip(files, labels)
    ]
    return rows.assign(
        filename=[f"{file.parent.name}/{file.name}" for file in files],
        author=authors,
        secondary_labels=[()] * len(rows),
    )


def _number(name: str) -> str:
    """xeno-canto's number, however a download or a spreadsheet spells it; or else the name itself."""
    found = _XENO_CANTO.fullmatch(name)
    return f"XC{found[1]}" if found else name


def _listed_recordists(folder: Path) -> dict[str, str]:
    recordists: dict[str, str] = {}
    for path in sorted([*folder.glob("[!.]*.csv"), *folder.glob("*/[!.]*.csv")]):
        for key, author in _METADATA:
            with contextlib.suppress(MissingColumn):
                table = read_table(path, [key, author])
                recordists |= zip(table[key].map(recording_id).map(_number), table[author])
    return recordists


def _tagged_recordist(file: Path) -> str:
    """xeno-canto writes the recordist into a download's artist tag."""
    with contextlib.suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as opened:
        return opened.artist.strip()
    return ""


def _copies(new: pd.DataFrame, old: pd.DataFrame) -> np.ndarray:
    """A mask of the `new` recordings that repeat an earlier one: by a catalogue's number, or byte for byte."""
    both = pd.concat([old, new], ignore_index=True)
    numbers = both["id"].map(_number)
    # A number without its catalogue may be anybody's count, so it must be a long one, and of the same class.
    named = both["id"].str.match(r"(?i:XC|iNat|CSA)\d")
    same_number = (numbers.duplicated() & named) | (
        (numbers + both["primary_label"]).duplicated() & both["id"].str.match(r"\d{5,7}(\D|$)")
    )
    sizes = both["path"].map(lambda path: Path(path).stat().st_size if Path(path).is_file() else np.nan)
    suspects = sizes.duplicated(keep=False) & sizes.isin(sizes[len(old) :].dropna())
    same_bytes = both["path"][suspects].map(file_digest).duplicated().reindex(both.index, fill_value=False)
    return (same_number | same_bytes).to_numpy()[len(old) :]
