"""An outside ONNX model, such as Perch or BirdNET, as a run: waveform windows in, scores out."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition.labels import class_spelling
from kitlib.competition.reader import Competition
from kitlib.files.audio import is_audio
from kitlib.files.storage import StrPath, atomic_folder, file_digest, fingerprint, write_document, write_manifest
from kitlib.files.tables import numbers, read_table, refuse_cells
from kitlib.inference.network import Network, NetworkSpec
from kitlib.inference.run import Run
from kitlib.spectrogram import Geometry, Spectrogram


def import_onnx(
    model: StrPath,
    class_map: StrPath | Mapping[str, int],
    competition: Competition,
    folder: StrPath,
    *,
    rate: int,
    window_s: float,
    probabilities: bool = False,
    output: str = "",
    seen: str | Iterable[str] = (),
) -> Run:
    """Make a run of a model that maps (batch, samples) to (batch, outputs).

    Parameters
    ----------
    class_map : for each of the competition's classes that the model knows, its column in the output, from 0.
        A mapping, or a table with the columns `class` and `index`.
    rate, window_s : what the model takes.
    probabilities : whether its scores have been through a sigmoid; otherwise they are logits.
    output : the name of the output with the scores, if there are several.
    seen : the file names or stems of recordings that the model was trained on, so that they never validate it.
    """
    model, folder, samples = Path(model).expanduser(), Path(folder), round(rate * window_s)
    classes, ids = competition.classes, _recording_ids(seen, competition)
    columns = class_map if isinstance(class_map, Mapping) else _read_class_map(class_map)
    spell = class_spelling(classes)
    columns = {spell(str(name)): index for name, index in columns.items()}
    known = [name for name in classes if name in columns]
    if not known:
        raise KitError(f"The class map for {model} names none of the competition's classes.")
    try:
        outputs = [entry.name for entry in onnxruntime.InferenceSession(model.read_bytes()).get_outputs()]
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise KitError(f"{model} cannot be loaded as a self-contained ONNX model: {error}") from error
    output = output or (outputs[0] if len(outputs) == 1 else "")
    check_choice(f"output of {model.name}", output, outputs)
    spec = NetworkSpec(
        classes=known, sha256=file_digest(model), features=Spectrogram(rate=rate),
        geometry=Geometry(samples, samples, 0), context_s=window_s, margin_s=0.0, excerpt_s=window_s, sharpness=[1.0],
        output=output, columns=[int(columns[name]) for name in known], probabilities=probabilities,
    )  # fmt: skip
    try:
        trial = Network(model, spec)(np.random.default_rng(0).normal(0, 0.05, (1, samples)).astype(np.float32))
    except Exception as error:
        raise KitError(f"{model} does not take {samples} samples and give the class map's columns: {error}") from error
    if not np.isfinite(trial.logits).all():
        raise KitError(f"{model} gives scores that are not finite.")

    identity = fingerprint(spec.to_json())
    if (folder / "run.json").exists() and Run.open(folder).info["identity"] != identity:
        raise KitError(f"{folder} is a different run. Choose another name, or delete that folder.")
    with atomic_folder(folder, "run") as scratch:
        shutil.copyfile(model, scratch / "model.onnx")
        write_document(scratch / "seen.json", {"recordings": sorted(ids)})
        story: dict = {"state": "imported", "recipe": {}, "fold": None, "seed": None, "steps": 0, "history": []}
        names = {"identity": identity, "family": identity, "classes": list(classes), "names": competition.names}
        write_manifest(scratch, "run", story | names | {"network": spec.to_json()})
    return Run.open(folder)


def _recording_ids(seen: str | Iterable[str], competition: Competition) -> set[str]:
    paths = [Path(str(name)) for name in ([seen] if isinstance(seen, str | int) else seen)]
    ids = {path.stem if is_audio(path.name) else path.name for path in paths}
    if ids and ids.isdisjoint([*competition.recordings["id"], *competition.soundscapes["id"]]):
        raise KitError(f"`seen` names no recording of {competition.folder}: {listing(sorted(ids))}.")
    return ids


def _read_class_map(path: StrPath) -> dict[str, int]:
    table = read_table(path, ["class", "index"])
    table = table[table["class"] != ""]
    indices = numbers(table, "index")
    refuse_cells(table, "index", ~((indices >= 0) & (indices % 1 == 0)), "is not a whole number from 0")
    refuse_cells(table, "class", table["class"].duplicated(), "is listed twice")
    return dict(zip(table["class"], indices.astype(int)))
