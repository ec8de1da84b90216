"""Noisy-student training: rounds in which the students of one round teach the next."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kitlib.base.settings import Count, checked
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.recipes import Recipe
from kitlib.training.pseudo_labels import pseudo_label
from kitlib.training.train import train
from kitlib.workspace import run_folder

_PSEUDO_SHARE = 0.25


def noisy_student(
    competition: Competition,
    recipe: Recipe,
    runs: Sequence[Run],
    teachers: Sequence[str] | Blend,
    work_dir: StrPath,
    *,
    rounds: int = 2,
    name: str = "round",
    refit: bool = False,
    labelling: dict[str, Any] | None = None,
    **options: Any,
) -> list[Run]:
    """Train the runs `<name><round>-<fold>`, on each of the teachers' folds. Each round is a member, `<name><round>`.

    Parameters
    ----------
    recipe : the students'. Without a `pseudo_share`, it gets one of 0.25.
    refit : also train each round on all the data, to ship in place of its folds.
    labelling, options : for `pseudo_label`, and for `train`.

    What is finished is not done again, so the same call goes on after a kill.
    """
    work, students = Path(work_dir).expanduser(), list[Run]()
    recipe = recipe.replace(pseudo_share=recipe.pseudo_share or _PSEUDO_SHARE)
    for number in range(1, checked("rounds", rounds, Count) + 1):
        labels = pseudo_label(competition, runs, teachers, work_dir=work, **(labelling or {}))
        member, runs = f"{name}{number}", []
        folder = labels.save(work / f"{member}-labels")
        folds: list[Fold] = [*(labels.by_fold or [0]), *["all"] * refit]
        for fold in folds:
            runs.append(
                train(
                    competition,
                    recipe,
                    run_folder(f"{member}-{fold}", work),
                    fold=fold,
                    member=member,
                    pseudo_labels=folder,
                    **options,
                )
            )
            print(runs[-1])
        students, teachers = students + runs, [member]
        if any(run.info["state"] != "finished" for run in runs):
            print(f"Round {number} ran out of time. The same call goes on with it.")
            break
    return students
