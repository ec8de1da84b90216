"""What travels of a local folder, run or backbone: files by their names in a dataset."""

from collections.abc import Iterable
from pathlib import Path

from kitlib.base.errors import KitError
from kitlib.competition.downloads import metadata_files
from kitlib.competition.editions import Edition
from kitlib.ensemble.members import join_folds, named_groups
from kitlib.files.annotations import annotated_files
from kitlib.files.audio import find_audio
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run, runs_by_digest, runs_in

Files = dict[str, Path]
# Of a folder, only these travel. A run's probe.npz holds training audio.
_FOLDER_FILES = {
    "weights": ["run.json", "seen.json", "model.safetensors"],
    "teacher": ["run.json", "seen.json", "model.onnx"],
    "pseudo_labels": ["pseudo.json", "labels.npz"],
}


def folder_files(role: str, folder: Path) -> Files:
    files = {name: folder / name for name in _FOLDER_FILES[role]}
    if missing := [name for name in files if not files[name].is_file()]:
        raise KitError(f"{folder} cannot serve as {role}: it has no {missing[0]}.")
    return files


def noise_files(folder: Path, sample: str = Edition.sample_table) -> Files:
    """The audio of a folder, and its tables of calls. The folder's name may be a site's."""
    files = annotated_files(folder)
    tables = [table for by_table in files.values() for table in by_table]
    return _below(f"noise/{folder.absolute().name}", folder, [*files, *tables], sample)


def extra_files(folder: Path, sample: str = Edition.sample_table) -> Files:
    """The audio of a folder, and the tables that may name its recordists. The folder's name may be a class's."""
    return _below(f"extra/{folder.name}", folder, [*find_audio(folder), *metadata_files(folder)], sample)


def _below(prefix: str, folder: Path, paths: list[Path], sample: str) -> Files:
    """A competition's audio is refused. It is known by its sample submission, which this edition calls `sample`."""
    around = {parent for path in paths for parent in path.resolve().parents}
    if inside := [
        parent for parent in around for name in (sample, "sample_submission.csv") if (parent / name).exists()
    ]:
        raise KitError(f"{folder} holds audio of the competition in {inside[0]}, which must not be uploaded.")
    folder = folder.parent if folder.is_file() else folder
    return {f"{prefix}/{path.relative_to(folder).as_posix()}": path for path in paths}


def run_files(runs: Iterable[Run]) -> Files:
    """Teachers, laid out like a work folder."""
    files = Files()
    for run in runs:
        weights = {path.name: path for path in run.folder.glob("model.safetensors")}  # with these, a GPU can score
        files |= {
            f"runs/{run.name}/{name}": path for name, path in (folder_files("teacher", run.folder) | weights).items()
        }
    return files


def teacher_files(name: str, work: Path) -> Files:
    """Of the run or member of this name in a work folder, or of its "blend". Empty if there is none."""
    runs = [run for run in runs_in(work) if run.info.get("network")] if work.is_dir() else []
    if name == "blend" and (work / "blend.json").exists():
        return run_files(_blend_runs(Blend.load(work / "blend.json"), runs)) | {"blend.json": work / "blend.json"}
    known = name in {*join_folds(runs), *(run.name for run in runs)}
    return run_files(named_groups(runs, [name])[name]) if known else {}


def _blend_runs(blend: Blend, runs: list[Run]) -> list[Run]:
    """Its members' runs, and those that remain of its candidates, which teach the students of a fold."""
    needed = {name: digest for member in blend.members for name, digest in (member.scored_by | member.runs).items()}
    candidates = {digest for member in blend.candidates for digest in (member.scored_by | member.runs).values()}
    return runs_by_digest(needed, runs) + [run for run in runs if run.digest in candidates]


def pretrained_files(predictor: str, scratch: Path) -> Files:
    """Fetch a backbone's weights here, and lay them out as the caches that timm and torch read."""
    # Seconds to import, and only needed here.
    import timm
    from huggingface_hub import hf_hub_download

    from kitlib.models import panns

    if predictor in panns.PUBLISHED:
        path = panns.download(predictor)
        return {f"checkpoints/{path.name}": path}
    try:
        repository = timm.get_pretrained_cfg(predictor, allow_unregistered=False).hf_hub_id  # type: ignore[union-attr]
        path = Path(hf_hub_download(str(repository), "model.safetensors"))
    except Exception as error:  # the hub's errors share no other base
        raise KitError(f"The pretrained {predictor!r} cannot be had: {error}. Give `weights` a local file.") from error
    model, _, revision, _ = path.parts[-4:]
    (scratch / model).write_text(revision)
    return {"/".join(path.parts[-4:]): path, f"{model}/refs/main": scratch / model}
