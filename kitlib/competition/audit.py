"""What is wrong with a competition's files and labels, found before any training."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import AudioError
from kitlib.base.parallel import in_threads
from kitlib.competition.folds import ALWAYS_TRAIN, GROUPINGS, held_out
from kitlib.competition.reader import Competition
from kitlib.competition.split import divided_groups, whole_recordists, with_folds
from kitlib.files import audio

CHECKS = (
    "missing file",
    "unreadable file",
    "silent file",
    "duplicate file",
    "file not in the table",
    "label outside the class list",
    "class with no recording",
    "class with no held-out recording",
    "class in no labelled window",
)


def scan_files(competition: Competition, decode_all: bool = False) -> pd.DataFrame:
    """A row per audio file: `path`, `kind` (recording or soundscape), `seconds`, `problem`, `detail`.

    Unless `decode_all`, only a file's header and first second are read. The rest is decoded where that second is
    silent, or is the same in another file of equal length.
    """
    kinds = dict.fromkeys(competition.recordings["path"], "recording")
    kinds |= dict.fromkeys(competition.soundscapes["path"], "soundscape")
    rows = list(in_threads(partial(_inspect, whole=decode_all), kinds, "Reading files"))
    files = pd.DataFrame(rows, index=list(kinds), columns=["seconds", "digest", "problem", "detail"], dtype=object)
    twins = files.index[files.duplicated(["seconds", "digest"], keep=False) & (files["problem"] == "")]
    if len(twins) and not decode_all:
        once = cache(partial(_inspect, whole=True))  # for links to one file
        files.loc[twins] = list(in_threads(once, [os.path.realpath(path) for path in twins], "Comparing files"))
    sound = files[files["problem"] == ""]
    for original, *copies in sound.groupby(["seconds", "digest"]).indices.values():
        if copies:
            detail = f"the same sound as {_short(sound.index[original], competition)}"
            files.loc[sound.index[copies], ["problem", "detail"]] = "duplicate file", detail
    files = files.assign(path=list(kinds), kind=list(kinds.values()), seconds=files["seconds"].astype(float))
    return files[["path", "kind", "seconds", "problem", "detail"]].reset_index(drop=True)


def _inspect(path: str, whole: bool) -> tuple[float, bytes, str, str]:
    """(seconds, a digest of the samples, problem, detail)"""
    digest = hashlib.sha256()
    peak = 0.0
    if not Path(path).exists():
        return np.nan, b"", "missing file", ""
    try:
        seconds, first = audio.opening(path)
        for block in audio.stream(path) if whole else [first]:
            digest.update(block.tobytes())
            peak = max(peak, np.abs(block).max(initial=0))
    except AudioError as error:
        return np.nan, b"", "unreadable file", error.cause
    if peak < audio.SILENT_PEAK:
        return (seconds, b"", "silent file", "nothing above -80 dBFS") if whole else _inspect(path, whole=True)
    return seconds, digest.digest(), "", ""


def _short(path: str | Path, competition: Competition) -> str:
    return Path(path).relative_to(competition.folder).as_posix()


def audit(competition: Competition, files: pd.DataFrame, n_folds: int = 0) -> pd.DataFrame:
    """A row per finding: `check` (one of `CHECKS`), `subject`, `detail`. `files` is from `scan_files`.

    The folds are those of `preview_folds`, if the competition comes from there.
    """
    recordings = (competition if competition.n_folds else with_folds(competition, n_folds)).recordings
    findings: list[tuple[str, ...]] = []
    for kind, of_kind in files.groupby("kind"):
        if (of_kind["problem"] == "missing file").all():
            findings.append(("missing file", f"all {len(of_kind):,} {kind}s", "only their table is here"))
        else:
            bad = of_kind[of_kind["problem"] != ""]
            findings += zip(bad["problem"], [_short(path, competition) for path in bad["path"]], bad["detail"])
    on_disk = audio.audio_in(competition.folder / competition.edition.audio_dir, audio.could_be_audio)
    strays = set(on_disk) - {*map(Path, files["path"]), *competition.backgrounds}
    findings += [("file not in the table", _short(path, competition), "never used") for path in sorted(strays)]
    findings += [("label outside the class list", *entry) for entry in competition.foreign_labels.items()]

    def lacking(check: str, classes: Iterable[str], present: Iterable[str]) -> None:
        names = competition.taxonomy["common_name"]
        findings.extend((check, code, names.get(code, "")) for code in sorted(set(classes) - set(present)))

    primary = recordings["primary_label"]
    lacking("class with no recording", competition.classes, primary)
    lacking("class with no held-out recording", primary, primary[recordings["fold"] != ALWAYS_TRAIN])
    lacking("class in no labelled window", competition.scored_classes, set().union(*competition.windows["labels"]))
    table = pd.DataFrame(findings, columns=["check", "subject", "detail"])
    return table.astype({"check": pd.CategoricalDtype(CHECKS)}).sort_values("check", kind="stable", ignore_index=True)


def fold_table(split: Competition) -> pd.DataFrame:
    """What each fold of `preview_folds` judges, and all of them together."""
    rows = {}
    for fold in [*range(split.n_folds), "together"]:
        folds = range(split.n_folds) if isinstance(fold, str) else [fold]
        windows = _judged_windows(split, folds)
        sites = sorted(set(windows["site"]) - {""})
        rows[fold] = {
            "focal recordings": (split.recordings["fold"].isin(folds) & whole_recordists(split.recordings)).sum(),
            "labelled soundscapes": windows["file"].nunique(),
            "sites": ", ".join(sites),
            "classes in them": len(set().union(*windows["labels"]).intersection(split.scored_classes)),
        }
    title = f"fold ({GROUPINGS[split.group_by]})" if len(split.windows) else "fold"
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(title)


def unjudged_classes(split: Competition) -> pd.DataFrame:
    """The classes that are labelled in soundscapes, but in none that a fold of `preview_folds` holds out."""
    judged = set().union(*_judged_windows(split, range(split.n_folds))["labels"])
    calls = split.windows.merge(split.soundscapes[["file", "site"]], on="file").explode("labels")
    calls = calls[calls["labels"].isin(set(split.scored_classes) - judged)]
    counts = calls.groupby("labels").agg(windows=("file", "size"), files=("file", "nunique"), sites=("site", "nunique"))
    names = split.taxonomy[["common_name", "class_name"]].set_axis(["name", "taxon"], axis=1)
    return names.join(counts, how="inner")


def _judged_windows(split: Competition, folds: Iterable[int]) -> pd.DataFrame:
    soundscapes = split.soundscapes
    is_held_out = np.any([held_out(soundscapes["fold"], fold, repeat=True) for fold in folds], axis=0)
    judges = soundscapes[is_held_out & ~soundscapes["group"].isin(divided_groups(soundscapes))]
    return split.windows.merge(judges[["file", "site"]], on="file")
