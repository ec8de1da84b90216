"""More recordings to train on: earlier editions, xeno-canto downloads, or a folder per species."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.downloads import catalogue_number, plain, read_extra_folder
from kitlib.competition.folds import ALWAYS_TRAIN
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, as_paths, file_digest


def with_extras(competition: Competition, extra_dirs: StrPath | Iterable[StrPath]) -> Competition:
    """A competition `with_folds`, and more `recordings`, marked `extra`. They only ever train.

    One takes the fold of its recordist in the competition, and so stays out wherever that recordist is held out.
    """
    recordings = competition.recordings.assign(extra=False)
    for folder in as_paths(extra_dirs):
        found = read_extra_folder(folder, competition)
        matched = found[found["primary_label"] != ""]
        if matched.empty:
            raise KitError(
                f"No recording in {folder} is of one of the competition's classes. "
                "Name its sub-folders by class code or by scientific or common name."
            )
        new = matched[~_copies(matched, recordings)]
        recordists = recordings.set_index(plain(recordings["author"])).drop(["", "unknown"], errors="ignore")
        relatives = recordists.groupby(level=0)[["fold", "group"]].max().reindex(plain(new["author"]))
        folds, groups = (relatives[name].fillna(ALWAYS_TRAIN).to_numpy(int) for name in ("fold", "group"))
        recordings = pd.concat([recordings, new.assign(fold=folds, group=groups, extra=True)], ignore_index=True)
        others = listing(sorted(set(found["name"][found["primary_label"] == ""])))
        print(
            f"{folder}: {len(new):,} recordings join, {(new['author'] == '').sum():,} of them by an unknown recordist. "
            f"{len(matched) - len(new):,} are copies, and {len(found) - len(matched):,} of other classes: {others}."
        )
    return dataclasses.replace(competition, recordings=recordings)


def _copies(new: pd.DataFrame, old: pd.DataFrame) -> np.ndarray:
    """A mask of the `new` recordings that repeat an earlier one: by a catalogue's number, or byte for byte."""
    both = pd.concat([old, new], ignore_index=True)
    numbers = both["id"].map(catalogue_number)
    # A number without its catalogue may be anybody's count, so it must be a long one, and of the same class.
    named = both["id"].str.match(r"(?i:XC|iNat|CSA)\d")
    same_number = (numbers.duplicated() & named) | (
        (numbers + both["primary_label"]).duplicated() & both["id"].str.match(r"\d{5,7}(\D|$)")
    )
    sizes = both["path"].map(lambda path: Path(path).stat().st_size if Path(path).is_file() else np.nan)
    suspects = sizes.duplicated(keep=False) & sizes.isin(sizes[len(old) :].dropna())
    same_bytes = both["path"][suspects].map(file_digest).duplicated().reindex(both.index, fill_value=False)
    return (same_number | same_bytes).to_numpy()[len(old) :]
