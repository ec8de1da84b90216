"""The bundle: a blend with its networks, and all that the offline run needs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError
from kitlib.files.storage import StrPath, atomic_folder, fingerprint, read_document, relative_name, write_manifest
from kitlib.inference.blend import Blend
from kitlib.inference.chunks import file_timelines
from kitlib.inference.network import Network, NetworkSpec, check_export, read_weights
from kitlib.inference.postprocessing import Scores
from kitlib.inference.run import Run, runs_by_digest


@dataclass(frozen=True)
class Bundle:
    """A blend, and for each member the ONNX files and descriptions of its runs."""

    blend: Blend
    networks: list[list[tuple[Path, NetworkSpec]]]
    name: str = "unpacked"  # a digest: enough to tell, from a log, which bundle ran

    @classmethod
    def open(cls, folder: StrPath) -> "Bundle":
        """Read a packed bundle, and check its weights against their digests."""
        folder = Path(folder).expanduser()
        if not (folder / "bundle.json").is_file():
            raise KitError(
                f"{folder} is not a bundle: it has no bundle.json. Name another, or make one with 07_package."
            )
        source = folder / "bundle.json"
        stored = read_document(source)
        try:
            networks = [
                [(folder / relative_name(file, source), NetworkSpec.from_json(spec)) for file, spec in pairs]
                for pairs in (member.items() if isinstance(member, dict) else member for member in stored["networks"])
            ]
            blend = Blend.from_json(stored["blend"], source)
        except (KeyError, TypeError, AttributeError) as error:
            raise KitError(f"{source} does not describe a bundle: {error!r}") from error
        if len(networks) != len(blend.members):
            raise KitError(f"{source} has {len(blend.members)} members, but networks for {len(networks)}.")
        for path, sha256 in {(path, spec.sha256) for member in networks for path, spec in member}:
            read_weights(path, sha256)
        return cls(blend, networks, fingerprint(stored["blend"])[:8])

    def __str__(self) -> str:
        return f"Bundle {self.name} ({', '.join(member.name for member in self.blend.members)})"


class Scorer:
    """A bundle with its networks loaded."""

    def __init__(self, bundle: Bundle, load: Callable[[Path, NetworkSpec], Network] = Network) -> None:
        self.blend = bundle.blend
        self.members = [[load(path, spec) for path, spec in member] for member in bundle.networks]

    def __call__(self, path: StrPath, members: int | None = None) -> list[Scores]:
        """A file's scores by the first `members`, or by all. Decoding and spectrograms are a cost of the first."""
        began, chosen, window_s = time.perf_counter(), self.members[:members], self.blend.edition.window_s
        networks = [network for member in chosen for network in member]
        timelines = dict(zip(networks, file_timelines(networks, path, window_s)))
        scores = self.blend.scores([[timelines[network] for network in member] for member in chosen], path)
        later = [sum(timelines[network].cost_s for network in member) for member in chosen[1:]]
        costs = [time.perf_counter() - began - sum(later), *later]
        return [own._replace(cost_s=cost_s) for own, cost_s in zip(scores, costs)]


def pack(blend: Blend, runs: Sequence[Run], folder: StrPath) -> pd.DataFrame:
    """Write a bundle. Returns, per run, how far its export is from PyTorch on a training recording."""
    networks, checks = [], []
    blend.check("The blend")
    with atomic_folder(folder, "bundle") as scratch:
        for member in blend.members:
            own = runs_by_digest(member.runs, runs)
            networks.append([(run.spec.file_name, run.spec.to_json()) for run in own])
            for run in own:
                if not (file := scratch / run.spec.file_name).exists():
                    file.write_bytes(read_weights(run.onnx_path, run.spec.sha256))
                difference = float("nan") if run.spec.output else check_export(run.network(), run.folder / "probe.npz")
                checks.append((member.name, run.name, file.stat().st_size / 1e6, difference))
        without_code = blend.to_json() | {"postprocess": blend.postprocess and fingerprint(blend.postprocess)}
        write_manifest(scratch, "bundle", {"blend": without_code, "networks": networks})
    return pd.DataFrame(checks, columns=["member", "run", "megabytes", "largest logit difference from PyTorch"])
