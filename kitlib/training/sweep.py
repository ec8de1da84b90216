"""A sweep: the training notebook, once for each variation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import papermill

from kitlib.base.errors import KitError, check_choice
from kitlib.files.notebooks import defaults, read_notebook
from kitlib.files.storage import StrPath, plain_name
from kitlib.inference.run import Run
from kitlib.recipes import Recipe, apply_variation, get_recipe


def sweep(notebook: StrPath, variations: Mapping[str, dict[str, Any]], work_dir: Path, **shared: Any) -> pd.DataFrame:
    """Train a run per variation through papermill, and keep the executed notebooks in `work_dir/sweep`.

    A variation is a run's name with parameters of the notebook, recipe settings, or both. A finished run is not
    trained again, and a failure costs only its own run: all failures are raised at the end.
    """
    known, jobs = defaults(read_notebook(Path(notebook))), {}
    for name, variation in variations.items():  # all are checked before the first starts
        for key in variation:
            check_choice("parameter or setting", key, [*known, *Recipe.names()])
        parameters = apply_variation(shared, variation)
        get_recipe(parameters["recipe"], **parameters["overrides"])
        jobs[plain_name(name, "run")] = parameters | {"name": name, "work_dir": str(work_dir)}
    (work_dir / "sweep").mkdir(parents=True, exist_ok=True)
    failures = []
    for name, parameters in jobs.items():
        print(f"Run {name}", flush=True)
        try:
            papermill.execute_notebook(notebook, work_dir / "sweep" / f"{name}.ipynb", parameters, progress_bar=False)
        except (papermill.PapermillExecutionError, RuntimeError) as error:  # the latter if the kernel died
            failures.append(f"{name}: {getattr(error, 'evalue', error)}")
    if failures:
        raise KitError(
            "\n- ".join([f"{len(failures)} of {len(jobs)} runs failed; see {work_dir / 'sweep'}.", *failures])
        )
    infos = {name: Run.open(work_dir / "runs" / name).info for name in jobs}
    return pd.DataFrame.from_dict(infos, orient="index")[["state", "fold", "seed", "steps", "train_seconds"]]
