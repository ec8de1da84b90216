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
    jobs = plan_sweep(notebook, variations, shared)
    executed = work_dir / "sweep"
    executed.mkdir(parents=True, exist_ok=True)
    rows: dict[str, Any] = {}
    for name, parameters in jobs.items():
        print(f"Training {name} with {notebook}", flush=True)
        parameters |= {"name": name, "work_dir": str(work_dir)}
        try:
            papermill.execute_notebook(notebook, executed / f"{name}.ipynb", parameters, progress_bar=False)
            rows[name] = Run.open(work_dir / "runs" / name).info
        except (papermill.PapermillExecutionError, RuntimeError) as error:  # the latter if the kernel died
            rows[name] = {"state": "failed", "error": str(getattr(error, "evalue", error))}
    columns = ["state", "fold", "seed", "steps", "train_seconds"]
    if failures := [f"{name}: {row['error']}" for name, row in rows.items() if "error" in row]:
        report = "\n- ".join([f"{len(failures)} of {len(jobs)} runs failed; see {executed}.", *failures])
        if len(failures) == len(jobs) or not mounts.on_kaggle():
            raise KitError(report)
        print(report, file=sys.stderr)
        columns.append("error")
    return pd.DataFrame(list(rows.values()), list(rows), columns)


def plan_sweep(
    notebook: StrPath, variations: Mapping[str, dict[str, Any]], shared: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """The notebook's parameters for each run. All are checked before the first starts."""
    known = defaults(read_notebook(Path(notebook)))
    # A notebook need not have a parameter that is not in use.
    shared = {key: value for key, value in shared.items() if value or key in known}
    jobs = {}
    for name, variation in variations.items():
        parameters = apply_variation(shared, check_variation(name, variation, known))
        recipe_of(known | parameters)
        jobs[plain_name(name, "run")] = parameters
    return jobs


def check_variation(name: str, variation: object, known: dict[str, Any]) -> dict[str, Any]:
    """A variation, with the types that the training notebook's `known` parameters have."""
    changes = convert(f"The variation {name!r}", variation, {})
    for key in changes:
        check_choice("parameter or setting", key, [*known, *Recipe.names()])
    return {key: convert(key, value, known[key]) if key in known else value for key, value in changes.items()}


def recipe_of(parameters: dict[str, Any]) -> Recipe:
    """What the parameters `recipe` and `overrides` come to. An empty `recipe` is that of a real competition."""
    recipe = parameters["recipe"] or "cpu"
    return (get_recipe(recipe) if isinstance(recipe, str) else recipe).replace(**parameters["overrides"])
