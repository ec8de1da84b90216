"""Where a notebook's data and results are, on Kaggle and elsewhere."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kitlib.base.errors import KitError
from kitlib.competition.demo import make_demo
from kitlib.competition.reader import Competition, read_competition
from kitlib.competition.split import with_folds
from kitlib.files import hub, mounts
from kitlib.files.storage import StrPath, as_paths, atomic_file, plain_name, read_document, refuse_inside

SESSION_MINUTES = 11.5 * 60  # Kaggle ends a session at 12 hours
TRAINING_NOTEBOOK = "03_train.ipynb"


def open_workspace(
    data_dir: StrPath, work_dir: StrPath, edition: dict[str, Any] | None = None
) -> tuple[Competition, Path]:
    """The competition and the work folder that a notebook's parameters name.

    Left empty, they are the attached competition and /kaggle/working on Kaggle, and elsewhere the generated demo
    and `./work`.
    """
    work = work_folder(work_dir)
    competition = read_competition(_data_folder(data_dir, work), **(edition or {}))
    refuse_inside(work, competition.folder)
    work.mkdir(parents=True, exist_ok=True)
    return competition, work


def submission_inputs(bundle_dir: StrPath, data_dir: StrPath) -> tuple[Path, Path]:
    """The bundle and the competition folder of the offline run: the attached ones on Kaggle, unless they are named."""
    work = work_folder("")
    if not data_dir and not (work / "bundle").exists() and (work / "demo/bundle").exists():  # after `make demo`
        work /= "demo"
    bundle = input_path(bundle_dir)
    if not bundle and mounts.on_kaggle():
        places = [place for folder in mounts.attached() for place in (folder, folder / "bundle")]
        bundles = [place for place in places if (place / "bundle.json").exists()]
        bundle = mounts.only(bundles, "bundle", "07_package makes one, and bundle_dir chooses among several.")
    return bundle or work / "bundle", _data_folder(data_dir, work)


def work_folder(work_dir: StrPath) -> Path:
    """The folder that `work_dir` names. It may not exist yet."""
    return Path(work_dir or (mounts.root() / "working" if mounts.on_kaggle() else "work")).expanduser().absolute()


def _data_folder(data_dir: StrPath, work: Path) -> Path:
    if not data_dir and mounts.on_kaggle():
        return mounts.only(mounts.competitions(), "competition", "Attach one, or set data_dir to its slug.")
    return input_path(data_dir) or make_demo(work / "demo-data")


def run_folder(name: object, work: Path) -> Path:
    """Where the run of this name belongs."""
    return work / "runs" / plain_name(name, "run")


def run_folders(run_dirs: StrPath | Sequence[StrPath], work: Path) -> list[Path]:
    """Where to look for runs: `run_dirs`, or by default the work folder and all that is attached."""
    named = [path for path in map(input_path, as_paths(run_dirs or [])) if path]
    return named or [work, *sorted(set(mounts.attached()) - set(mounts.competitions()))]


def earlier_result(name: str, work: Path) -> Path:
    """Where another notebook left `name`, such as "blend.json": in the work folder, or else in an attached input."""
    found = [folder / name for folder in mounts.attached() if (folder / name).exists()]
    # The quickstart's output is attached for its library or its runs, so its blend gives way to a later one.
    found = [path for path in found if not path.with_name("kitlib-library").exists()] or found
    return mounts.only(found, name, "Detach the others.") if found and not (work / name).exists() else work / name


def input_path(value: StrPath) -> Path | None:
    """The file or folder that a parameter such as `noise_dir` names; None if it is empty.

    On Kaggle it may be an attached input: `owner/slug`, or `owner/slug/path/below`.
    `hf://owner/repository/file` is downloaded from Hugging Face, with an ONNX file's external data.
    """
    if not value:
        return None
    if str(value).startswith("hf://"):
        return hub.download(str(value))
    path = Path(value).expanduser()
    return path if path.is_absolute() or path.exists() or not mounts.on_kaggle() else mounts.resolve(str(value))


def default_recipe(competition: Competition) -> str:
    """The recipe for a notebook that names none."""
    return "demo" if competition.synthetic else "cpu"


def minutes_left() -> float:
    """Of a Kaggle session; infinite elsewhere."""
    if not mounts.on_kaggle():
        return math.inf
    # The set-up cell notes the start, so that the runs of a sweep share one session.
    return max(1.0, SESSION_MINUTES - (time.time() - float(os.environ.get("KITLIB_SESSION_START", time.time()))) / 60)


def folds_table(work: Path) -> Path:
    """Where the split is kept. On Kaggle it starts as the longest attached one: a split only ever grows."""
    attached = [folder / "folds.csv" for folder in mounts.attached() if (folder / "folds.csv").exists()]
    if attached and not (work / "folds.csv").exists():
        with atomic_file(work / "folds.csv") as scratch:
            scratch.write_bytes(max((path.read_bytes() for path in attached), key=len))
    return work / "folds.csv"


def preview_folds(competition: Competition, work: Path, group_by: str = "", n_folds: int = 0) -> Competition:
    """The competition with the `fold` of each file, as training would have it. Nothing is stored yet."""
    return with_folds(competition, n_folds, folds_table(work), group_by, store=False)


def pseudo_labels_for(run: Path, work: Path) -> Path:
    """The round that this run has learnt from, or else the latest: `pseudo_labels`, `pseudo_labels-2`, ..."""
    if (run / "run.json").exists():
        return earlier_result(read_document(run / "run.json").get("pseudo_labels") or "pseudo_labels", work)
    names = {path.name for folder in (work, *mounts.attached()) for path in folder.glob("pseudo_labels-*")}
    numbers = [int(number) for name in names if (number := name.removeprefix("pseudo_labels-")).isdigit()]
    return earlier_result(f"pseudo_labels-{max(numbers)}" if numbers else "pseudo_labels", work)


def training_notebook(notebook: StrPath, work: Path, project: StrPath = "") -> Path:
    """The notebook that trains for sweeps and rounds: `notebook` if it is named, or else the project's 03_train.

    A kernel is not told which file it runs. So this looks around the working directory, in the `project` that
    `kitlib init` noted, and around `work`. A project's notebooks never fall back on the kit's own.
    """
    if named := input_path(notebook):
        return named
    folders = [Path.cwd(), *Path.cwd().parents, Path(project).absolute(), *work.parents, templates()]
    if project:
        folders = [folder for folder in folders if folder != templates()]
    places = [Path.cwd(), *(folder / "notebooks" for folder in folders)]
    for place in places:
        if (place / TRAINING_NOTEBOOK).is_file():
            return place / TRAINING_NOTEBOOK
    raise KitError(f"There is no notebooks/{TRAINING_NOTEBOOK} in {project}. Set `notebook` to your training notebook.")


def templates() -> Path:
    """The folder that holds the kit's notebooks/, datasets/ and submission/: in the package, or else the checkout."""
    packaged = Path(__file__).parent / "templates"
    return packaged if packaged.is_dir() else Path(__file__).parents[1]
