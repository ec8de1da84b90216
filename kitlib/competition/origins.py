"""The one door against leaks: where a piece of audio is from, and whether a run has seen anything of that origin.

An origin is a set of marks: the id of each recording that the audio is or was cut from, and `<recordist ...>` and
`<place ...>` for who made it, its site, and its day there. What a run has `seen` is the union of such sets.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.folds import Fold, held_out
from kitlib.competition.names import parse_soundscape_name, recording_id, soundscape_id
from kitlib.competition.reader import Competition, read_competition
from kitlib.files.audio import audio_in
from kitlib.files.storage import content_sample, file_digest
from kitlib.files.tables import folded

Marks = frozenset[str]
ANY_FOCAL = "<any focal recording>"  # seen by outside models, which train on xeno-canto too
CATALOGUE = re.compile(r"(?<![a-z])(xc|inat|csa)[ _-]?0*(\d+)", re.IGNORECASE)
_TELLING = 5  # characters: a shorter name or number turns up inside other names by chance


def is_group(mark: str) -> bool:
    return mark.startswith(("<recordist ", "<place "))


def recordist_mark(author: str) -> str:
    """Whatever the letter case, accents and punctuation; "" for an unnamed recordist."""
    name = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", author).casefold())
    return "" if name in ("", "unknown") else f"<recordist {name}>"


def place_marks(site: str, day: str) -> set[str]:
    """The site, and the day there, as far as they are known."""
    places = [site, f"{site} {day}"] if day else [site]
    return {f"<place {folded(place)}>" for place in places if place}


def group_marks(files: pd.DataFrame) -> pd.Series:
    """What each of the competition's recordings, or soundscapes, is held out with."""
    if "author" in files:
        return files["author"].map({author: recordist_mark(author) for author in set(files["author"])})
    return files["group"].map(lambda group: f"<place {folded(group)}>")


def unseen(files: pd.DataFrame, seen: Marks) -> np.ndarray:
    """A mask of the recordings, or soundscapes, of whose `group` nothing is among `seen`."""
    marks = {unicodedata.normalize("NFC", mark) for mark in seen}
    # A copy of a soundscape may have lost its site's folder.
    was_seen = [
        name in marks or name.rpartition("/")[2] in marks or group in marks
        for name, group in zip(files["id"], group_marks(files))
    ]
    return ~files["group"].isin(files["group"][np.array(was_seen, bool)]).to_numpy()


def unseen_groups(soundscapes: pd.DataFrame, seen: Marks) -> list[str]:
    """The labelled sites, or days of a site, of which nothing is among `seen`."""
    return sorted(set(soundscapes["group"][unseen(soundscapes, seen) & soundscapes["labelled"]]))


class Origins:
    """`by_path` has the origin of a competition's files, and of each outside file that has passed `trace`."""

    def __init__(self, competition: Competition) -> None:
        self.competition = competition
        self.recordings = competition.recordings[~is_extra(competition.recordings)]
        recordings, soundscapes = self.recordings, competition.soundscapes
        self.by_path: dict[str, Marks] = {}
        for path, name, recordist in zip(recordings["path"], recordings["id"], group_marks(recordings)):
            self.by_path[path] = self.by_path.get(path, frozenset()).union({name, recordist} - {""})
        for path, name, site, day in soundscapes[["path", "id", "site", "day"]].itertuples(index=False):
            self.by_path[path] = frozenset({name, *place_marks(site, day)})
        self._paths = list(self.by_path)
        self._ids = {*recordings["id"], *soundscapes["id"]}
        self._sites = {folded(site): site for site in set(soundscapes["site"]) - {""}}
        self._meanings: dict[str, set[str]] = {}

    def of(self, paths: Iterable[str]) -> Marks:
        """The marks of all these files together."""
        return frozenset().union(*(self.by_path[path] for path in set(paths)))

    def trace(
        self, folder: Path, paths: Sequence[str], authors: Iterable[str] = (), labels: Iterable[str] = ()
    ) -> None:
        """Find where files below an outside `folder` are from: by their names, their bytes and their recordists."""
        author_of, label_of = dict(zip(paths, authors)), dict(zip(paths, labels))
        originals = identical_files(paths, self._paths)
        for path in paths:
            name = Path(path).relative_to(folder.parent).as_posix()
            sites = self._sites_in(name)
            marks = self._by_name(name, sites, label_of.get(path, ""))
            # Other recorders write the same name at the same time, so it keeps its site, as a soundscape's id does.
            marks.add(soundscape_id(f"{min(sites)}/{Path(path).name}") if sites else recording_id(path))
            marks.add(recordist_mark(author_of.get(path, "")))
            marks |= self.by_path.get(originals.get(path, path), frozenset())
            self.by_path[path] = frozenset(marks - {""})

    def inherit(self, seen: Marks) -> Marks:
        """What a teacher or an ancestor saw, with what the names of its recordings mean in this competition."""
        strangers = {mark for mark in seen - self._ids if not mark.startswith("<")}
        for name in strangers - self._meanings.keys():
            file = f"{name}.wav"
            self._meanings[name] = self._by_name(
                file, self._sites_in(file) | {parse_soundscape_name(file)[0]} - {""}, ""
            )
        return seen.union(*(self._meanings[name] for name in strangers))

    def with_doubt(self, seen: Marks, source: Path) -> Marks:
        """Weights that learnt from another collection, and do not say who recorded it, may have heard any recordist."""
        if not seen or ANY_FOCAL in seen or any(mark.startswith("<recordist ") for mark in seen):
            return seen
        known = len(seen.intersection(self.recordings["id"]))
        catalogued_elsewhere = sum(bool(CATALOGUE.match(mark)) for mark in seen - self._ids)
        if not any(group_marks(self.recordings)) or known > min(catalogued_elsewhere, len(self.recordings) / 2):
            return seen
        print(f"{source} does not say whose recordings it learnt from, so only soundscapes can score what follows it.")
        return seen | {ANY_FOCAL}

    def declared(self, seen: str | Iterable[str]) -> Marks:
        """What outside weights were trained on: file names, folders, editions, or "focal" for all of those."""
        names = [str(name) for name in ([seen] if isinstance(seen, str | int | Path) else seen)]
        marks = self.inherit(frozenset().union(*map(declared_marks, names)))
        if names and marks.isdisjoint(self.of(self._paths) | {ANY_FOCAL}):
            raise KitError(f"`seen` names no recording of {self.competition.folder}: {listing(sorted(names))}.")
        return marks

    def _sites_in(self, name: str) -> set[str]:
        """The recorder's prefix in a file's name, and the competition's sites that it or its folders mention."""
        *folders, file = name.split("/")
        sites = {self._sites[folded(folder)] for folder in folders if folded(folder) in self._sites}
        if not CATALOGUE.search(file):
            sites.update(self._site_words[span] for span in _spans(name) & self._site_words.keys())
        return sites | {parse_soundscape_name(file)[0]} - {""}

    def _by_name(self, name: str, sites: set[str], label: str) -> set[str]:
        """The marks of the recordings and places that a file's name speaks of, given the `sites` that it is from."""
        nearest_site, day, _ = parse_soundscape_name(name)
        marks = set().union(*(place_marks(site, day) for site in sites or [nearest_site, ""]))
        marks.update(_catalogue_id(*found) for found in CATALOGUE.findall(name))
        wanted = set().union(*(place_marks(site, "") for site in sites))
        for path, site in self._sources(name, label):
            if not wanted or not site or wanted & place_marks(site, ""):
                marks |= self.by_path[path]
        return marks

    def _sources(self, name: str, label: str) -> list[tuple[str, str]]:
        """The path and site of the competition's files whose id, time or catalogue number stands in a name."""
        stem = recording_id(PurePosixPath(name).name)
        keys = {span for span in _spans(name) if len(span.replace("/", "")) >= _TELLING}
        keys.update(map(_key, [stem, stem.rsplit("__", 1)[0], *re.findall(r"^[^\W\d_][^\W_]*", stem)]))
        keys.update(f"{catalogue.lower()}/{number}" for catalogue, number in CATALOGUE.findall(name))
        # A number without its catalogue may be anybody's, so it counts only within its class.
        keys.update(f"#{number} {label}" for number in re.findall(r"\d+", CATALOGUE.sub("", stem)))
        return [source for key in keys for source in self._index.get(key, [])]

    @cached_property
    def _index(self) -> dict[str, list[tuple[str, str]]]:
        """Paths and sites by the `_key` of their ids and times, and by `#<catalogue number> <class>`."""
        index = defaultdict(list)
        for path, name, site in self.competition.soundscapes[["path", "id", "site"]].itertuples(index=False):
            for part in {name.rpartition("/")[2], *re.findall(r"\d{8}\D\d{6}", name)}:
                index[_key(part)].append((path, site))
        for path, name, label in self.recordings[["path", "id", "primary_label"]].itertuples(index=False):
            found = CATALOGUE.match(name)
            for key in {_key(name), *([_key(found[1] + found[2]), f"#{found[2]} {label}"] if found else [])}:
                index[key].append((path, ""))
        return index

    @cached_property
    def _site_words(self) -> dict[str, str]:
        """Sites by their `_key`, but for those that would turn up by chance: short ones, and Marsh in Marsh Warbler."""
        of_classes = set().union(*(_spans(name) for names in self.competition.names.values() for name in names))
        return {_key(site): site for site in self._sites.values() if len(site) > 2 and _key(site) not in of_classes}


class Door:
    """All audio that one fold of a competition `with_folds` learns from comes in here.

    `recordings` and `soundscapes` are masks of those that may. Any other file must be let in by `admit`.
    """

    def __init__(self, competition: Competition, fold: Fold) -> None:
        self.origins = Origins(competition)
        recordings, soundscapes = competition.recordings, competition.soundscapes
        self.is_extra = is_extra(recordings)
        self.recordings = ~held_out(recordings["fold"], fold)
        self.soundscapes = ~held_out(soundscapes["fold"], fold, repeat=True)
        self._held_out: set[str] = set()
        for files in (recordings[~self.recordings], soundscapes[~self.soundscapes]):
            self._held_out.update(files["id"], group_marks(files))
        for folder in set(recordings.get("extra_dir", [])) - {""}:
            here = (recordings["extra_dir"] == folder).to_numpy()
            extras = recordings[here]
            self.recordings[here] = self.admit(
                Path(folder), list(extras["path"]), extras["author"], extras["primary_label"]
            )

    def admit(
        self, folder: Path, paths: Sequence[str], authors: Iterable[str] = (), labels: Iterable[str] = ()
    ) -> list[bool]:
        """For each file below an outside `folder`, whether its origin is clear of all that the fold holds out."""
        self.origins.trace(folder, paths, authors, labels)
        admitted = [self._held_out.isdisjoint(self.origins.by_path[path]) for path in paths]
        if kept_out := {Path(path).name for path, is_clear in zip(paths, admitted) if not is_clear}:
            print(f"{folder}: this fold holds out the source, recordist or site of {listing(sorted(kept_out), 3)}.")
        return admitted


def is_extra(recordings: pd.DataFrame) -> np.ndarray:
    """A mask of those that `with_extras` added."""
    return np.asarray(recordings.get("extra_dir", [""] * len(recordings)), object) != ""


def declared_marks(name: str) -> Marks:
    """One entry of `seen`. An edition's folder tells its recordists and sites too."""
    if name == "focal" or is_group(name):
        return frozenset([ANY_FOCAL if name == "focal" else name])
    folder = Path(name).expanduser()
    if "/" not in name or not folder.is_dir():
        return frozenset([recording_id(name)])
    marks = frozenset(map(recording_id, audio_in(folder)))
    if any(folder.glob("train*.csv")):
        return marks.union(*Origins(read_competition(folder)).by_path.values())
    return marks


def identical_files(paths: Sequence[str], earlier: Sequence[str]) -> dict[str, str]:
    """For each of `paths` that repeats a file before it byte for byte, that file."""
    if not paths:
        return {}
    suspects = pd.Series([path for path in dict.fromkeys([*earlier, *paths]) if Path(path).is_file()], dtype=object)
    for trait in (lambda path: Path(path).stat().st_size, content_sample):  # each dearer than the one before
        traits = suspects.map(trait)
        suspects = suspects[traits.duplicated(keep=False) & traits.isin(traits[suspects.isin(paths)])]
    originals = suspects.groupby(suspects.map(file_digest)).transform("first")
    return {path: original for path, original in zip(suspects, originals) if path != original}


def _key(name: str) -> str:
    """Its runs of letters and of digits, so that `XC123` and `xc 123` are one."""
    return "/".join(re.findall(r"\d+|[^\W\d_]+", folded(name)))


def _spans(name: str) -> set[str]:
    """The `_key` of every stretch of a name."""
    words = _key(name).split("/")
    return {"/".join(words[first:last]) for last in range(len(words) + 1) for first in range(last)}


def _catalogue_id(catalogue: str, number: str) -> str:
    """As the competitions spell it."""
    return ("iNat" if catalogue.lower() == "inat" else catalogue.upper()) + number
