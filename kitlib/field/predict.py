"""Scoring any audio, outside the competition."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib import __version__
from kitlib.base.errors import KitError, listing, listing_causes
from kitlib.base.parallel import for_each_file, threads_per_file
from kitlib.competition.editions import SPECIES_FOLDERS
from kitlib.files import audio
from kitlib.files.cache import Arrays, Cache
from kitlib.files.storage import StrPath, file_version, fingerprint
from kitlib.inference.blend import Blend, Member
from kitlib.inference.bundle import Bundle, Scorer
from kitlib.inference.postprocessing import Stage
from kitlib.inference.run import Run
from kitlib.inference.timeline import window_places
from kitlib.scoring.gpu import fastest_networks

_TABLE_ROWS = 5_000  # a table for each short file would take longer than scoring it


def predict(
    bundle_dir: StrPath | Bundle | Run, paths: StrPath | Iterable[StrPath], work_dir: StrPath | None = None
) -> pd.DataFrame:
    """Score audio files, and folders of them, window by window, with a bundle or a single run.

    With `work_dir`, each file's result is kept there, so that the same call goes on after a kill.

    Returns
    -------
    A row per window: `file`, `start`, `end` (seconds), and a probability per class. A file that cannot be read
    has no rows; it is printed with its cause, and listed in the table's `attrs["failures"]`.
    `attrs["names"]` has the common name of each class.
    """
    files = audio.find_audio(paths, audio.could_be_audio)
    bundle = as_bundle(bundle_dir)
    failures: dict[str, str] = {}
    table = pd.concat(score_files(bundle, files, work_dir, failures), ignore_index=True)
    table.attrs = {"failures": failures, "names": bundle.blend.common_names}
    return table


def as_bundle(model: StrPath | Bundle | Run) -> Bundle:
    """A run is a blend of one member, with the default post-processing."""
    if isinstance(model, Bundle):
        return model
    if not isinstance(model, Run) and not Path(model, "run.json").expanduser().is_file():
        return Bundle.open(model)
    run = model if isinstance(model, Run) else Run.open(model)
    classes = run.spec.classes
    members = [Member(run.name, {run.name: run.digest})]
    names = run.info.get("names", {})
    blend = Blend(SPECIES_FOLDERS, classes, classes, members, [Stage([1.0])], names=names, calibration=[1.0, 0.0])
    return Bundle(blend, [[(run.onnx_path, run.spec)]])


def score_files(
    bundle: Bundle, files: list[Path], work_dir: StrPath | None, failures: dict[str, str]
) -> Iterator[pd.DataFrame]:
    """The table of `predict`, some whole files at a time. Those that cannot be read go into `failures`."""
    blend = bundle.blend.for_probabilities()
    if clash := {"file", "start", "end"} & set(blend.classes):
        raise KitError(f"A class is named like a column of the result: {listing(clash)}.")
    scorer = Scorer(Bundle(blend, bundle.networks), fastest_networks(threads_per_file(len(files))))
    cache = Cache(work_dir, "predictions")
    model = fingerprint([__version__, blend.to_json(), [spec.digest for runs in bundle.networks for _, spec in runs]])

    def compute(file: Path) -> Arrays:
        scored = scorer(file)
        facts = {"seconds": np.array([scored[0].duration_s]), "silent": np.array([audio.is_silent(file)])}
        return facts | {"probabilities": blend.probabilities(scored)}

    def stored(file: Path) -> Arrays:
        return cache.get([model, file_version(file)], lambda: compute(file))

    def table(batch: dict[Path, Arrays]) -> pd.DataFrame:
        durations = [(str(file), arrays["seconds"].item()) for file, arrays in batch.items()]
        values = np.concatenate([arrays["probabilities"] for arrays in batch.values()])
        return window_places(durations, blend.edition.window_s).join(pd.DataFrame(values, columns=blend.classes))

    batch: dict[Path, Arrays] = {}
    rows = 0
    for file, arrays in for_each_file(stored, files, "Scoring", failures):
        if arrays["silent"].item():
            print(f"{file} is silent, or all NaN. Its scores mean nothing.", file=sys.stderr)
        if rows >= _TABLE_ROWS:
            yield table(batch)
            batch.clear()
            rows = 0
        batch[file] = arrays
        rows += len(arrays["probabilities"])
    if not batch:
        raise KitError(f"No file could be read: {listing_causes(failures)}")
    yield table(batch)
