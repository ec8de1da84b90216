"""The shell commands."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import nbformat

import kitlib
from kitlib.base.errors import KitError
from kitlib.field.detections import DEFAULT_THRESHOLD
from kitlib.field.survey import survey
from kitlib.files.notebooks import execute, note_project, read_notebook
from kitlib.workspace import templates

_TEMPLATES = ("notebooks/*.ipynb", "datasets/*/dataset-metadata.json", "submission/*.ipynb", "submission/*.json")


def init(folder: Path) -> None:
    """Lay out a workspace. Files that are there already stay as they are."""
    (folder / "work").mkdir(parents=True, exist_ok=True)
    for source in (path for pattern in _TEMPLATES for path in sorted(templates().glob(pattern))):
        target = folder / source.relative_to(templates())
        if os.path.lexists(target):
            print(f"kept  {target}")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".ipynb":
            notebook = read_notebook(source)
            note_project(notebook, str(folder.absolute()))
            nbformat.write(notebook, target)
        else:
            shutil.copyfile(source, target)
        print(f"wrote {target}")


def demo(work_dir: str, data: str, noise: str, minutes: float | None) -> None:
    """Run the quickstart notebook, and keep the executed copy in `work_dir`. Each competition has one of its own."""
    name = Path(data).expanduser().absolute().name if data else "demo"
    work = Path(work_dir or f"work/{name}").expanduser()
    work.mkdir(parents=True, exist_ok=True)
    executed = work.absolute() / "00_quickstart.ipynb"
    parameters = {"data_dir": data, "noise_dir": noise, "work_dir": str(work), "max_minutes": minutes}
    execute(templates() / "notebooks" / executed.name, executed, parameters, shows_output=True)
    print(f"Executed notebook: {executed}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kitlib", description="A Kaggle-notebook-first kit for BirdCLEF.")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("init", help="lay out notebooks/, datasets/ and submission/").add_argument
    add("folder", type=Path)
    add = commands.add_parser("demo", help="run the quickstart notebook, as `make demo` does").add_argument
    add("--work", metavar="FOLDER", default="", help="for the results (default: work/NAME_OF_DATA, or work/demo)")
    add("--data", metavar="FOLDER", default="", help="a competition (default: a synthetic one)")
    add("--noise", metavar="FOLDER", default="", help="more background noise")
    add("--minutes", type=float, help="(default: 3 for synthetic data, else 10, or 60 with a GPU)")
    add = commands.add_parser("check", help="try training and scoring on each device, and show their pace").add_argument
    add("--recipe", default="gpu", help="(default: %(default)s)")
    add("--data", metavar="FOLDER", help="a competition to read from (default: synthetic audio)")
    add = commands.add_parser("predict", help="find species in recordings").add_argument
    add("bundle", help="a bundle's folder, or a run's")
    add("paths", metavar="path", nargs="+", help="audio files, and folders of them")
    add("--output", metavar="FOLDER", type=Path, required=True, help="the same command goes on where it stopped")
    add("--threshold", default=DEFAULT_THRESHOLD, help="the lowest probability to list (default: %(default)s)")
    add("--thresholds", metavar="TABLE", help="other thresholds for some classes, in the columns class and threshold")
    add("--merge", action="store_true", help="join adjoining windows of a class")
    add("--overwrite", action="store_true", help="replace earlier tables, and any edits to them")
    add = commands.add_parser("stage", help="make a folder for `kaggle kernels push`").add_argument
    add("notebook", type=Path)
    add(
        "-p",
        dest="parameters",
        nargs=2,
        metavar=("NAME", "VALUE"),
        action="append",
        default=[],
        help="a parameter, written as in Python, JSON or YAML",
    )
    add("--user", default=os.environ.get("KAGGLE_USERNAME"), help="your Kaggle name (default: $KAGGLE_USERNAME)")
    add("--slug", default="", help="the kernel's name (default: made from the parameters)")
    add("--after", metavar="OWNER/SLUG", action="append", default=[], help="attach a notebook's output")
    add("--attach", metavar="OWNER/SLUG", action="append", default=[], help="attach a dataset")
    add("--gpu", action=argparse.BooleanOptionalAction, help="a T4 (default: for notebooks that train)")
    add("--internet", action="store_true", help="turn the internet on there")
    add("--publish", action="store_true", help="upload, wait and push, rather than print the commands")
    return parser


def _stage(given: argparse.Namespace) -> None:
    if not given.user:
        raise KitError("Give your Kaggle user name with --user, or in KAGGLE_USERNAME.")
    options = {name: getattr(given, name) for name in ("slug", "after", "attach", "gpu", "internet")}
    # `kitlib.kaggle` loads on first use. It imports torch, which would cost `predict` seconds.
    kernel = kitlib.kaggle.stage(given.notebook, dict(given.parameters), given.user, **options)
    if given.publish:
        kitlib.kaggle.publish(kernel)
    else:
        print(kernel)


def main(arguments: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "init":
            init(given.folder)
        elif given.command == "demo":
            demo(given.work, given.data, given.noise, given.minutes)
        elif given.command == "check":
            print(kitlib.check(kitlib.read_competition(given.data) if given.data else None, given.recipe).to_string())
        elif given.command == "predict":
            options = (given.threshold, given.thresholds, given.merge, given.overwrite)
            print(survey(given.bundle, given.paths, given.output.expanduser(), *options))
        else:
            _stage(given)
    except (KitError, OSError) as error:
        sys.exit(f"kitlib: {error}")
