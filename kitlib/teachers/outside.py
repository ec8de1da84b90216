"""An outside ONNX model, such as Perch or BirdNET, as a run: waveform windows in, scores and embeddings out."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import onnxruntime
from scipy.special import expit

from kitlib.base.errors import KitError, check_choice
from kitlib.base.settings import Amount, Count, Positive, checked
from kitlib.competition.origins import Origins
from kitlib.competition.reader import Competition
from kitlib.files.audio import trial_noise
from kitlib.files.storage import StrPath, atomic_folder, file_digest, write_manifest
from kitlib.inference.network import EMBEDDING, MAXIMUM, NetworkSpec, run_window
from kitlib.inference.run import Run
from kitlib.inference.run_info import write_seen
from kitlib.spectrogram import Geometry, Spectrogram
from kitlib.teachers.class_maps import match_labels, read_class_map, read_labels

# Perch's logits for labelled soundscapes have a median of 1, and half of those near 7 are right.
_CALL_MARGIN = 6
_MANY_CLASSES = 10  # fewer, such as call and no call, do exclude each other, and are read through their softmax


def import_onnx(
    model: StrPath,
    competition: Competition,
    folder: StrPath,
    *,
    rate: int,
    window_s: float,
    labels: StrPath | None = None,
    class_map: StrPath | Mapping[str, int] | None = None,
    relatives: bool = True,
    output: str = "",
    embedding: str = "",
    probabilities: bool | None = None,
    softmax: bool | None = None,
    threshold: float | None = None,
    peak: float = 0,
    seen: str | Iterable[str] | None = None,
) -> Run:
    """Make a run of a model that maps (batch, samples) to scores (batch, outputs), and perhaps to embeddings.

    Parameters
    ----------
    rate, window_s : what the model takes, in Hz and seconds.
    labels : the model's own label file, which is joined to the competition by scientific name, code or common name.
    class_map : in its place, each class's column from 0: a mapping, or a table with the columns `class` and `index`.
    relatives : whether other species of its genus stand in for a class that `labels` lacks.
    output, embedding : the names of those outputs, if they cannot be told by their sizes and names.
    probabilities, softmax : whether the scores are probabilities, or the logits of a softmax. A trial on noise tells.
    threshold : the logit at which a class is as likely as not. By default 0; for a softmax, well above noise.
    peak : if above 0, each window is centred and scaled to this peak, as the model's own wrapper may do.
    seen : the recordings that it was trained on. Unless this is empty or names a focal recording, it is taken to have
        seen all of those.
    """
    from kitlib.files.onnx_graphs import copy_whole, expose_embedding  # nothing else here needs the onnx package

    model = Path(model).expanduser()
    folder = Path(folder).expanduser()
    size = round(checked("rate", rate, Count) * checked("window_s", window_s, Positive))
    peak = checked("peak", peak, Amount)
    if (labels is None) == (class_map is None):
        raise KitError(f"{model} needs either `labels`, its own label file, or a `class_map`.")
    ids = Origins(competition).declared(seen or ())
    with atomic_folder(folder, "run") as scratch:
        copy = scratch / "model.onnx"
        copy_whole(model, copy)
        outputs = _try_on_noise(model, copy, size, peak)
        if len(outputs) == 1:  # as in BirdNET's usual export
            expose_embedding(copy, copy, EMBEDDING)
            outputs = _try_on_noise(model, copy, size, peak)
        output, embedding = _find_outputs(model, outputs, output, embedding)
        scores = outputs[output]
        columns, stand_ins = (
            match_labels(read_labels(labels, len(scores)), competition)
            if labels
            else (read_class_map(class_map or {}, competition), {})
        )
        stand_ins = stand_ins if relatives else {}
        if not columns and not stand_ins:
            raise KitError(f"The labels for {model} name none of the competition's classes.")
        if max(columns.values(), default=0) >= len(scores):
            raise KitError(
                f"The class map has the index {max(columns.values())}, but {model} has {len(scores)} columns."
            )
        if probabilities is None:
            probabilities = bool(scores.min() >= 0 and scores.max() <= 1)
        if softmax is None:  # a model that was trained with sigmoids finds next to nothing in noise
            softmax = bool(not probabilities and expit(scores).sum() > max(2, len(scores) / 10))
        if softmax and not probabilities and len(scores) >= _MANY_CLASSES:
            softmax = False
            threshold = _softmax_threshold(scores, [*columns.values()]) if threshold is None else threshold
        threshold = checked("threshold", threshold or 0, Annotated[float, -100, 100])
        spec = NetworkSpec(
            kind="outside", reads="class_map", classes=[*columns, *stand_ins], sha256=file_digest(copy),
            features=Spectrogram(rate=int(rate)), sharpness=[MAXIMUM],
            geometry=Geometry(size, size, 0), context_s=window_s, margin_s=0.0, excerpt_s=window_s,
            output=output, embedding=embedding, columns=list(columns.values()), relatives=list(stand_ins.values()),
            probabilities=probabilities, softmax=softmax, threshold=threshold, peak=peak,
        )  # fmt: skip
        if (folder / "run.json").exists() and not _is_same_model(Run.open(folder), spec, model):
            raise KitError(f"{folder} is a different run. Choose another name, or delete that folder.")
        write_seen(scratch, ids)
        declares_focal = seen is not None and (not ids or not ids.isdisjoint(competition.recordings["id"]))
        metadata: dict = {
            "state": "imported", "recipe": {}, "fold": None, "seed": None, "steps": 0, "history": [],
            "declares_focal": declares_focal, "identity": spec.digest, "family": spec.digest,
            "classes": competition.classes, "names": competition.names, "network": spec.to_json(),
        }  # fmt: skip
        write_manifest(scratch, "run", metadata)
    return Run.open(folder)


def _softmax_threshold(on_noise: np.ndarray, columns: list[int]) -> float:
    """Where a call begins, among the logits of a softmax. A whole number, so that machines agree on it.

    They are not read through that softmax: four species at once would get a quarter each at most, and thousands of
    absent classes take most of that. Among fewer classes, a smaller lead wins.
    """
    absent = np.median(on_noise[columns] if columns else on_noise)
    return round(absent + min(_CALL_MARGIN, 1 + np.log(len(on_noise))))


def _is_same_model(run: Run, spec: NetworkSpec, model: Path) -> bool:
    fields = ("classes", "columns", "output", "geometry", "features")
    is_same_file = run.info["state"] == "imported" and run.spec.sha256 in (spec.sha256, file_digest(model))
    return is_same_file and all(getattr(run.spec, name) == getattr(spec, name) for name in fields)


def _try_on_noise(model: Path, copy: Path, size: int, peak: float) -> dict[str, np.ndarray]:
    """The outputs that are one vector per window."""
    try:
        session = onnxruntime.InferenceSession(copy.read_bytes(), providers=["CPUExecutionProvider"])
        results = run_window(session, None, trial_noise(size), peak)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise KitError(f"{model} does not take {size} samples, which is `rate` times `window_s`: {error}") from error
    named = zip(session.get_outputs(), results)
    vectors = {entry.name: result[0].astype(np.float32) for entry, result in named if np.ndim(result) == 2}
    if not vectors or not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise KitError(f"{model} gives no (batch, classes) scores, or some that are not finite.")
    return vectors


def _find_outputs(model: Path, outputs: dict[str, np.ndarray], output: str, embedding: str) -> tuple[str, str]:
    """The names of the scores and of the embedding, if there is one. Either is what the other leaves."""
    named = [name for name in outputs if name != output and ("emb" in name.lower() or "feat" in name.lower())]
    embedding = embedding or next(iter(named), "")
    rest = [name for name in outputs if name != embedding]
    likely = [name for name in rest if name.lower().startswith(("logit", "label", "score", "prob"))] or rest
    if not output and len(likely) == 1:
        output = likely[0]
    check_choice(f"output of {model.name}", output, outputs)
    if not embedding and len(outputs) == 2:
        embedding = next(name for name in outputs if name != output)
    check_choice(f"embedding of {model.name}", embedding, [*outputs, ""])
    return output, embedding
