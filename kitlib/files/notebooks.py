"""Reading a notebook and its parameters, without running it."""

from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from kitlib.base.errors import KitError
from kitlib.files.parameters import assignments


def read_notebook(path: Path) -> NotebookNode:
    """A notebook without its outputs, which may hold players of training audio."""
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise KitError(f"{path} cannot be read as a notebook: {error}") from error
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def parameter_cells(notebook: NotebookNode) -> list[int]:
    tags = {"parameters", "injected-parameters"}
    return [index for index, cell in enumerate(notebook.cells) if tags & set(cell.metadata.get("tags", []))]


def defaults(notebook: NotebookNode) -> dict[str, Any]:
    """Each parameter's value; None where it is computed."""
    try:
        return assignments("\n".join(notebook.cells[index].source for index in parameter_cells(notebook)))
    except SyntaxError as error:
        raise KitError(f"The notebook's parameters cell is not plain Python: {error}") from error
