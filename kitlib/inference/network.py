"""An exported network: its description, and running it in ONNX Runtime."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnxruntime
from scipy.special import logit

from kitlib.base.errors import KitError
from kitlib.files.storage import fingerprint
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Geometry, Spectrogram

EMBEDDING = "embedding"  # the name of that output in the kit's own networks
_TOLERANCE = 0.02  # of an export, in logits; float32 rounding stays near 1e-4


@dataclass(frozen=True)
class NetworkSpec:
    """All that is needed, beside the ONNX file, to make a timeline."""

    classes: list[str]
    sha256: str
    features: Spectrogram
    geometry: Geometry
    context_s: float  # the length of a chunk
    margin_s: float  # what a chunk sees on either side, and gives no logits for
    excerpt_s: float  # a short last chunk reaches back to this length
    sharpness: list[float]  # as `Timeline` has it, but negative for the maximum, since JSON has no infinity
    softmax: bool = False  # as `Timeline` has it
    # Outside models only: which output to take, which of its columns, and whether they are probabilities.
    output: str = ""
    columns: list[int] | None = None
    probabilities: bool = False

    @functools.cached_property
    def digest(self) -> str:
        """Differs whenever the timelines would."""
        return fingerprint(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"geometry": self.geometry._asdict()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "NetworkSpec":
        features, geometry = Spectrogram(**stored["features"]), Geometry(**stored["geometry"])
        return dataclasses.replace(cls(**stored), features=features, geometry=geometry)


def read_weights(path: Path, sha256: str) -> bytes:
    """The bytes of an ONNX file, checked against their digest."""
    if not path.is_file():
        raise KitError(f"The weights {path} are missing.")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise KitError(f"The weights {path} are damaged: their SHA-256 is not the one recorded at export.")
    return content


@functools.cache
def _share_one_arena() -> None:
    """Sessions would each keep their peak memory, gigabytes for a ten-minute chunk."""
    kind, place = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, place), None)


class Network:
    """An ONNX file ready to run. One instance serves any number of threads."""

    def __init__(self, path: Path, spec: NetworkSpec, threads: int = 1) -> None:
        self.path, self.spec = path, spec
        _share_one_arena()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # From bytes, so that the file cannot point to data elsewhere.
        content = read_weights(path, spec.sha256)
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise KitError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {error}") from error
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [entry.name for entry in self._session.get_outputs() if entry.name != EMBEDDING]
        sharpness = np.array(spec.sharpness, np.float32)
        self._sharpness = np.where(sharpness < 0, np.float32(np.inf), sharpness)

    def __call__(self, frames: np.ndarray, first_frame: int = 0) -> Timeline:
        """The timeline of one chunk of features, (bands, frames), that starts at `first_frame` of its recording."""
        geometry, real = self.spec.geometry, frames.shape[1]
        if real < geometry.shortest_input:
            frames = np.pad(frames, ((0, 0), (0, geometry.shortest_input - real)), mode="wrap")
        logits, *attention = self._run_own(frames) if self.spec.columns is None else self._run_outside(frames)
        classes, rows, steps = logits.shape
        centres = (geometry.receptive_field - 1) / 2 - geometry.padding + geometry.stride * np.arange(steps)
        times = self.spec.features.frame_time(first_frame + centres.clip(0, real - 1)).repeat(rows)
        logits = logits.T.reshape(-1, classes)
        weights = np.exp(attention[0].T.reshape(-1, classes)) if attention else np.ones((len(times), 1), np.float32)
        return Timeline(times, logits, weights, logits, self._sharpness, self.spec.softmax, self.spec.classes)

    def _run_own(self, mel: np.ndarray) -> list[np.ndarray]:
        mel = np.ascontiguousarray(mel)
        feed = {"mel": mel[None]}
        if "median" in self._inputs:  # ONNX has no fast median
            middle = (mel.shape[1] - 1) // 2
            feed["median"] = np.partition(mel, middle, axis=1)[None, :, middle : middle + 1].copy()
        return [output[0] for output in self._session.run(self._outputs, feed)]

    def _run_outside(self, samples: np.ndarray) -> list[np.ndarray]:
        feed = {self._inputs[0]: np.ascontiguousarray(samples)}
        scores = self._session.run([self.spec.output], feed)[0][0, self.spec.columns].astype(np.float32)
        return [(logit(scores.clip(1e-7, 1 - 1e-7)) if self.spec.probabilities else scores)[:, None, None]]


def check_export(network: Network, probe: Path) -> float:
    """The largest difference from the logits that PyTorch gave for the probe's audio. Raises if it matters."""
    try:
        with np.load(probe) as stored:
            samples, expected = stored["samples"], stored["logits"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise KitError(f"{probe} is missing or damaged, so the export cannot be checked: {error}") from error
    logits = network(network.spec.features(samples)).logits
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= _TOLERANCE:
        raise KitError(f"{network.path} does not give PyTorch's logits: they differ by up to {difference:.3g}.")
    return difference
