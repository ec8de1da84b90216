"""From any notebook and its parameters to a folder for `kaggle kernels push`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from kitlib import workspace
from kitlib.base.errors import KitError, check_choice
from kitlib.competition.editions import EDITIONS, Edition
from kitlib.competition.reader import read_competition
from kitlib.files.notebooks import defaults, parameter_cells, read_notebook
from kitlib.files.parameters import INJECTED, convert
from kitlib.files.storage import StrPath, fingerprint
from kitlib.kaggle import datasets
from kitlib.kaggle.inputs import Inputs
from kitlib.kaggle.kernels import INFERENCE, Kernel, describe, find_project
from kitlib.recipes import Recipe, apply_variation, get_recipe
from kitlib.training.sweep import check_variation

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
    gpu : by default on for notebooks that train: those that take `recipe` and `max_minutes`, and the check.
    internet : if on, pretrained weights are downloaded there rather than attached.
    """
    path, project = Path(path).expanduser(), find_project(Path.cwd())
    notebook, staged = read_notebook(path), project / "work" / "staged"
    known = defaults(notebook)
    for name in parameters:
        check_choice("parameter", name, known)
    for reference in (*after, *attach):
        if not re.fullmatch(r"[\w-]+/[\w-]+", reference, re.ASCII):
            raise KitError(f"{reference!r} is not the owner/slug of something on Kaggle.")
    values = known | {name: convert(name, value, known[name]) for name, value in parameters.items()}
    inputs = Inputs(staged, user, list(after), list(attach), internet)
    work = Path(values.get("work_dir") or project / "work").expanduser()
    if values.get("work_dir") and not work.is_relative_to("/kaggle"):  # what is in it may travel; its path does not
        if not work.is_dir():
            raise KitError(f"{work} does not exist. Leave work_dir empty: on Kaggle it is /kaggle/working.")
        values["work_dir"] = ""
    if "data_dir" in values:
        values["data_dir"] = values["data_dir"] or (values.get("edition") or {}).get("slug", Edition.slug)
    trains = {"recipe", "max_minutes"} <= set(values)
    if trains and any("affordable_runs(" in cell.source for cell in notebook.cells):
        values["variations"] = _affordable_variations(values)
    elif trains and {"variations", "notebook"} <= set(values):
        values["variations"] = _checked_variations(values)
    recipes = recipes_to_start(values) if trains else []
    changed = {name: value for name, value in _send(values, inputs, work, trains).items() if value != known[name]}
    attached = [*inputs.kernels, *inputs.datasets, *(dataset.id for dataset in inputs.uploads)]
    label = re.sub(r"[^a-z0-9]+", "-", f"kitlib-{values.get('name') or path.stem}".lower())[:43].rstrip("-")
    slug = datasets.check_slug(slug or f"{label}-{fingerprint(repr([changed, attached]))[:6]}")
    if f"{user}/{slug}" in inputs.kernels:
        raise KitError(f"{user}/{slug} would replace the output that it continues from. Give it another slug.")
    inputs.add_pretrained([] if internet else recipes)
    uploads = datasets.runtime(project, user) + inputs.uploads

    if changed:
        source = INJECTED + "\n".join(f"{name} = {value!r}" for name, value in changed.items())
        cell = nbformat.v4.new_code_cell(source, metadata={"tags": ["injected-parameters"]})
        notebook.cells.insert(parameter_cells(notebook)[-1] + 1, cell)
    model = read_notebook(workspace.templates() / INFERENCE)
    if not any("kitlib_setup.py" in cell.source for cell in notebook.cells):
        notebook.cells.insert(0, next(cell for cell in model.cells if "kitlib_setup.py" in cell.source))
    notebook.metadata.kernelspec = model.metadata.kernelspec  # a local kernel's name means nothing there
    notebook.nbformat_minor = model.nbformat_minor
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
    code_file = staged / slug / "notebook.ipynb"
    code_file.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, code_file)
    sources = {
        "dataset_sources": [dataset.id for dataset in uploads] + inputs.datasets,
        "kernel_sources": inputs.kernels,
        "model_sources": list(dict.fromkeys(inputs.models)),
        "competition_sources": list(dict.fromkeys(inputs.competitions)),
    }
    if gpu is None:
        gpu = trains or any("kitlib.check(" in cell.source for cell in notebook.cells)
    return Kernel(code_file.parent, describe(code_file, user, slug, gpu, internet, sources), uploads)


def _send(values: dict[str, Any], inputs: Inputs, work: Path, trains: bool) -> dict[str, Any]:
    """The parameters for Kaggle. What they name joins `inputs`, and what the notebook would take from `work`."""
    recipes = recipes_to_start(values | {"weights": ""}) if "pseudo_labels" in values else []
    if recipes and not (inputs.kernels or inputs.datasets or values["teacher"]):  # else they may come from there
        local = {
            "pseudo_labels": workspace.pseudo_labels_for(work / "runs" / (values["name"] or "-"), work),
            "strong_labels": work / "presence/strong_labels.csv",
        }
        used = {"pseudo_labels": recipes[0].pseudo_share, "strong_labels": recipes[0].presence_guided}
        values = values | {
            name: str(path) for name, path in local.items() if used[name] and not values[name] and path.exists()
        }
    values = inputs.translate("", values)
    if values.get("teachers") == [] and not (values.get("outside") or inputs.kernels or inputs.datasets):
        inputs.teachers.append("blend")  # the default of 04_pseudo_label and 09_noisy_student
    inputs.add_teachers(work, made_there=[*(values.get("variations") or ()), *(values.get("outside") or ())])
    if values.get("run_dirs"):  # then only these are searched
        values["run_dirs"] += [dataset.id for dataset in inputs.uploads if "-teachers-" in dataset.folder.name]
    if trains and (work / "folds.csv").exists():
        inputs.upload("folds", {"folds.csv": work / "folds.csv"})
    return values


def _affordable_variations(values: dict[str, Any]) -> dict[str, Any]:
    """Those of the quickstart's members that it can have time for. The others' weights need not travel."""
    sizes = {EDITIONS[year].slug: size for year, size in _RECORDINGS.items()}
    data = Path(values["data_dir"]).expanduser()
    recordings = len(read_competition(data).recordings) if data.is_dir() else sizes.get(values["data_dir"], 0)
    affordable = workspace.affordable_runs(min(values["max_minutes"] or 10, workspace.SESSION_MINUTES), recordings)
    return dict(list(values["variations"].items())[: max(1, affordable)])


def _checked_variations(values: dict[str, Any]) -> dict[str, Any]:
    """A sweep's, held against its training notebook if that is at hand."""
    trainer = Path(values["notebook"] or workspace.templates() / "notebooks" / "03_train.ipynb")
    if not trainer.is_file():
        return values["variations"]
    known = defaults(read_notebook(trainer))
    return {name: check_variation(name, variation, known) for name, variation in values["variations"].items()}


def recipes_to_start(parameters: dict[str, Any]) -> list[Recipe]:
    """The recipes of a training notebook's runs, other than those that start from `weights`. All are checked."""
    recipes = []
    for variation in (parameters.get("variations") or {"": {}}).values():
        run = apply_variation(parameters, variation)
        recipe = get_recipe(run["recipe"] or "cpu", **run["overrides"])
        recipes += [] if run.get("weights") else [recipe]
    return recipes
