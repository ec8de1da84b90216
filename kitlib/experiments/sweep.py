"""A sweep: the training notebook, once for each variation."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

import pandas as pd
from joblib.externals.loky import ProcessPoolExecutor

from kitlib.base.errors import KitError, check_choice
from kitlib.base.parallel import usable_cores
from kitlib.files import mounts
from kitlib.files.notebooks import defaults, execute, read_notebook
from kitlib.files.parameters import convert
from kitlib.files.storage import StrPath, plain_name
from kitlib.inference.run import Run, runs_in
from kitlib.recipes import Recipe, apply_variation, get_recipe
from kitlib.scoring.gpu import visible_gpus


def sweep(notebook: StrPath, variations: Mapping[str, dict[str, Any]], work_dir: Path, **shared: Any) -> pd.DataFrame:
    """Train a run per variation through papermill, and keep the executed notebooks in `work_dir/sweep`.

    A variation is a run's name with parameters of the notebook, recipe settings, or both. A finished run is not
    trained again, and a failure costs only its own run. Failures are raised at the end, except on Kaggle, which
    would withhold the finished runs of a failed notebook: there they are printed, and are in the returned table.

    With at least as many runs to train as GPUs, each GPU trains a run of its own, unless a run asks for
    several `processes`.
    """
    jobs = plan_sweep(notebook, variations, shared)
    executed = work_dir / "sweep"
    executed.mkdir(parents=True, exist_ok=True)
    train_run = functools.partial(_train_run, notebook, work_dir)
    if gpus := _gpus_to_share_out(notebook, jobs, work_dir):
        rows = _side_by_side(train_run, jobs, gpus, f"with {notebook}")
    else:
        rows = {}
        for name, parameters in jobs.items():
            print(f"Training {name} with {notebook}", flush=True)
            rows[name] = train_run(name, parameters)
    columns = ["state", "fold", "seed", "steps", "train_seconds"]
    if failures := [f"{name}: {row['error']}" for name, row in rows.items() if "error" in row]:
        report = "\n- ".join([f"{len(failures)} of {len(jobs)} runs failed; see {executed}.", *failures])
        if len(failures) == len(jobs) or not mounts.on_kaggle():
            raise KitError(report)
        print(report, file=sys.stderr)
        columns.append("error")
    return pd.DataFrame(list(rows.values()), list(rows), columns)


def _train_run(notebook: StrPath, work_dir: Path, name: str, parameters: dict[str, Any]) -> Mapping[str, Any]:
    """The run's row of the table."""
    parameters = parameters | {"name": name, "work_dir": str(work_dir)}
    try:
        execute(notebook, work_dir / "sweep" / f"{name}.ipynb", parameters)
        return Run.open(work_dir / "runs" / name).info
    except (KitError, RuntimeError) as error:  # the latter if the kernel died
        return {"state": "failed", "error": str(error)}


def _gpus_to_share_out(notebook: StrPath, jobs: dict[str, dict[str, Any]], work_dir: Path) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. None if the runs are better trained one after another."""
    known = defaults(read_notebook(Path(notebook)))
    runs = [known | parameters for parameters in jobs.values()]
    teachers = {str(run.get("teacher")) for run in runs}  # a member's name or a blend may stand for any run
    starts = {part for run in runs for part in Path(str(run.get("weights"))).parts}
    may_build_on_another = len(teachers) > 1 or not starts.isdisjoint(jobs)
    gpus = visible_gpus()
    if len(gpus) < 2 or may_build_on_another or any((run.get("processes") or 1) > 1 for run in runs):
        return []
    finished = {run.name for run in runs_in(work_dir) if run.info["state"] == "finished"}
    return gpus if len(gpus) <= len(jobs.keys() - finished) else []


def _side_by_side(
    train_run: Callable[..., Mapping[str, Any]], jobs: dict[str, dict[str, Any]], gpus: list[str], how: str
) -> dict[str, Mapping[str, Any]]:
    """Each run goes to the next free GPU. Its kernel inherits that GPU, and its share of the cores, from a process."""
    cores = dict.fromkeys(["LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS"], str(max(1, usable_cores() // len(gpus))))
    rows: dict[str, Future] = {}
    busy: dict[Future, str] = {}
    with contextlib.ExitStack() as stack:
        pools = {gpu: ProcessPoolExecutor(1, env=cores | {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in gpus}
        for pool in pools.values():
            stack.callback(pool.shutdown, kill_workers=True)  # so that an interrupt ends the runs too
        free = list(gpus)
        for name, parameters in jobs.items():
            if not free:
                free = [busy.pop(row) for row in wait(busy, return_when=FIRST_COMPLETED).done]
            gpu = free.pop(0)
            print(f"Training {name} {how} on GPU {gpu}", flush=True)
            rows[name] = pools[gpu].submit(train_run, name, parameters)
            busy[rows[name]] = gpu
        return {name: row.result() for name, row in rows.items()}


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
