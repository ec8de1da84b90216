"""A user's own post-processing: a function from a table of scores to a new one. A bundle never holds its source."""

import ctypes
import inspect
import os
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import Edition
from kitlib.competition.names import below_soundscapes, parse_soundscape_name
from kitlib.files.storage import StrPath

OwnStep = Callable[..., pd.DataFrame]  # (table) or (table, members)
ByMember = Mapping[str, np.ndarray]  # each one's own (windows, classes) values


def window_table(
    values: np.ndarray, files: Iterable[StrPath], counts: Iterable[int], edition: Edition, classes: list[str]
) -> pd.DataFrame:
    """(windows, classes) values, of files with `counts` windows, after the columns `row_id`, `file`, `site`, `hour`.

    A row is named by its file and its end, whatever the sample's form, so that a step sees the same ids in every run.
    """
    paths = list(files)
    names = [below_soundscapes(path, edition.soundscape_dir, edition.test_dir) for path in paths]
    places = [parse_soundscape_name(name) for name in names]
    if len(set(names)) < len(names):  # a folder per species may have rec1.wav in each
        top = os.path.commonpath(paths)
        names = [os.path.relpath(path, top).replace(os.sep, "/") for path in paths]
    stems = [PurePosixPath(name).stem for name in names]
    spellings = [stems, [str(PurePosixPath(name).with_suffix("")) for name in names]]
    if edition.form == "labels":  # 2021 leaves out the date
        spellings.insert(0, ["_".join(stem.split("_")[:2]) for stem in stems])
    unique = next((spelling for spelling in spellings if len(set(spelling)) == len(names)), names)
    rows = [
        (f"{stem}_{(window + 1) * edition.window_s:.10g}", name, site, hour)
        for stem, name, (site, _, hour), count in zip(unique, names, places, counts)
        for window in range(count)
    ]
    return _beside(pd.DataFrame(rows, columns=["row_id", "file", "site", "hour"]), values, classes)


def _beside(places: pd.DataFrame, values: np.ndarray, classes: list[str]) -> pd.DataFrame:
    return pd.concat([places, pd.DataFrame(values, columns=classes, dtype=float)], axis=1)


def apply_step(step: OwnStep, table: pd.DataFrame, classes: list[str], members: ByMember) -> np.ndarray:
    """The (windows, classes) values that `step` makes of a `window_table`, in that table's order.

    A step with a parameter `members` is also given such a table for each member, by name.
    """
    keywords = {}
    if "members" in inspect.signature(step).parameters:
        places = table.iloc[:, : -len(classes)]
        keywords["members"] = {name: _beside(places, values, classes) for name, values in members.items()}
    try:
        result = step(table.copy(), **keywords)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise KitError(f"postprocess failed: {error!r}. It must import what it needs inside itself.") from error
    if not isinstance(result, pd.DataFrame):
        raise KitError(f"postprocess must return a table, not {type(result).__name__}.")
    if wrong := [name for name in ("row_id", *classes) if list(result.columns).count(name) != 1]:
        raise KitError(f"postprocess must return `row_id` and a column for every class, once each: {listing(wrong)}.")
    row_ids = list(map(str, result["row_id"]))
    if sorted(row_ids) != sorted(table["row_id"]):
        raise KitError("postprocess must return every row that it was given, once.")
    scores = result[classes].set_axis(row_ids).infer_objects()
    if wrong := [name for name, dtype in scores.dtypes.items() if dtype.kind not in "biuf"]:
        raise KitError(f"postprocess must return numbers, but has text or other values for {listing(wrong)}.")
    values = scores.loc[table["row_id"]].to_numpy(float, na_value=np.nan)
    if not np.isfinite(values).all():
        raise KitError("postprocess returned values that are not finite.")
    return values


class TimedStep(threading.Thread):
    """`apply_step`, started in the background, so that it can be timed and given up on.

    It is a thread, since a function that a notebook defines cannot be sent to a process.
    """

    def __init__(self, step: OwnStep, table: pd.DataFrame, classes: list[str], members: ByMember) -> None:
        super().__init__(daemon=True)
        self.arguments = (step, table, classes, members)
        self.outcome: np.ndarray | BaseException | None = None
        self.seconds = 0.0  # until it has ended
        self.start()

    def run(self) -> None:
        began = time.monotonic()
        try:
            self.outcome = apply_step(*self.arguments)
        except BaseException as error:  # `values` raises it in the caller's thread
            self.outcome = error
        self.seconds = time.monotonic() - began

    def ends_within(self, seconds: float) -> bool:
        """Wait that long at most, and then stop the step."""
        self.join(seconds)
        if not self.is_alive():
            return True
        # A loop without end would go on taking turns with the code that writes the submission.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))
        return False

    def values(self, seconds: float) -> np.ndarray:
        """The step's result, if it has a usable one within `seconds`."""
        if not self.ends_within(seconds):
            raise KitError(f"postprocess did not end in the {seconds:.0f} s that it had.")
        if isinstance(self.outcome, np.ndarray):
            return self.outcome
        raise self.outcome if isinstance(self.outcome, KitError) else KitError(f"postprocess failed: {self.outcome!r}.")


def source_of(step: OwnStep | str) -> str:
    """Source that defines the function as `postprocess`. Text is taken to be that already."""
    if isinstance(step, str):
        return step.strip() + "\n"
    if not inspect.isfunction(step) or step.__name__ == "<lambda>":
        raise KitError("postprocess must be a plain function, written with def.")
    source = textwrap.dedent(inspect.getsource(step)).strip()
    if step.__name__ != "postprocess":
        source += f"\n\n\npostprocess = {step.__name__}"
    return source + "\n"


def from_source(source: str) -> OwnStep:
    """The function as the inference notebook will have it: without the names of the notebook that defined it."""
    namespace: dict = {}
    try:
        exec(source, namespace)
        return namespace["postprocess"]
    except (SyntaxError, NameError, KeyError) as error:
        raise KitError(f"The source of postprocess must define that function by itself: {error!r}") from error
