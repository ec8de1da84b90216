"""A sweep: the training notebook, once for each variation."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import papermill

from kitlib.base.errors import KitError, check_choice
from kitlib.files import mounts
from kitlib.files.notebooks import defaults, read_notebook
from kitlib.files.parameters import convert
from kitlib.files.storage import StrPath, plain_name
from kitlib.inference.run import Run
from kitlib.recipes import Recipe, apply_variation, get_recipe


def sweep(notebook: StrPath, variations: Mapping[str, dict[str, Any]], work_dir: Path, **shared: Any) -> pd.DataFrame:
    """Train a run per variation through papermill, and keep the executed notebooks in `work_dir/sweep`.

    A variation is a run's name with parameters of the notebook, recipe settings, or both. A finished run is not
    trained again, and a failure costs only its own run. Failures are raised at the end, except on Kaggle, which
    would withhold the finished runs of a failed notebook: there they are printed, and are in the returned table.
    """
    known, jobs = defaults(read_notebook(Path(notebook))), {}
    for name, variation in variations.items():  # all are checked before the first starts
        parameters = apply_variation(shared, check_variation(name, variation, known))
        get_recipe(parameters["recipe"], **parameters["overrides"])
        jobs[plain_name(name, "run")] = parameters | {"name": str(name), "work_dir": str(work_dir)}
    (work_dir / "sweep").mkdir(parents=True, exist_ok=True)
    infos, failures = {}, []
    for name, parameters in jobs.items():
        print(f"Run {name}", flush=True)
        try:
            papermill.execute_notebook(notebook, work_dir / "sweep" / f"{name}.ipynb", parameters, progress_bar=False)
            infos[name] = Run.open(work_dir / "runs" / name).info
        except (papermill.PapermillExecutionError, RuntimeError) as error:  # the latter if the kernel died
            infos[name] = {"state": "failed", "error": str(getattr(error, "evalue", error))}
            failures.append(f"{name}: {infos[name]['error']}")
    if failures:
        report = "\n- ".join([f"{len(failures)} of {len(jobs)} runs failed; see {work_dir / 'sweep'}.", *failures])
        if len(failures) == len(jobs) or not mounts.on_kaggle():
            raise KitError(report)
        print(report, file=sys.stderr)
    columns = ["state", "fold", "seed", "steps", "train_seconds"] + ["error"] * bool(failures)
    return pd.DataFrame(list(infos.values()), list(infos), columns)


def check_variation(name: str, variation: object, known: dict[str, Any]) -> dict[str, Any]:
    """A variation, with the types that the training notebook's `known` parameters have."""
    changes = convert(f"The variation {name!r}", variation, {})
    for key in changes:
        check_choice("parameter or setting", key, [*known, *Recipe.names()])
    return {key: convert(key, value, known[key]) if key in known else value for key, value in changes.items()}
