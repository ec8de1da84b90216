"""`kitlib predict`: from folders of field recordings to a folder of detections."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.base.settings import Share, checked
from kitlib.competition.names import recorded_at
from kitlib.field.detections import class_thresholds, find_detections, label_files, write_exports
from kitlib.field.predict import as_bundle, score_files
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.files.tables import numbers, read_table, refuse_cells, table_text, write_table
from kitlib.inference.blend import Blend


def survey(
    model: StrPath,
    paths: Iterable[StrPath],
    folder: Path,
    threshold: float,
    thresholds: StrPath | None,
    merge: bool,
    overwrite: bool,
) -> str:
    """Write detections.csv, each file's Raven and Audacity tables, and skipped.csv. Returns a summary.

    The table `thresholds` replaces `threshold` for some classes. Only detections are held in memory, and the scores
    are kept in `folder`, so that no file is scored twice.
    """
    bundle = as_bundle(model)
    blend = bundle.blend
    failures: dict[str, str] = {}
    files = audio.find_audio(paths, audio.could_be_audio)
    lowest = _lowest(blend, checked("threshold", threshold, Share), thresholds)
    print(f"Scoring {len(files):,} files with {bundle}.", flush=True)
    tables = score_files(bundle, files, folder, failures)
    found = pd.concat([find_detections(table, lowest, merge) for table in tables], ignore_index=True)

    scored = [str(file) for file in files if str(file) not in failures]
    exports = label_files(found, scored, folder, blend.common_names)
    texts = {path: text for pair in exports.values() for path, text in pair.items()}
    write_exports(texts | {folder / "detections.csv": table_text(_for_people(found, blend.names))}, overwrite)
    write_table(pd.DataFrame(failures.items(), columns=["file", "cause"]), folder / "skipped.csv")
    skipped = f" {len(failures):,} files could not be read: see skipped.csv." if failures else ""
    advice = "" if len(found) else f" A --threshold below {threshold} may find some, and needs no new scoring."
    return f"{len(found):,} detections in {len(scored):,} files are in {folder / 'detections.csv'}.{advice}{skipped}"


def _for_people(found: pd.DataFrame, names: dict[str, list[str]]) -> pd.DataFrame:
    began = pd.to_datetime(found["file"].map({file: recorded_at(file) for file in found["file"].unique()}))
    clock = (began + pd.to_timedelta(found["start"], unit="s")).dt.strftime("%Y-%m-%d %H:%M:%S")
    species = pd.DataFrame.from_dict(names, "index", object, ["common_name", "scientific_name"])
    table = found.assign(time=clock, probability=found["probability"].round(4)).join(species, on="class")
    return table[["file", "start", "end", "time", "class", *species, "probability"]]


def _lowest(blend: Blend, others: float, path: StrPath | None) -> float | np.ndarray:
    """The threshold of each class, by a table with the columns `class` and `threshold`."""
    if not path:
        return others
    table = read_table(path, ["class", "threshold"])
    values = numbers(table, "threshold")
    refuse_cells(table, "threshold", ~values.between(0, 1), "is not from 0 to 1")
    refuse_cells(table, "class", table["class"] == "", "is empty")
    refuse_cells(table, "class", table["class"].duplicated(), "has a threshold already")
    names = {code: blend.names.get(code, []) for code in blend.classes}
    try:
        return class_thresholds(dict(zip(table["class"], values)), names, others)
    except KitError as error:
        raise KitError(f"{path}: {error}") from None
