"""A run's folder: claiming it, which skips, resumes or refuses, and storing the result in it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from kitlib.base.errors import KitError, listing
from kitlib.competition.origins import Marks
from kitlib.experiments.identity import code_doubts, difference
from kitlib.files.storage import StrPath, atomic_folder, lock, read_document, recover, write_document, write_manifest
from kitlib.inference.network import NetworkSpec
from kitlib.inference.run import Run, runs_in
from kitlib.inference.run_info import RunInfo, write_seen
from kitlib.training.checkpoint import TrainingState, checkpoint_step

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class RunFolder:
    """Where the run that `info` describes belongs, and where else an earlier part of it may be."""

    path: Path
    info: RunInfo
    seen: Marks
    resume_from: Sequence[StrPath]
    same_code: bool  # the user's word that their own parts are unchanged

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    @contextlib.contextmanager
    def claim(self) -> Iterator[Run]:
        """Lock the folder, and leave in it the furthest copy of this run, or a new one. Another run is refused."""
        try:
            held = lock(self.path).acquire(timeout=0)
        except filelock.Timeout:
            raise KitError(f"Another process is training {self.path}. Wait for it, or choose another name.") from None
        with held:
            is_new = not self.path.exists()
            copies = copies_of(self.path, self.resume_from)
            for run in copies:
                self._refuse_if_different(run)
            if copies:
                self._take_over(max(copies, key=_progress))
            else:
                with atomic_folder(self.path, "run") as scratch:
                    write_manifest(scratch, "run", {**self.info})
            try:
                yield Run.open(self.path)
            finally:
                if is_new and Run.open(self.path).info["state"] == "training" and not self.checkpoint.exists():
                    shutil.rmtree(self.path)  # nothing was learnt, so the name is free again

    def store(self, state: TrainingState, unreadable: dict[str, str], export: Callable[[Path], NetworkSpec]) -> None:
        """Write the result, with the network that `export` puts into the folder that it is given."""
        claimed = Run.open(self.path)
        skipped = {"/".join(Path(path).parts[-2:]): cause for path, cause in unreadable.items()}
        with atomic_folder(self.path, "run") as scratch:
            results = {
                "network": export(scratch).to_json(),
                "state": "finished" if state.done >= 1 else "stopped",
                "steps": state.step,
                "train_seconds": state.seconds,
                "examples_per_second": state.step * self.info["recipe"]["batch_size"] / state.seconds,
                "waiting_share": state.waited / state.seconds,
                "unreadable": claimed.info["unreadable"] | skipped,
                "history": state.history,
                "minutes": self.info["minutes"],
            }
            write_seen(scratch, self.seen | claimed.seen if claimed.info["network"] else self.seen)
            write_manifest(scratch, "run", {**claimed.info, **results})
        if state.done >= 1:
            self.checkpoint.unlink(missing_ok=True)

    def _refuse_if_different(self, run: Run) -> None:
        remedy = "Choose another name, or delete that folder."
        if cause := difference(run.info, self.info):
            raise KitError(f"{run.folder} is a different run ({cause}). {remedy}")
        if not self.same_code and (doubts := code_doubts(run.info, self.info)):
            raise KitError(
                f"{run.folder} may be a different run ({listing(doubts)}). {remedy} "
                "If your code does what it did, pass same_code=True."
            )

    def _take_over(self, run: Run) -> None:
        """Bring a copy of this run here, with the `member` and the `weights_seen` that are given now."""
        if run.folder != self.path:
            with atomic_folder(self.path, "run") as scratch:
                for path in filter(Path.is_file, run.folder.glob("[!.]*")):
                    shutil.copyfile(path, scratch / path.name)
        if run.info["network"] and not self.seen <= run.seen:
            write_seen(self.path, run.seen | self.seen)
        if self.info["member"] not in ("", run.info["member"]):
            write_document(
                self.path / "run.json", read_document(self.path / "run.json") | {"member": self.info["member"]}
            )
        print(self._why_it_is_the_same(run))

    def _why_it_is_the_same(self, run: Run) -> str:
        outcome = "is finished, and is skipped" if run.info["state"] == "finished" else "is resumed"
        text = f"{run.name} {outcome}: it has the same settings, fold, seed and data."
        if self.info["custom"]:
            evidence = "as you say" if self.same_code else "by source, the values named there, and a fixed trial"
            text += f" Your own parts ({listing(self.info['custom'])}) are unchanged, {evidence}."
        return text


def copies_of(folder: Path, resume_from: Sequence[StrPath]) -> list[Run]:
    """The runs of this name: in its folder, and then elsewhere."""
    recover(folder)
    here = [Run.open(folder)] if (folder / "run.json").exists() else []
    return here + [run for root in resume_from for run in runs_in(Path(root)) if run.name == folder.name]


def _progress(run: Run) -> tuple[bool, int]:
    return run.info["state"] == "finished", checkpoint_step(run.folder / CHECKPOINT)
