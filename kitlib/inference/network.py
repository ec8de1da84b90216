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
from typing import Any, Literal, Self
from zipfile import BadZipFile

import numpy as np
import onnxruntime
from scipy.special import logit, logsumexp

from kitlib.base.errors import KitError
from kitlib.files.storage import fingerprint
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Geometry, Spectrogram

EMBEDDING = "embedding"  # the name of that output in the networks that the kit exports
TOLERANCE = 0.02  # of an export, in logits; float32 rounding stays near 1e-4
MAXIMUM = -1.0  # the stored sharpness of max pooling, since JSON has no infinity
CUDA = "CUDAExecutionProvider"
# Recordings end at any length, and cuDNN would tune itself for each. TF32 would round more than the CPU does.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
_SMALLEST_PEAK = 1e-6  # below it is only the rounding of a constant, which must not be made loud
_INPUT_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64}
_sessions = weakref.WeakValueDictionary[tuple[str, int, str], onnxruntime.InferenceSession]()
Chunk = tuple[np.ndarray, int]  # features (bands, frames), and the first one's number in its recording
Outputs = dict[str, np.ndarray]  # by their names in the ONNX file: (channels, rows, steps), or (channels, windows)


@dataclass(frozen=True)
class NetworkSpec:
    """All that is needed, beside the ONNX file, to make a timeline.

    `kind` says what the file is:

    - "mel": a recipe's network, from a spectrogram of any length to local logits;
    - "waveform": a user's own model, from one excerpt to its logits;
    - "outside": an imported model, from one window to scores for classes of its own.

    `reads` says what the timeline holds:

    - "logits": the file's own;
    - "class_map": the competition's classes among the scores in `output`;
    - "embedding": `output` as it is, without classes;
    - "probe": a linear `head` on the embedding in `output`.
    """

    kind: Literal["mel", "waveform", "outside"]
    reads: Literal["logits", "class_map", "embedding", "probe"]
    classes: list[str]
    sha256: str
    features: Spectrogram
    geometry: Geometry
    context_s: float  # the length of a chunk
    margin_s: float  # what a chunk sees on either side, and gives no logits for
    excerpt_s: float  # a short last chunk reaches back to this length
    sharpness: list[float]  # as `Timeline` has it, or `MAXIMUM`
    softmax: bool = False  # as `Timeline` has it
    output: str = ""
    head: str = ""  # a row of float32 weights and a bias per class, in base64
    # Outside models only
    columns: list[int] | None = None  # of the first classes
    relatives: list[list[int]] | None = None  # for each further class, the columns whose highest stands in for it
    probabilities: bool = False  # whether its scores have been through a sigmoid
    threshold: float = 0.0  # is taken off its logits, so that 0 is as likely as not
    peak: float = 0.0  # if above 0, each window is centred, and scaled to this peak
    embedding: str = ""  # the name of that output, if it has one

    @property
    def is_outside(self) -> bool:
        return self.kind == "outside"

    @property
    def has_embedding(self) -> bool:
        return not self.is_outside or bool(self.embedding)

    @property
    def known_classes(self) -> list[str]:
        """Without those that only a relative stands in for."""
        return self.classes[: len(self.classes) - len(self.relatives or ())]

    @property
    def columns_of_timeline(self) -> list[str]:
        """An outside softmax has one more, without a name, for all classes that the competition lacks."""
        return [*self.classes, ""] if self.softmax and self.reads == "class_map" else self.classes

    @property
    def file_name(self) -> str:
        """In a bundle. Flat and plain: the kaggle CLI skips sub-folders, and Kaggle changes some characters."""
        return f"network-{self.sha256[:12]}.onnx"

    @functools.cached_property
    def digest(self) -> str:
        """Differs whenever the timelines would. A field that is added later leaves it as it is."""
        implied = ("kind", "reads")  # by the other fields
        return fingerprint({name: value for name, value in self.to_json().items() if value and name not in implied})

    def as_embedder(self) -> Self:
        """The same file, read for its embedding, which pools by its mean."""
        return dataclasses.replace(
            self, reads="embedding", output=self.embedding or EMBEDDING, classes=[], sharpness=[0.0],
            softmax=False, head="", columns=None, relatives=None, probabilities=False, threshold=0.0,
        )  # fmt: skip

    def as_probe(self, classes: list[str], weights: np.ndarray, bias: np.ndarray) -> Self:
        """The same file under a linear head of (classes, dimensions) `weights` and a (classes,) `bias`."""
        head = base64.b64encode(np.column_stack([weights, bias]).astype("<f4").tobytes()).decode()
        # A call may be in one of an outside model's windows alone, and their mean would weaken it.
        sharpness = [3.0 if self.is_outside else 0.0]
        return dataclasses.replace(self.as_embedder(), reads="probe", classes=classes, head=head, sharpness=sharpness)

    @functools.cached_property
    def head_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """What `as_probe` was given."""
        values = np.frombuffer(base64.b64decode(self.head), "<f4").reshape(len(self.classes), -1)
        return values[:, :-1].copy(), values[:, -1].copy()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"geometry": self.geometry._asdict()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = _implied_kinds(stored) | stored
        fields["features"] = Spectrogram(**stored["features"])
        fields["geometry"] = Geometry(**stored["geometry"])
        return cls(**fields)


def _implied_kinds(stored: dict[str, Any]) -> dict[str, Any]:
    """`kind` and `reads` for a description that was stored without them."""
    if stored.get("head"):
        reads = "probe"
    elif stored.get("output"):
        reads = "class_map" if stored["classes"] else "embedding"
    else:
        reads = "logits"
    return {"kind": "mel" if stored["features"]["bands"] else "outside", "reads": reads}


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
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, None)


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


def run_window(
    session: onnxruntime.InferenceSession, names: list[str] | None, samples: np.ndarray, peak: float = 0.0
) -> list[Any]:
    """The outputs of a network that takes waveforms, for one window, in whatever precision it was saved."""
    if peak:
        samples = samples - samples.mean()
        samples *= peak / max(np.abs(samples).max(), _SMALLEST_PEAK)
    entry = session.get_inputs()[0]
    return session.run(names, {entry.name: samples[None].astype(_INPUT_TYPES.get(entry.type, np.float32))})


class Network:
    """An ONNX file ready to run, and a way to read its outputs. One instance serves any number of threads.

    Networks that read one file in different ways, such as a model and its probes, are that file's readers.
    `batched`, if set, runs in place of the session: from a list of spectrograms to each one's `all_outputs`.
    """

    def __init__(self, path: Path, spec: NetworkSpec, threads: int = 1, gpu: str = "") -> None:
        self.path = path
        self.spec = spec
        self.session = _open_session(path, spec.sha256, threads, gpu)
        self.batched: Callable[[list[np.ndarray]], list[tuple[np.ndarray, ...]]] | None = None
        self.all_outputs = [entry.name for entry in self.session.get_outputs()]
        # The file's own logits are followed by attention logits, if it has them.
        self._outputs = [spec.output] if spec.output else [name for name in self.all_outputs if name != EMBEDDING]

    def __call__(self, frames: np.ndarray) -> Timeline:
        """The timeline of one chunk of features, (bands, frames)."""
        return self.run_for([self], [(frames, 0)])[0][0]

    def run_for(self, readers: Sequence["Network"], chunks: Sequence[Chunk]) -> list[list[Timeline]]:
        """Run each chunk once, and give its timeline for each of the `readers` of this file."""
        names = sorted({name for reader in readers for name in reader._outputs})
        inputs = [_looped(frames, self.spec.geometry.shortest_input) for frames, _ in chunks]
        if self.batched:
            results = [dict(zip(self.all_outputs, outputs)) for outputs in self.batched(inputs)]
        else:
            run = self._run_mel if self.spec.kind == "mel" else self._run_windows
            results = [run(frames, names) for frames in inputs]
        timelines = []
        for (frames, first_frame), outputs in zip(chunks, results):
            centres = self._centres(frames.shape[1], steps=outputs[names[0]].shape[-1])
            times = self.spec.features.frame_time(first_frame + centres.clip(0, frames.shape[1] - 1))
            timelines.append([reader._read(outputs, times) for reader in readers])
        return timelines

    def _run_mel(self, mel: np.ndarray, names: list[str]) -> Outputs:
        feed = {"mel": np.ascontiguousarray(mel)[None]}
        if any(entry.name == "median" for entry in self.session.get_inputs()):  # ONNX has no fast median
            middle = (mel.shape[1] - 1) // 2
            feed["median"] = np.partition(feed["mel"], middle, axis=2)[:, :, middle : middle + 1].copy()
        return {name: output[0] for name, output in zip(names, self.session.run(names, feed))}

    def _run_windows(self, samples: np.ndarray, names: list[str]) -> Outputs:
        """As few windows as cover the samples, (1, length), are spread evenly over them."""
        size = self.spec.geometry.receptive_field
        length = samples.shape[1]
        starts = np.linspace(0, length - size, math.ceil((length - 1) / size)).astype(int)
        windows = [
            run_window(self.session, names, samples[0, start : start + size], self.spec.peak) for start in starts
        ]
        return {name: np.concatenate(values, dtype=np.float32).T for name, values in zip(names, zip(*windows))}

    def _centres(self, length: int, steps: int) -> np.ndarray:
        """The frame in the middle of each step, or window, of a chunk that has `length` frames."""
        if self.spec.kind == "mel":
            return self.spec.geometry.centres(steps)
        size = self.spec.geometry.receptive_field
        return np.linspace(0, length - size, steps).astype(int) + (size - 1) / 2

    def _read(self, outputs: Outputs, times: np.ndarray) -> Timeline:
        spec = self.spec
        logits, *attention = (outputs[name].T.reshape(-1, len(outputs[name])) for name in self._outputs)
        if spec.reads == "probe":
            head, bias = spec.head_weights
            logits = logits @ head.T + bias
        elif spec.reads == "class_map":
            logits = _pick_classes(logits, spec)
        return Timeline(
            times=times.repeat(len(logits) // len(times)),  # frequency rows share a stamp
            logits=logits,
            weights=np.exp(attention[0]) if attention else np.ones((len(logits), 1), np.float32),
            peaks=logits,
            sharpness=np.array([np.inf if value == MAXIMUM else value for value in spec.sharpness], np.float32),
            softmax=spec.softmax,
            classes=spec.columns_of_timeline,
        )


def _looped(frames: np.ndarray, length: int) -> np.ndarray:
    """(bands, frames), repeated in time if it has fewer than `length`."""
    missing = length - frames.shape[1]
    return np.pad(frames, ((0, 0), (0, missing)), "wrap") if missing > 0 else frames


def _pick_classes(scores: np.ndarray, spec: NetworkSpec) -> np.ndarray:
    """An outside model's (windows, its classes) as logits of the competition's classes.

    A softmax gets a last column for all the other classes together, since they compete with these.
    """
    columns = spec.columns or []
    relatives = spec.relatives or []
    parts = [scores[:, columns], *(scores[:, genus].max(axis=1) for genus in relatives)]
    if spec.softmax:
        others = np.delete(scores, sum(relatives, columns), axis=1)
        parts.append(logsumexp(np.pad(others, ((0, 0), (0, 1)), constant_values=-30), axis=1))  # there may be none
    picked = np.column_stack(parts)
    logits = logit(picked.clip(1e-7, 1 - 1e-7)) if spec.probabilities else picked
    return logits - spec.threshold


def check_export(network: Network, probe: Path) -> float:
    """The largest difference from the logits that PyTorch gave for the probe's audio. Raises if it matters."""
    try:
        with np.load(probe) as stored:
            samples = stored["samples"]
            expected = stored["logits"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise KitError(f"{probe} is missing or damaged, so the export cannot be checked: {error}") from error
    logits = network(network.spec.features(samples)).logits
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= TOLERANCE * max(1, np.abs(expected).max() / 10):  # a new model's logits may be thousands
        raise KitError(f"{network.path} does not give PyTorch's logits: they differ by up to {difference:.3g}.")
    return difference
