"""A run as the rest of the kit sees it: a folder with an exported network, and how it was trained."""

import atexit
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.origins import ANY_FOCAL, Marks
from kitlib.files.storage import StrPath, as_paths, file_digest, recover
from kitlib.inference.network import EMBEDDING, Network, NetworkSpec
from kitlib.inference.run_info import RunInfo, read_info, read_seen


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder, as docs/formats.md describes it. `info` is its run.json."""

    folder: Path
    info: RunInfo

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        folder = Path(folder).expanduser().absolute()
        return cls(folder, read_info(folder))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_refit(self) -> bool:
        return self.info["fold"] == "all"

    @property
    def digest(self) -> str:
        """What a blend knows it by. A model and its probes have one file, and differ in how they read it."""
        return self.spec.sha256 if self.spec.reads == "logits" else self.spec.digest

    @property
    def onnx_path(self) -> Path:
        return self.folder / "model.onnx"

    @cached_property
    def spec(self) -> NetworkSpec:
        if not self.info["network"]:
            raise KitError(f"The run {self.folder} has not exported itself yet. Train it again to resume it.")
        return NetworkSpec.from_json(self.info["network"])

    @cached_property
    def embedder(self) -> "Run":
        """This run, read for its embeddings. Their timelines have no classes, and pool by their mean."""
        if self.spec.reads == "embedding":
            return self
        if not self.spec.has_embedding:
            raise KitError(f"{self.folder} has no embedding output, and no last linear layer whose input could be one.")
        folder = self.folder
        spec = self.spec.as_embedder()
        if spec.kind == "mel" and EMBEDDING not in self.network().all_outputs:  # exported before there was one
            from kitlib.files.onnx_graphs import expose_embedding  # nothing else here needs the onnx package

            folder = Path(tempfile.mkdtemp(self.name))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)  # no sooner: its networks may outlive the run
            expose_embedding(self.onnx_path, folder / "model.onnx", EMBEDDING)
            spec = replace(spec, sha256=file_digest(folder / "model.onnx"))
        return Run(folder, self.info | {"network": spec.to_json()})

    def network(self, threads: int = 1) -> Network:
        return Network(self.onnx_path, self.spec, threads)

    @cached_property
    def seen(self) -> Marks:
        """The origins of all that this run, its ancestors or its teachers learnt from, as examples or as noise."""
        if self.info["state"] == "imported" and not self.info["declares_focal"]:  # it probably knows xeno-canto
            return read_seen(self.folder) | {ANY_FOCAL}
        return read_seen(self.folder)

    @property
    def history(self) -> pd.DataFrame:
        """One row per validation."""
        return pd.DataFrame(self.info["history"])

    def __repr__(self) -> str:
        info = self.info
        if info["state"] == "training":
            return f"Run {self.folder}: not exported yet. The same call resumes it."
        if info["state"] == "imported":
            known = len(self.spec.known_classes)
            summary = f"an outside model for {known} of {len(info['classes'])} classes."
            lists = {
                "Relatives of its genus stand in for": self.spec.classes[known:],
                "Unmatched": [name for name in info["classes"] if name not in self.spec.classes],
            }
            notes = [f"{title}: {listing(names, 100)}" for title, names in lists.items() if names]
        elif self.spec.reads == "probe" and not info["steps"]:
            weights = [f"{key} {value:.2f}" for key, value in info["history"][-1].items() if key.endswith("_weight")]
            summary = f"a probe of {listing(info['teachers'])}, with {', '.join(weights)}."
            notes = []
        else:
            summary = (
                f"{info['state']} after {info['steps']:,} steps in {info['train_seconds'] / 60:.1f} min "
                f"({info['examples_per_second']:.1f} examples/s, {info['waiting_share']:.0%} waiting for data)."
            )
            notes = [f"skipped {file}: {cause}" for file, cause in info["unreadable"].items()]
            if len(notes) > 20:
                notes[20:] = [f"and {len(notes) - 20} more, in run.json"]
        if info["state"] == "stopped":
            summary += " Its time ran out. It can be scored as it is, and the same call resumes it."
        return "\n- ".join([f"Run {self.folder}: {summary}", *notes])


def work_of(run_folder: Path) -> Path | None:
    """The work folder of a run that lies in `work_dir/runs`."""
    return run_folder.parents[1] if run_folder.parent.name == "runs" else None


def find_runs(run_dirs: StrPath | Iterable[StrPath]) -> list[Run]:
    """The exported runs in some folders, each a run, a folder of runs, or a work folder.

    Of copies of one run, such as a resumed one and its first half, the one that got furthest counts.
    """
    roots = as_paths(run_dirs)
    runs: dict[str, Run] = {}
    for run in sorted((run for root in roots for run in runs_in(root)), key=lambda run: run.info["steps"]):
        if run.name in runs and runs[run.name].info["identity"] != run.info["identity"]:
            raise KitError(f"Two different runs have one name: {run.folder} and {runs[run.name].folder}. Rename one.")
        if run.info["network"]:
            runs[run.name] = run
    if not runs:
        raise KitError(f"No exported run was found in {listing(roots)}. Train one with 03_train, or set run_dirs.")
    return [runs[name] for name in sorted(runs)]


def runs_by_digest(digests: Mapping[str, str], runs: Sequence[Run]) -> list[Run]:
    """The runs that a blend names, each with its digest."""
    found = []
    for name, digest in digests.items():
        if not (same := [run for run in runs if digest in (run.digest, run.spec.sha256)]):
            raise KitError(
                f"The blend's run {name!r} is not among the runs, or has changed since. Run 05_ensemble again."
            )
        # A model and its probes have one SHA-256, and copies of a run have one digest.
        found.append(max(same, key=lambda run: (run.digest == digest, run.name == name)))
    return found


def runs_in(root: Path) -> list[Run]:
    """All runs at or below `root`, exported or not."""
    if not root.is_dir():
        raise KitError(f"The folder of runs {root} does not exist. Train a run with 03_train, or set run_dirs.")
    for interrupted in root.glob(".*.previous"):  # a process was killed while it replaced that run
        recover(root / interrupted.name[1:].removesuffix(".previous"))
    patterns = ("run.json", "[!.]*/run.json", "runs/[!.]*/run.json")
    return [Run.open(path.parent) for pattern in patterns for path in sorted(root.glob(pattern))]
