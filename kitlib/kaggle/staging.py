"""From any notebook and its parameters to a folder for `kaggle kernels push`."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.competition.editions import EDITIONS, Edition
from kitlib.competition.reader import read_competition
from kitlib.experiments.quickstart import affordable_variations, default_choices
from kitlib.experiments.rounds import plan_rounds
from kitlib.experiments.sweep import check_variation, recipe_of
from kitlib.files.notebooks import defaults, note_project, parameter_cells, read_notebook, tagged
from kitlib.files.parameters import INJECTED, convert_all
from kitlib.files.storage import StrPath, fingerprint
from kitlib.kaggle import datasets
from kitlib.kaggle.inputs import Inputs
from kitlib.kaggle.kernels import INFERENCE, Kernel, describe, find_project
from kitlib.recipes import Recipe, apply_variation

# The training recordings of each edition, rounded down.
_RECORDINGS = {2021: 62_000, 2022: 14_000, 2023: 16_000, 2024: 24_000, 2025: 28_000, 2026: 35_000}


def stage(
    path: StrPath,
    parameters: dict[str, Any],
    user: str,
    *,
    slug: str = "",
    after: Sequence[str] = (),
    attach: Sequence[str] = (),
    gpu: bool | None = None,
    internet: bool = False,
) -> Kernel:
    """Stage a notebook in work/staged/ of the project that we are in. Sends nothing.

    Parameters
    ----------
    slug : the kernel's; by default one that differs whenever the parameters or the inputs do.
    after, attach : `owner/slug` of notebooks whose output to attach, and of datasets.
    gpu : by default on for notebooks that train: those that take `recipe` and `max_minutes`.
    internet : if on, pretrained weights are downloaded there rather than attached.

    Under `kitlib` in its metadata, a notebook may declare `gpu` and `variations_as_time_allows`.
    """
    path = Path(path).expanduser()
    project = find_project(Path.cwd())
    notebook = read_notebook(path)
    declared = notebook.metadata.get("kitlib", {})
    known = defaults(notebook)
    values = known | convert_all(parameters, known)
    if values.get("library"):
        raise KitError("A staged notebook runs with the kitlib that staged it. Leave `library` empty.")
    edition = values.get("edition") or {}
    inputs = Inputs(project / "work" / "staged", user, list(after), list(attach), internet, edition)
    work = Path(values.get("work_dir") or project / "work").expanduser()
    if values.get("work_dir") and not work.is_relative_to("/kaggle"):  # what is in it may travel; its path does not
        if not work.is_dir():
            raise KitError(f"{work} does not exist. Leave work_dir empty: on Kaggle it is /kaggle/working.")
        values["work_dir"] = ""
    if "data_dir" in values:
        values["data_dir"] = values["data_dir"] or edition.get("slug", f"birdclef-{edition.get('year', Edition.year)}")
    for name in ("variations", "rounds"):
        if "notebook" in values and values.get(name, "") is None:
            raise KitError(f"{path} computes its {name}, so what they need is not known. Write them out, or use -p.")
    trains = {"recipe", "max_minutes"} <= set(values)
    gpu = declared.get("gpu", trains) if gpu is None else gpu
    if declared.get("variations_as_time_allows"):
        values |= _quickstart_choices(values, edition, gpu)
    recipes = _prepare_training(values, path, inputs, work) if trains else []
    changed = {name: value for name, value in _send(values, inputs, work).items() if value != known[name]}

    attached = [*inputs.kernels, *inputs.datasets, *(dataset.id for dataset in inputs.uploads)]
    label = re.sub(r"[^a-z0-9]+", "-", f"kitlib-{values.get('name') or path.stem}".lower())[:43].rstrip("-")
    slug = datasets.check_slug(slug or f"{label}-{fingerprint(repr([changed, attached]))[:6]}")
    if f"{user}/{slug}" in inputs.kernels:
        raise KitError(f"{user}/{slug} would replace the output that it continues from. Give it another slug.")
    if not internet:
        inputs.add_pretrained(recipes)
    uploads = datasets.runtime(project, user)
    if gpu and (values.get("outside") or inputs.teachers or inputs.kernels or inputs.datasets or inputs.models):
        uploads.append(datasets.gpu_wheels(project, user))  # any of those may bring an outside model
    uploads += inputs.uploads

    if changed:
        cell = new_code_cell(INJECTED + _assignments(changed), metadata={"tags": ["injected-parameters"]})
        notebook.cells.insert(notebook.cells.index(parameter_cells(notebook)[-1]) + 1, cell)
    # Where the notebook has a set-up cell too, that one finds nothing to do.
    notebook.cells[:0] = tagged(read_notebook(workspace.templates() / INFERENCE), "setup")
    code_file = _write(notebook, inputs.parent / slug / "notebook.ipynb")
    sources = {
        "dataset_sources": [dataset.id for dataset in uploads] + inputs.datasets,
        "kernel_sources": inputs.kernels,
        "model_sources": list(dict.fromkeys(inputs.models)),
        "competition_sources": list(dict.fromkeys(inputs.competitions)),
    }
    return Kernel(code_file.parent, describe(code_file, user, slug, gpu, internet, sources), uploads)


def _assignments(values: dict[str, Any]) -> str:
    return "\n".join(f"{name} = {value!r}" for name, value in values.items())


def _write(notebook: NotebookNode, path: Path) -> Path:
    """Write a notebook without what only this machine has: its kernel's name and its project's folder."""
    note_project(notebook, "")
    notebook.metadata.kernelspec = {"display_name": "Python 3", "language": "python", "name": "python3"}
    notebook.nbformat_minor = nbformat.v4.nbformat_minor
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return path


def _send(values: dict[str, Any], inputs: Inputs, work: Path) -> dict[str, Any]:
    """The parameters for Kaggle. What they name joins `inputs`."""
    values = inputs.translate("", values)
    if values.get("teachers") == [] and not (values.get("outside") or inputs.kernels or inputs.datasets):
        inputs.teachers.append("blend")  # the default of 04_pseudo_label and 09_noisy_student
    inputs.add_teachers(work, made_there=[*(values.get("variations") or ()), *(values.get("outside") or ())])
    if values.get("run_dirs"):  # then only these are searched
        values["run_dirs"] += [dataset.id for dataset in inputs.uploads if "-teachers-" in dataset.folder.name]
    return values


def _prepare_training(values: dict[str, Any], path: Path, inputs: Inputs, work: Path) -> list[Recipe]:
    """Check a notebook's runs, and add to `values` and `inputs` what they would find by themselves here.

    Returns the recipes of those that do not start from `weights`.
    """
    may_come_from_there = bool(inputs.kernels or inputs.datasets)
    if (work / "folds.csv").exists():
        inputs.upload("folds", {"folds.csv": work / "folds.csv"})
    known = _send_training_notebook(values, path, inputs, work) if "notebook" in values else {}
    if {"rounds", "name", "notebook"} <= set(values):
        plan = plan_rounds(values["rounds"], values["name"], values)
        inputs.settled.update(plan)  # a round's `weights` may name an earlier one
        variations = {member: this.variation for member, this in plan.items()}
    else:
        variations = values.get("variations") or {}
    if known:
        variations = {name: check_variation(name, variation, known) for name, variation in variations.items()}
    if "variations" in values:
        values["variations"] = variations
    recipes = []
    # Labels go into a run's own `changes`. Those of a round are not sent on: it makes its labels there.
    for name, changes in (variations or {values.get("name") or "-": values}).items():
        run = apply_variation(known | values, changes)
        recipe = recipe_of(run)
        if not (may_come_from_there or run.get("teacher")):
            changes.update(_local_labels(run, recipe, work / "runs" / name, work))
        if not run.get("weights"):
            recipes.append(recipe)
    return recipes


def _local_labels(run: dict[str, Any], recipe: Recipe, folder: Path, work: Path) -> dict[str, str]:
    """The labels in `work` that a run needs, and whose parameters are empty."""
    needed = {}
    if recipe.pseudo_share:
        needed["pseudo_labels"] = workspace.pseudo_labels_for(folder, work)
    if recipe.presence_guided:
        needed["strong_labels"] = work / "presence" / "strong_labels.csv"
    return {name: str(path) for name, path in needed.items() if run.get(name) == "" and path.exists()}


def _send_training_notebook(values: dict[str, Any], path: Path, inputs: Inputs, work: Path) -> dict[str, Any]:
    """Send the notebook that trains for a sweep or for rounds, with what its own parameters name.

    Returns its parameters; none if it is on Kaggle already.
    """
    beside = path.with_name(workspace.TRAINING_NOTEBOOK)
    source = workspace.training_notebook(values["notebook"] or (beside if beside.is_file() else ""), work)
    if not source.is_file():
        return {}
    print(f"# It trains with {source}.")
    notebook = read_notebook(source)
    known = defaults(notebook)
    kept = {name: value for name, value in known.items() if name not in values}
    if changed := {name: value for name, value in inputs.translate("", kept).items() if value != kept[name]}:
        parameter_cells(notebook)[0].source += "\n" + _assignments(changed)
    with tempfile.TemporaryDirectory() as scratch:
        copy = _write(notebook, Path(scratch, workspace.TRAINING_NOTEBOOK))
        values["notebook"] = f"{inputs.upload('notebook', {copy.name: copy})}/{copy.name}"
    inputs.settled.add(values["notebook"])
    return known


def _quickstart_choices(values: dict[str, Any], edition: dict[str, Any], gpu: bool) -> dict[str, Any]:
    """The recipe that it will take there, and the members that it can have time for. Only their weights travel."""
    sizes = {EDITIONS[year].slug: size for year, size in _RECORDINGS.items()}
    data = Path(values["data_dir"]).expanduser()
    recordings = (
        len(read_competition(data, **edition).recordings) if data.is_dir() else sizes.get(values["data_dir"], 0)
    )
    recipe, minutes = default_choices(synthetic=False, has_gpu=gpu)
    minutes = min(values["max_minutes"] or minutes, workspace.SESSION_MINUTES)
    variations = affordable_variations(values["variations"], minutes, recordings)
    return {"recipe": values["recipe"] or recipe, "variations": variations}
