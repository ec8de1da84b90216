"""The bundle: a blend with its networks, and all that the offline run needs."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition.labels import parse_soundscape_name
from kitlib.files.storage import StrPath, atomic_folder, fingerprint, read_document, relative_name, write_manifest
from kitlib.inference.blend import Blend
from kitlib.inference.chunks import file_timelines
from kitlib.inference.network import Network, NetworkSpec, check_export, read_weights
from kitlib.inference.postprocessing import Scores, member_scores
from kitlib.inference.run import Run
from kitlib.inference.timeline import count_windows


@dataclass(frozen=True)
class Bundle:
    """A blend, and for each member the ONNX files and descriptions of its runs."""

    blend: Blend
    networks: list[list[tuple[Path, NetworkSpec]]]

    @classmethod
    def of_runs(cls, blend: Blend, runs: Sequence[Run]) -> "Bundle":
        """A blend with its networks still in their runs' folders."""
        return cls(blend, [[(run.onnx_path, run.spec) for run in member] for member in member_runs(blend, runs)])

    @classmethod
    def open(cls, folder: StrPath) -> "Bundle":
        """Read a packed bundle, and check its weights against their digests."""
        folder = Path(folder).expanduser()
        if not (folder / "bundle.json").is_file():
            raise KitError(f"{folder} is not a bundle: it has no bundle.json. Make one with 07_package.")
        source = folder / "bundle.json"
        stored = read_document(source)
        try:
            networks = [
                [(folder / relative_name(file, source), NetworkSpec.from_json(spec)) for file, spec in member.items()]
                for member in stored["networks"]
            ]
            blend = Blend.from_json(stored["blend"], source)
        except (KeyError, TypeError, AttributeError) as error:
            raise KitError(f"{source} does not describe a bundle: {error!r}") from error
        for path, spec in (entry for member in networks for entry in member):
            read_weights(path, spec.sha256)
        return cls(blend, networks)

    def __str__(self) -> str:
        """Enough to tell, from a log, which bundle ran."""
        names = ", ".join(member.name for member in self.blend.members)
        return f"Bundle {fingerprint(self.blend.to_json())[:8]} ({names})"


class Scorer:
    """A bundle with its networks loaded."""

    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        self.blend = bundle.blend
        self.members = [[Network(path, spec, threads) for path, spec in member] for member in bundle.networks]

    def __call__(self, path: StrPath, members: int | None = None) -> list[Scores]:
        """A file's scores by the first `members`, or by all. Decoding and spectrograms are a cost of the first."""
        began, chosen, window_s = time.perf_counter(), self.members[:members], self.blend.edition.window_s
        networks = [network for member in chosen for network in member]
        timelines = dict(zip(networks, file_timelines(networks, path, window_s / 2)))
        duration_s = timelines[networks[0]].duration_s
        possible = self.blend.site_species.get(parse_soundscape_name(Path(path).name)[0])
        layout = (count_windows(duration_s, window_s), window_s, self.blend.rule, self.blend.classes, possible)
        scores = [member_scores([timelines[network] for network in member], *layout) for member in chosen]
        later = [sum(timelines[network].cost_s for network in member) for member in chosen[1:]]
        costs = [time.perf_counter() - began - sum(later), *later]
        return [own._replace(duration_s=duration_s, cost_s=cost_s) for own, cost_s in zip(scores, costs)]


def member_runs(blend: Blend, runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each member, as they were when the blend was made."""
    by_digest = {run.spec.sha256: run for run in runs}
    for name, digest in (entry for member in blend.members for entry in member.runs.items()):
        if digest not in by_digest:
            raise KitError(
                f"The blend's run {name!r} is not among the runs, or has changed since. Run 05_ensemble again."
            )
    return [[by_digest[digest] for digest in member.runs.values()] for member in blend.members]


def pack(blend: Blend, runs: Sequence[Run], folder: StrPath) -> pd.DataFrame:
    """Write a bundle. Returns, per run, how far its export is from PyTorch on a training recording."""
    networks, checks = [], []
    with atomic_folder(folder, "bundle") as scratch:
        for member, own in zip(blend.members, member_runs(blend, runs)):
            # Flat and plainly named: the kaggle CLI skips sub-folders, and Kaggle changes some characters.
            networks.append({f"network-{run.spec.sha256[:12]}.onnx": run.spec.to_json() for run in own})
            for file, run in zip(networks[-1], own):
                shutil.copyfile(run.onnx_path, scratch / file)
                network, outside = run.network(), run.spec.columns is not None
                difference = float("nan") if outside else check_export(network, run.folder / "probe.npz")
                checks.append((member.name, run.name, (scratch / file).stat().st_size / 1e6, difference))
        write_manifest(scratch, "bundle", {"blend": blend.to_json(), "networks": networks})
    return pd.DataFrame(checks, columns=["member", "run", "megabytes", "largest logit difference from PyTorch"])
