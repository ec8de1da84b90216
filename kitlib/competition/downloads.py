"""Reading a folder of further recordings: an earlier edition, downloads, or a folder per species."""

import contextlib
import json
import re
from functools import cache
from pathlib import Path

import pandas as pd
import soundfile

from kitlib.base.errors import KitError
from kitlib.competition.editions import read_sample, recognise
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition, read_competition
from kitlib.competition.species import BACKGROUND_NAMES, ClassFinder, is_negative
from kitlib.files.audio import audio_in, files_in
from kitlib.files.tables import MissingColumn, read_table

_XENO_CANTO = re.compile(r"(?:XC)?(\d+)(?:\D.*)?", re.IGNORECASE)
_NUMBERED_SPECIES = re.compile(r"([A-Za-z]+[-_ ][a-z]+(?:[-_ ][a-z]+)?)[-_ ]+((?:XC)?\d+)")  # warbleR's downloads
# A table beside the audio, as xeno-canto's API and its downloaders write it: the columns of the id and the recordist.
_METADATA = [(key, author) for key in ("filename", "id", "recording_id") for author in ("rec", "recordist", "author")]


def read_extra_folder(folder: Path, competition: Competition) -> pd.DataFrame:
    """Rows like `Competition.recordings`, with the `name` that each had there. Other classes have no label."""
    if not (files := audio_in(folder)):
        raise KitError(f"No audio was found in the extra folder {folder}.")
    finder = ClassFinder(competition.names)
    if recognise(folder, read_sample(folder)):
        return _read_edition(read_competition(folder), finder)
    recordists = _listed_recordists(folder)
    classes_in = cache(finder.within)
    rows = []
    for file in files:
        folders = [folder.name, *file.relative_to(folder).parts[:-1]]
        numbered = _NUMBERED_SPECIES.fullmatch(file.stem)
        # "Genus-species-123.mp3", or the parts of "XC123 - Common Name - Genus species.mp3" from the last.
        in_name = [numbered[1]] if numbered else file.stem.split(" - ")[:0:-1]
        names = [*reversed(folders), *in_name]
        if any(map(is_negative, folders)):
            names = in_name = []
        elif any(name.lower() in BACKGROUND_NAMES for name in folders[1:]):
            names = folders[::-1]
        primary, *secondary = next(filter(None, map(classes_in, names)), [""])
        number = catalogue_number(numbered[2] if numbered else file.stem)
        listed = recordists.get(catalogue_number(file.stem)) or recordists.get(number)
        row = {
            "filename": f"{file.parent.name}/{file.name}",
            "path": str(file),
            "id": recording_id(file),
            "name": in_name[0] if in_name else "/".join(folders[1:]) or folders[0],
            "primary_label": primary,
            "secondary_labels": tuple(secondary),
            "secondary_target": 1.0,  # a folder "A,B" means both alike
            "author": listed or (_tagged_recordist(file) if primary else ""),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def _read_edition(other: Competition, finder: ClassFinder) -> pd.DataFrame:
    """Codes change between the years, so the scientific name comes first."""
    ours = {}
    for code, (common, scientific) in other.names.items():
        if classes := finder.within(scientific) or finder.fitting(code) or finder.fitting(common):
            ours[code] = classes[0]
    rows = other.recordings
    return rows.assign(
        name=rows["primary_label"],
        primary_label=[ours.get(code, "") for code in rows["primary_label"]],
        secondary_labels=[tuple(ours[code] for code in codes if code in ours) for codes in rows["secondary_labels"]],
    )


def catalogue_number(name: str) -> str:
    """xeno-canto's number, however a download or a spreadsheet spells it; or else the name itself."""
    found = _XENO_CANTO.fullmatch(name)
    return f"XC{found[1]}" if found else name


def metadata_files(folder: Path) -> list[Path]:
    """An edition's tables, and the files that name the recordists of a folder's downloads."""
    files = files_in(folder)
    return [path for path in files if (path.suffix == ".csv" and path.parent == folder) or _recordists_in(path)]


def _listed_recordists(folder: Path) -> dict[str, str]:
    """By `catalogue_number`."""
    pairs = [pair for path in files_in(folder) for pair in _recordists_in(path)]
    return {catalogue_number(recording_id(key)): author for key, author in pairs if author}


def _recordists_in(path: Path) -> list[tuple[object, str]]:
    """The recordings that a table or a page of xeno-canto's API lists, each with its recordist. None in other files."""
    pairs: list[tuple[object, str]] = []
    if path.suffix.lower() == ".json":
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            page = json.loads(path.read_bytes())
            entries = page if isinstance(page, list) else page.get("recordings", [page])
            pairs += [(entry["id"], entry["rec"]) for entry in entries]
    for key, author in _METADATA if path.suffix.lower() == ".csv" else ():
        with contextlib.suppress(MissingColumn):
            table = read_table(path, [key, author], free_text=True)
            pairs += zip(table[key], table[author])
    return pairs


def _tagged_recordist(file: Path) -> str:
    """xeno-canto writes the recordist into a download's artist tag."""
    with contextlib.suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as opened:
        return opened.artist.strip()
    return ""
