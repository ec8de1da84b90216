"""More recordings to train on: earlier editions, xeno-canto downloads, or a folder per species."""

import dataclasses
import re
from collections.abc import Iterable

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.downloads import read_extra_folder
from kitlib.competition.folds import ALWAYS_TRAIN
from kitlib.competition.origins import CATALOGUE, identical_files
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, as_paths

_ONE_NUMBER = re.compile(r"^\D*([1-9]\d*)\D*$")
_OWN_COUNTS = 10_000  # a smaller number without its catalogue may be anybody's


def with_extras(competition: Competition, extra_dirs: StrPath | Iterable[StrPath]) -> Competition:
    """A competition `with_folds`, and more `recordings`, each with its `extra_dir`. They only ever train.

    They have no fold of their own: one stays out wherever its origin is held out.
    """
    recordings = competition.recordings.assign(extra_dir="")
    for folder in as_paths(extra_dirs):
        found = read_extra_folder(folder.absolute(), competition)
        matched = found[found["primary_label"] != ""]
        others = listing(sorted(set(found["name"][found["primary_label"] == ""])), 20)
        if matched.empty:
            raise KitError(
                f"No recording in {folder} is of one of the competition's classes. These name none: {others}. "
                "Name its sub-folders by class code or by scientific or common name."
            )
        new = matched[~_copies(matched, recordings)]
        new = new.assign(fold=ALWAYS_TRAIN, group=ALWAYS_TRAIN, extra_dir=str(folder.absolute()))
        recordings = pd.concat([recordings, new], ignore_index=True)
        print(
            f"{folder}: {len(new):,} recordings join, {(new['author'] == '').sum():,} of them by an unknown recordist. "
            f"{len(matched) - len(new):,} are copies, and {len(found) - len(matched):,} of other classes: {others}."
        )
    return dataclasses.replace(competition, recordings=recordings)


def _copies(new: pd.DataFrame, old: pd.DataFrame) -> pd.Series:
    """A mask of the `new` recordings that repeat another: by a catalogue's number, or byte for byte.

    A name with a second number, such as `XC123_2`, is a piece of its recording, and no copy.
    """
    both = pd.concat([old, new], ignore_index=True)
    number = both["id"].str.extract(_ONE_NUMBER)[0]
    catalogue = both["id"].str.extract(CATALOGUE)[0].str.lower()
    entry = catalogue + number
    of_class = number + " " + both["primary_label"]
    is_bare = catalogue.isna() & (number.astype(float) >= _OWN_COUNTS)
    # XC123_song and XC123_call are pieces too, unless XC123 itself is there.
    is_whole = entry.notna() & (both["id"].str.fullmatch(CATALOGUE) | (both.index < len(old)))
    repeats_whole = entry.where(is_whole).duplicated().where(is_whole, entry.isin(entry[is_whole]))
    same_number = repeats_whole | (is_bare & of_class.isin(of_class[entry.notna()]))
    same_bytes = both["path"].isin(identical_files(list(new["path"]), list(old["path"]))) | both["path"].duplicated()
    return (same_number | same_bytes)[len(old) :].set_axis(new.index)
