"""Reading a notebook and its parameters, and running it."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from traitlets.config import Config

from kitlib.base.errors import KitError
from kitlib.files.parameters import assignments
from kitlib.files.storage import StrPath

_LONGEST_SOCKET_FOLDER = 90  # bytes: a socket's whole path may have about 100


def read_notebook(path: Path) -> NotebookNode:
    """A notebook without its outputs, which may hold players of training audio."""
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise KitError(f"{path} cannot be read as a notebook: {error}") from error
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def tagged(notebook: NotebookNode, *tags: str) -> list[NotebookNode]:
    """The cells that have any of these tags."""
    return [cell for cell in notebook.cells if set(tags) & set(cell.metadata.get("tags", []))]


def parameter_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return tagged(notebook, "parameters", "injected-parameters")


def note_project(notebook: NotebookNode, project: str) -> None:
    """Tell a notebook where its project is, if it has a cell for that."""
    for cell in tagged(notebook, "project"):
        cell.source = f"project = {json.dumps(project, ensure_ascii=False)}  # where `kitlib init` put this notebook"


def defaults(notebook: NotebookNode) -> dict[str, Any]:
    """Each parameter's value; None where it is computed."""
    try:
        return assignments("\n".join(cell.source for cell in parameter_cells(notebook)))
    except SyntaxError as error:
        raise KitError(f"The notebook's parameters cell is not plain Python: {error}") from error


def execute(notebook: StrPath, executed: Path, parameters: dict[str, Any], shows_output: bool = False) -> None:
    """Run a notebook through papermill, and keep the `executed` copy. A cell's error is raised as a `KitError`."""
    import papermill  # which most commands need not wait for

    streams = {"stdout_file": sys.stdout, "stderr_file": sys.stderr} if shows_output else {}
    # By default the kernel is reached over unencrypted TCP, and ipykernel warns of that.
    with tempfile.TemporaryDirectory() as sockets:
        has_sockets = os.name == "posix" and len(os.fsencode(sockets)) <= _LONGEST_SOCKET_FOLDER
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"} if has_sockets else {})
        try:
            papermill.execute_notebook(notebook, executed, parameters, progress_bar=False, config=config, **streams)
        except papermill.PapermillExecutionError as error:
            raise KitError(f"{error.evalue} ({error.ename} in {executed})") from error
