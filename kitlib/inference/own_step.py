"""A user's own post-processing: a function from a table of scores to a new one. A bundle never holds its source."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition.editions import Edition
from kitlib.competition.names import parse_soundscape_name
from kitlib.competition.submission import Form
from kitlib.files.storage import StrPath

OwnStep = Callable[[pd.DataFrame], pd.DataFrame]


def window_table(
    values: np.ndarray, files: Iterable[StrPath], counts: Iterable[int], edition: Edition, classes: list[str]
) -> pd.DataFrame:
    """(windows, classes) values, of files with `counts` windows, after the columns `row_id`, `file`, `site`, `hour`."""
    form = Form(edition.replace(form="columns") if edition.form == "pairs" else edition, classes, classes)
    places = {path: parse_soundscape_name(path.name) for path in map(Path, files)}
    rows = [
        (row, path.name, site, hour)
        for (path, (site, _, hour)), count in zip(places.items(), counts)
        for row in form.row_ids(path, count)
    ]
    table = pd.DataFrame(rows, columns=["row_id", "file", "site", "hour"])
    if table["row_id"].duplicated().any():  # a folder per species may have rec1.wav in each
        table["row_id"] = np.repeat([f"{path.parent}/" for path in places], list(counts)) + table["row_id"]
    return pd.concat([table, pd.DataFrame(values, columns=classes, dtype=float)], axis=1)


def apply_step(step: OwnStep, table: pd.DataFrame, classes: list[str]) -> np.ndarray:
    """The (windows, classes) values that `step` makes of a `window_table`, in that table's order."""
    try:
        result = step(table.copy())
    except Exception as error:  # the user's code may raise anything
        raise KitError(f"postprocess failed: {error!r}. It must import what it needs inside itself.") from error
    if not isinstance(result, pd.DataFrame) or not {"row_id", *classes} <= set(result.columns):
        raise KitError("postprocess must return a table with `row_id` and a column for every class.")
    if len(result) != len(table) or set(result["row_id"]) != set(table["row_id"]):
        raise KitError("postprocess must return every row that it was given, once.")
    values = result.set_index("row_id").loc[table["row_id"], classes].to_numpy(float)
    if not np.isfinite(values).all():
        raise KitError("postprocess returned values that are not finite.")
    return values


def source_of(step: OwnStep | str) -> str:
    """Source that defines the function as `postprocess`. Text is taken to be that already."""
    if isinstance(step, str):
        return step.strip() + "\n"
    if not inspect.isfunction(step) or step.__name__ == "<lambda>":
        raise KitError("postprocess must be a plain function, written with def.")
    source = textwrap.dedent(inspect.getsource(step)).strip()
    return source + f"\n\n\npostprocess = {step.__name__}" * (step.__name__ != "postprocess") + "\n"


def from_source(source: str) -> OwnStep:
    """The function as the inference notebook will have it: without the names of the notebook that defined it."""
    namespace: dict = {}
    try:
        exec(source, namespace)
        return namespace["postprocess"]
    except (SyntaxError, NameError, KeyError) as error:
        raise KitError(f"The source of postprocess must define that function by itself: {error!r}") from error
