"""Reading a notebook and its parameters, without running it."""

import ast
import contextlib
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from kitlib.base.errors import KitError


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
    values: dict[str, Any] = {}
    try:
        statements = ast.parse("\n".join(notebook.cells[index].source for index in parameter_cells(notebook))).body
    except SyntaxError as error:
        raise KitError(f"The notebook's parameters cell is not plain Python: {error}") from error
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values[name] = None
                with contextlib.suppress(ValueError):
                    values[name] = ast.literal_eval(value)
    return values
