"""experiments.csv: a row per run and per bundle. The user's columns, and rows, are never changed."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base.errors import KitError
from kitlib.files.storage import StrPath, lock
from kitlib.files.tables import as_text, read_table, update_table
from kitlib.inference.bundle import Bundle
from kitlib.inference.run import Run
from kitlib.recipes import nearest_recipe

_COLUMNS = [
    *("name", "leaderboard", "note", "local_score", "cmap", "scored_on", "focal_auc", "member", "fold", "seed"),
    *("state", "steps", "parent", "teacher", "changes", "id"),
]


def log_experiments(
    work_dir: StrPath, runs: Sequence[Run] = (), scores: pd.DataFrame | None = None, bundle: Bundle | None = None
) -> pd.DataFrame:
    """Add or update the rows of `runs`, with their `scores` from `run_table`, and of a `bundle`. Returns the table."""
    path = Path(work_dir, "experiments.csv").expanduser()
    rows = [_run_row(run, scores) for run in runs] + ([_bundle_row(bundle)] if bundle else [])
    with lock(path):
        try:
            table = read_table(path, ["name", "id"], keep_case=True, whole=True) if path.exists() else pd.DataFrame()
        except KitError as error:  # the work that was to be logged is done, and must not fail for this
            print(f"Nothing is added to the experiments: {error}", file=sys.stderr)
            return pd.DataFrame(columns=_COLUMNS)
        named = table.rename(columns=lambda name: key if (key := name.lower().replace(" ", "_")) in _COLUMNS else name)
        columns = list(dict.fromkeys([*named.columns, *_COLUMNS]))
        stored = named.to_dict("records")
        by_id = {row["id"]: row for row in stored}
        for row in rows:
            if row["id"] not in by_id:
                stored.append(by_id.setdefault(row["id"], {}))
            by_id[row["id"]].update({name: _cell(value) for name, value in row.items() if not pd.isna(value)})
        updated = pd.DataFrame(stored, columns=columns, dtype=object).fillna("")
        update_table(updated, path, table.attrs)
    return updated


def _cell(value: object) -> object:
    return as_text(f"{value:.4f}" if isinstance(value, float) else str(value))


def _run_row(run: Run, scores: pd.DataFrame | None) -> dict[str, Any]:
    info = run.info
    scored = dict(scores.loc[run.name]) if scores is not None else {}
    return {name: info.get(name) for name in ("member", "fold", "seed", "state", "steps", "parent")} | {
        "name": run.name,
        "id": f"{run.name}@{info['identity'][:8]}",  # a name that is used again gets a row of its own
        "teacher": ", ".join(info["teachers"]),
        "changes": _changes(info["recipe"]) if info["recipe"] else "outside model",
        "focal_auc": info["history"][-1]["validation_auc"] if info["history"] else None,
        "local_score": scored.get("AUC"),
        "cmap": scored.get("cmAP"),
        "scored_on": scored.get("scored on"),
    }


def _changes(settings: dict[str, Any]) -> str:
    """The nearest named recipe, and what differs from it."""
    name, changes = nearest_recipe(settings)
    return ", ".join([name, *(f"{key}={value}" for key, value in changes.items())])


def _bundle_row(bundle: Bundle) -> dict[str, Any]:
    blend = bundle.blend
    name = f"bundle-{bundle.name}"
    weights = (f"{member.name}: {weight:g}" for member, weight in zip(blend.members, blend.stages[-1].weights))
    scores = {"local_score": blend.report.get("score"), "scored_on": blend.report.get("scored_on")}
    return {"name": name, "id": name, "member": ", ".join(weights)} | scores
