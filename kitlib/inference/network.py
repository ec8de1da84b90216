"""An exported network: its description, and running it in ONNX Runtime."""

import base64
import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnxruntime
from scipy.special import logit, logsumexp

from kitlib.base.errors import KitError
from kitlib.files.storage import fingerprint
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Geometry, Spectrogram

EMBEDDING = "embedding"  # the name of that output in the kit's own networks
TOLERANCE = 0.02  # of an export, in logits; float32 rounding stays near 1e-4
CUDA = "CUDAExecutionProvider"
# Recordings end at any length, and cuDNN would tune itself for each. TF32 would round more than the CPU does.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
_sessions = weakref.WeakValueDictionary[tuple[str, int, str], onnxruntime.InferenceSession]()
Chunk = tuple[np.ndarray, int]  # features (bands, frames), and the first one's number in its recording
# From mel magnitudes (batch, bands, frames) to all outputs of the ONNX file, each (batch, channels, rows, steps).
Batched = Callable[[np.ndarray], list[np.ndarray]]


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
    # Which output to read, if not the logits of the kit's own network. Without `classes`, it is an embedding.
    output: str = ""
    head: str = ""  # a probe's linear map from that embedding to its classes: see `pack_head`
    # Outside models only
    columns: list[int] | None = None  # of the first classes
    relatives: list[list[int]] | None = None  # for each further class, the columns whose highest stands in for it
    probabilities: bool = False  # whether its scores have been through a sigmoid
    embedding: str = ""  # the name of that output

    @property
    def is_outside(self) -> bool:
        """Whether it takes the waveform, in windows of a fixed length."""
        return not self.features.bands

    @property
    def known_classes(self) -> list[str]:
        """Without those that only a relative stands in for."""
        return self.classes[: len(self.classes) - len(self.relatives or ())]

    @property
    def columns_of_timeline(self) -> list[str]:
        """An outside softmax has one more, without a name, for all classes that the competition lacks."""
        return self.classes + [""] * (self.softmax and self.columns is not None)

    @property
    def file_name(self) -> str:
        """In a bundle. Flat and plain: the kaggle CLI skips sub-folders, and Kaggle changes some characters."""
        return f"network-{self.sha256[:12]}.onnx"

    @functools.cached_property
    def digest(self) -> str:
        """Differs whenever the timelines would. A field that is added later leaves it as it is."""
        return fingerprint({name: value for name, value in self.to_json().items() if value})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"geometry": self.geometry._asdict()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "NetworkSpec":
        features, geometry = Spectrogram(**stored["features"]), Geometry(**stored["geometry"])
        return dataclasses.replace(cls(**stored), features=features, geometry=geometry)


def pack_head(weights: np.ndarray, bias: np.ndarray) -> str:
    """(classes, dimensions) weights and (classes,) biases, as text for JSON."""
    return base64.b64encode(np.column_stack([weights, bias]).astype("<f4").tobytes()).decode()


def unpack_head(spec: NetworkSpec) -> tuple[np.ndarray, np.ndarray]:
    values = np.frombuffer(base64.b64decode(spec.head), "<f4").reshape(len(spec.classes), -1)
    return values[:, :-1].copy(), values[:, -1].copy()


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


def _open_session(path: Path, sha256: str, threads: int, gpu: str) -> onnxruntime.InferenceSession:
    """A model and its probes are one file, and get one session."""
    if session := _sessions.get((sha256, threads, gpu)):
        return session
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = read_weights(path, sha256)  # as bytes, so that the file cannot point to data elsewhere
    try:
        on_gpu = [(CUDA, _CUDA_OPTIONS | {"device_id": gpu.removeprefix("cuda:")})] if gpu else []
        session = onnxruntime.InferenceSession(content, options, providers=[*on_gpu, "CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise KitError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {error}") from error
    return _sessions.setdefault((sha256, threads, gpu), session)


class Network:
    """An ONNX file ready to run, and a way to read its outputs. One instance serves any number of threads."""

    def __init__(self, path: Path, spec: NetworkSpec, threads: int = 1, gpu: str = "") -> None:
        self.path, self.spec, self.session = path, spec, _open_session(path, spec.sha256, threads, gpu)
        self.batched: Batched | None = None  # if set, it runs in place of the session
        self._inputs = [entry.name for entry in self.session.get_inputs()]
        self.all_outputs = [entry.name for entry in self.session.get_outputs()]
        self._outputs = [spec.output] if spec.output else [name for name in self.all_outputs if name != EMBEDDING]
        self._head = unpack_head(spec) if spec.head else None
        sharpness = np.array(spec.sharpness, np.float32)
        self._sharpness = np.where(sharpness < 0, np.float32(np.inf), sharpness)

    def __call__(self, frames: np.ndarray) -> Timeline:
        """The timeline of one chunk of features, (bands, frames)."""
        return self.run_for([self], [(frames, 0)])[0][0]

    def run_for(self, readers: Sequence["Network"], chunks: Sequence[Chunk]) -> list[list[Timeline]]:
        """Run each chunk once, and give its timeline for each of the `readers` of this file."""
        names, inputs = sorted({name for reader in readers for name in reader._outputs}), [chunk[0] for chunk in chunks]
        results = (
            [self._run_outside(own, names) for own in inputs] if self.spec.is_outside else self._run_own(inputs, names)
        )
        lines = []
        for (frames, first_frame), (outputs, centres) in zip(chunks, results):
            times = self.spec.features.frame_time(first_frame + centres.clip(0, frames.shape[1] - 1))
            lines.append([reader._read(dict(zip(names, outputs)), times) for reader in readers])
        return lines

    def _run_own(self, mels: list[np.ndarray], names: list[str]) -> list[tuple[list[np.ndarray], np.ndarray]]:
        """For each chunk: outputs as (steps, rows, channels), and the frame at the centre of each step."""
        geometry = self.spec.geometry
        shortest, first = geometry.shortest_input, (geometry.receptive_field - 1) / 2 - geometry.padding
        mels = [
            np.pad(mel, ((0, 0), (0, shortest - mel.shape[1])), "wrap") if mel.shape[1] < shortest else mel
            for mel in mels
        ]
        outputs = (
            self._run_batches(self.batched, mels, names)
            if self.batched
            else [self._run_one(mel, names) for mel in mels]
        )
        return [([output.T for output in own], first + geometry.stride * np.arange(own[0].shape[2])) for own in outputs]

    def _run_one(self, mel: np.ndarray, names: list[str]) -> list[np.ndarray]:
        feed = {"mel": np.ascontiguousarray(mel)[None]}
        if "median" in self._inputs:  # ONNX has no fast median
            middle = (mel.shape[1] - 1) // 2
            feed["median"] = np.partition(feed["mel"], middle, axis=2)[:, :, middle : middle + 1].copy()
        return [output[0] for output in self.session.run(names, feed)]

    def _run_batches(self, batched: Batched, mels: list[np.ndarray], names: list[str]) -> list[list[np.ndarray]]:
        """Chunks of one length go together."""
        lengths, found = np.array([mel.shape[1] for mel in mels]), dict[int, list[np.ndarray]]()
        for length in set(lengths):
            rows = np.flatnonzero(lengths == length).tolist()
            outputs = dict(zip(self.all_outputs, batched(np.stack([mels[row] for row in rows]))))
            found |= {row: [outputs[name][place] for name in names] for place, row in enumerate(rows)}
        return [found[row] for row in range(len(mels))]

    def _run_outside(self, samples: np.ndarray, names: list[str]) -> tuple[list[np.ndarray], np.ndarray]:
        """As few of the model's windows as cover the chunk, evenly spread. A short chunk is looped."""
        size = self.spec.geometry.receptive_field
        samples = np.pad(samples[0], (0, max(0, size - samples.shape[1])), mode="wrap")
        starts = np.linspace(0, len(samples) - size, math.ceil((len(samples) - 1) / size)).astype(int)
        windows = [self.session.run(names, {self._inputs[0]: samples[None, start : start + size]}) for start in starts]
        return [np.array(output, np.float32) for output in zip(*windows)], starts + (size - 1) / 2

    def _read(self, outputs: dict[str, np.ndarray], times: np.ndarray) -> Timeline:
        spec = self.spec
        logits, *attention = (outputs[name].reshape(-1, outputs[name].shape[-1]) for name in self._outputs)
        if self._head:
            logits = logits @ self._head[0].T + self._head[1]
        elif spec.columns is not None:
            logits = _pick_classes(logits, spec)
        weights = np.exp(attention[0]) if attention else np.ones((len(logits), 1), np.float32)
        return Timeline(
            times.repeat(len(logits) // len(times)),
            logits,
            weights,
            logits,
            self._sharpness,
            spec.softmax,
            spec.columns_of_timeline,
        )


def _pick_classes(scores: np.ndarray, spec: NetworkSpec) -> np.ndarray:
    """An outside model's (windows, its classes) as logits of the competition's. A softmax needs the others' sum too."""
    columns, relatives = spec.columns or [], spec.relatives or []
    parts = [scores[:, columns], *(scores[:, own].max(axis=1) for own in relatives)]
    if spec.softmax:
        others = np.delete(scores, sum(relatives, columns), axis=1)
        parts.append(logsumexp(np.pad(others, ((0, 0), (0, 1)), constant_values=-30), axis=1))
    picked = np.column_stack(parts)
    return logit(picked.clip(1e-7, 1 - 1e-7)) if spec.probabilities else picked


def check_export(network: Network, probe: Path) -> float:
    """The largest difference from the logits that PyTorch gave for the probe's audio. Raises if it matters."""
    try:
        with np.load(probe) as stored:
            samples, expected = stored["samples"], stored["logits"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise KitError(f"{probe} is missing or damaged, so the export cannot be checked: {error}") from error
    logits = network(network.spec.features(samples)).logits
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= TOLERANCE:
        raise KitError(f"{network.path} does not give PyTorch's logits: they differ by up to {difference:.3g}.")
    return difference
