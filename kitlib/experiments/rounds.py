"""Noisy-student training: a sweep over the folds for each round, whose students teach the next."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kitlib.base.errors import KitError, listing
from kitlib.base.settings import Count, checked
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.experiments.inputs import has_network_of
from kitlib.experiments.own_parts import has_own_network
from kitlib.experiments.sweep import plan_sweep, recipe_of, sweep
from kitlib.experiments.train import train
from kitlib.files import mounts
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.recipes import Recipe, apply_variation
from kitlib.teachers.pseudo_labels import pseudo_label
from kitlib.workspace import run_folder

_PSEUDO_SHARE = 0.35
_LABELLING = set(inspect.signature(pseudo_label).parameters) - {"competition", "runs", "teachers", "work_dir"}
_DECIDED = {"name", "fold", "member", "pseudo_labels", "teacher", "work_dir"}


class Round(NamedTuple):
    labelling: dict[str, Any]  # keywords of `pseudo_label`
    variation: dict[str, Any]  # as in a sweep


def noisy_student(
    competition: Competition,
    recipe: str | Recipe,
    runs: Sequence[Run],
    teachers: Sequence[str] | Blend,
    work_dir: StrPath,
    *,
    rounds: int | Sequence[dict[str, Any]] = 2,
    name: str = "round",
    refit: bool = False,
    labelling: dict[str, Any] | None = None,
    notebook: StrPath = "",
    **options: Any,
) -> list[Run]:
    """Train the runs `<name><round>-<fold>`, on each of the teachers' folds. Each round is a member, `<name><round>`.

    Parameters
    ----------
    recipe : the students'. Without a `pseudo_share`, it gets one of 0.35, balanced, and the other shares make room.
    rounds : how many, or for each what differs: keywords of `pseudo_label`, `options`, `recipe` and its settings.
        A student starts from its fold's first teacher that has the same network, unless it is given `weights`.
        Those may be "" for none, or name an earlier round, such as "round1", for each fold's own run of that round.
    refit : also train each round on all the data, to ship in place of its folds.
    labelling : for `pseudo_label`, in all rounds.
    notebook : the training notebook, with your own parts. `recipe` is then a name. Without one, `train` is called.
    options : `overrides` of the recipe, and the notebook's other parameters or the keywords of `train`.

    What is finished is not done again, so the same call goes on after a kill.
    """
    work = Path(work_dir).expanduser().absolute()
    shared = options | {"recipe": recipe}
    plan = plan_rounds(rounds, name, shared)
    if notebook:
        if not isinstance(recipe, str):
            raise KitError("A notebook takes its recipe by name. Give the changes as `overrides`.")
        shared = {"data_dir": str(competition.folder)} | shared
        plan_sweep(notebook, {member: this.variation for member, this in plan.items()}, shared)  # finds mistakes now
    students: list[Run] = []
    for member, this in plan.items():
        labels = pseudo_label(competition, runs, teachers, work_dir=work, **(labelling or {}) | this.labelling)
        variation = this.variation | {"member": member, "pseudo_labels": str(labels.save(work / f"{member}-labels"))}
        folds: list[Fold] = [*(labels.folds or [0]), *(["all"] if refit else [])]
        variations = {}
        for fold in folds:
            if (start := variation.get("weights")) in plan:
                weights = {"weights": str(run_folder(f"{start}-{fold}", work))}
            else:
                its_teachers = [run for run in runs if run.name in labels.for_fold(fold).teachers]
                weights = _warm_start(its_teachers, apply_variation(shared, variation))
            variations[f"{member}-{fold}"] = variation | weights | {"fold": fold}
        try:
            runs = _train_all(competition, notebook, variations, work, shared)
        except KitError as error:
            if not (students and mounts.on_kaggle()):  # Kaggle would withhold the earlier rounds
                raise
            print(error, file=sys.stderr)
            break
        students += runs
        teachers = [member]
        print(*runs, sep="\n")
        if sum(run.info["state"] == "finished" for run in runs) < len(folds):
            print(f"{member} is not finished. The same call goes on with it.")
            break
    return students


def plan_rounds(rounds: int | Sequence[dict[str, Any]], name: str, shared: dict[str, Any]) -> dict[str, Round]:
    """Each round by the name of its member. `shared` has the `recipe` and `overrides` that a round may change."""
    if not isinstance(rounds, list | tuple):
        rounds = [{}] * checked("rounds", rounds, Count)
    if not rounds or not all(isinstance(changes, dict) for changes in rounds):
        raise KitError(f"rounds must be a number, or a list with a dictionary for each round, not {rounds!r}.")
    plan = {}
    for number, changes in enumerate(rounds, 1):
        if decided := _DECIDED.intersection(changes):
            raise KitError(f"Round {number} cannot set {listing(sorted(decided))}: the rounds decide that.")
        labelling = {key: value for key, value in changes.items() if key in _LABELLING}
        variation = {key: value for key, value in changes.items() if key not in _LABELLING}
        shares = _student_shares(apply_variation(shared, variation))
        plan[f"{name}{number}"] = Round(labelling, variation | shares)
    return plan


def _student_shares(parameters: dict[str, Any]) -> dict[str, Any]:
    """Settings for a student whose `parameters` ask for no pseudo-labels. Its own `overrides` stand."""
    overrides = parameters["overrides"]
    recipe = recipe_of(parameters | {"overrides": overrides | {"pseudo_balance": 0}})
    if recipe.pseudo_share:
        return {"pseudo_share": recipe.pseudo_share}
    return {
        "pseudo_share": _PSEUDO_SHARE,
        "pseudo_balance": overrides.get("pseudo_balance", 1),
        "soundscape_share": overrides.get("soundscape_share", round(recipe.soundscape_share * (1 - _PSEUDO_SHARE), 4)),
    }


def _warm_start(teachers: Sequence[Run], parameters: dict[str, Any]) -> dict[str, str]:
    """The `weights` of the first teacher that fits. From scratch, a student gets no further than its teacher."""
    if "weights" in parameters or has_own_network(parameters):
        return {}
    fitting = [run for run in teachers if has_network_of(run, recipe_of(parameters))]
    return {"weights": str(fitting[0].folder)} if fitting else {}


def _train_all(
    competition: Competition, notebook: StrPath, variations: dict[str, Any], work: Path, shared: dict[str, Any]
) -> list[Run]:
    """A sweep's runs. Without a notebook they train in this process, since `shared` may then hold code."""
    if notebook:
        table = sweep(notebook, variations, work, **shared)
        return [Run.open(run_folder(name, work)) for name in table.index[table["state"] != "failed"]]
    runs = []
    for name, variation in variations.items():
        parameters = apply_variation(shared, variation)
        keywords = {key: value for key, value in parameters.items() if key not in ("recipe", "overrides")}
        runs.append(train(competition, recipe_of(parameters), run_folder(name, work), **keywords))
    return runs
