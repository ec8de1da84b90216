"""From any notebook and its parameters to a folder for `kaggle kernels push`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from kitlib import workspace
from kitlib.base.errors import KitError, check_choice
from kitlib.competition.editions import Edition
from kitlib.files.notebooks import defaults, parameter_cells, read_notebook
from kitlib.files.parameters import INJECTED, convert
from kitlib.files.storage import StrPath, fingerprint
from kitlib.kaggle import datasets
from kitlib.kaggle.inputs import Inputs, recipes_to_start
from kitlib.kaggle.kernels import INFERENCE, Kernel, describe, find_project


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
    trains = {"recipe", "max_minutes"} <= set(values)
    recipes, inputs = recipes_to_start(values) if trains else [], Inputs(staged, user, list(after), list(attach))
    if "data_dir" in values:
        values["data_dir"] = values["data_dir"] or (values.get("edition") or {}).get("slug", Edition.slug)
    changed = {name: value for name, value in inputs.translate("", values).items() if value != known[name]}
    label = re.sub(r"[^a-z0-9]+", "-", f"kitlib-{values.get('name') or path.stem}".lower())[:43].rstrip("-")
    slug = datasets.check_slug(slug or f"{label}-{fingerprint(repr([changed, inputs.kernels, inputs.datasets]))[:6]}")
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
        "competition_sources": list(dict.fromkeys(inputs.competitions)),
    }
    gpu = trains if gpu is None else gpu
    return Kernel(code_file.parent, describe(code_file, user, slug, gpu, internet, sources), uploads)
