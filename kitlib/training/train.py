"""Training a run: what it learns from, and what makes it this run."""

import functools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kitlib import workspace
from kitlib.base.errors import KitError, listing
from kitlib.base.settings import Positive, Whole, checked
from kitlib.competition.corrections import with_corrections
from kitlib.competition.extras import with_extras
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.competition.split import declared_ids, with_folds, with_format_1_folds
from kitlib.files.audio import audio_in
from kitlib.files.storage import StrPath, as_paths, file_digest, fingerprint, plain_name, refuse_inside
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run, find_runs, work_of
from kitlib.models.build import MakePredictor
from kitlib.recipes import RECIPES, Recipe, get_recipe
from kitlib.training.checkpoint import seen_by_weights
from kitlib.training.dataset import Dataset, build_dataset
from kitlib.training.distributed import default_processes, run_distributed
from kitlib.training.identity import describe_arguments, describe_code
from kitlib.training.job import CHECKPOINT, Job, copies_of, run_job
from kitlib.training.loop import Augmentation, Callback
from kitlib.training.losses import Loss
from kitlib.training.pseudo_labels import PseudoLabels, label_soundscapes
from kitlib.training.teacher import Teachers, teachers_by_fold

DEFAULT_MINUTES = 10  # for a recipe that is sized by time
_PREDICTOR_SETTINGS = ("stages", "head_width", "drop_path", "dropout", "dropout_samples")
_DISTILLED_SHARE = 0.2  # of a student's examples are unlabelled soundscapes, unless it has a `pseudo_share`


def train(
    competition: Competition,
    recipe: str | Recipe,
    folder: StrPath,
    *,
    fold: Fold = 0,
    seed: int = 0,
    member: str = "",
    noise_dir: StrPath | None = None,
    extra_dirs: StrPath | Sequence[StrPath] = (),
    corrections: StrPath | None = None,
    max_minutes: float | None = None,
    started: float | None = None,
    weights: StrPath | None = None,
    weights_seen: str | Iterable[str] = (),
    teacher: StrPath | Blend | None = None,
    pseudo_labels: StrPath | None = None,
    strong_labels: StrPath | None = None,
    resume_from: Sequence[StrPath] = (),
    processes: int | None = None,
    predictor: MakePredictor | None = None,
    loss: Loss | None = None,
    augmentation: Augmentation | None = None,
    callback: Callback | None = None,
) -> Run:
    """Train and export a run in `folder`. The same finished run is skipped, an unfinished one resumed, another refused.

    A `folder` in `work_dir/runs` uses that work folder's folds.csv, cache and runs.

    Parameters
    ----------
    fold : the fold to hold out, or "all" for a final refit.
    member : the name under which it is joined with other folds and a refit. By default, those of the same experiment.
    extra_dirs, corrections : folders of more recordings, and a table that relabels, drops, weighs or cuts some.
    max_minutes : for all but a teacher's first pass, counted from `started` (by `time.monotonic`) or from now.
    weights : an earlier run's folder or a checkpoint file to start from.
    weights_seen : the recordings that such a file was trained on: their names, a folder, or "focal" for all of those.
    teacher : what to distil, or to probe: a run's name or folder, a member's name, a blend or its file.
    pseudo_labels, strong_labels : what 04_pseudo_label and 02_presence left, for recipes that ask for them.
    resume_from : folders that may hold an earlier part of this run, under the same name, or its teacher.
    processes : distributed processes on this machine. By default one per GPU.
    predictor : `(bands, outputs)` to a module from (batch, 1, bands, frames) to (batch, outputs, rows, steps).
    loss : `(logits, targets)` to a value per example.
    augmentation : `(waves, targets)` to new ones, after the recipe's own.
    callback : is given each row of the history as it is made.
    """
    started, folder = started or time.monotonic(), Path(folder).expanduser().absolute()
    recipe, work = get_recipe(recipe) if isinstance(recipe, str) else recipe, work_of(folder)
    fold, seed = int(fold) if str(fold).isdigit() else fold, checked("seed", seed, Whole)
    by_default = math.inf if recipe.steps else DEFAULT_MINUTES
    minutes = by_default if max_minutes is None else checked("max_minutes", max_minutes, Positive)
    for data_dir in filter(None, [competition.folder, noise_dir, *as_paths(extra_dirs)]):
        refuse_inside(folder, data_dir)
    own_code = {"predictor": predictor, "loss": loss, "augmentation": augmentation}
    inputs = {"teacher": teacher, "weights": weights, "weights_seen": weights_seen, "noise_dir": noise_dir}
    _refuse_idle_parts(recipe, own_code | inputs | {"pseudo_labels": pseudo_labels, "strong_labels": strong_labels})
    start = _starting_point(Path(weights).expanduser()) if weights else None
    ancestor = Run.open(start) if start and start.is_dir() else None

    is_format_1 = any("minutes" not in run.info for run in copies_of(folder, resume_from))
    competition = (
        with_format_1_folds(competition, recipe.n_folds) if is_format_1 else _split(competition, recipe, fold, work)
    )
    competition = with_extras(competition, extra_dirs) if extra_dirs else competition
    competition = with_corrections(competition, corrections) if corrections else competition

    teachers, pseudo, before = _teachers(competition, teacher, fold, [*resume_from, work]), None, time.monotonic()
    if teachers and recipe.predictor != "probe" and not competition.soundscapes["labelled"].all():
        recipe = recipe.replace(pseudo_share=recipe.pseudo_share or min(_DISTILLED_SHARE, 1 - recipe.soundscape_share))
        pseudo = label_soundscapes(competition, {"all": teachers}, work, power=1)
    elif recipe.pseudo_share:
        if not pseudo_labels:
            raise KitError(
                "The recipe has a pseudo_share, but no pseudo-labels were given. Make them with 04_pseudo_label."
            )
        pseudo = PseudoLabels.load(pseudo_labels, competition.classes).for_fold(fold)
    started += (time.monotonic() - before) * bool(teachers)
    inherited = declared_ids(weights_seen, competition) | (teachers.seen if teachers else set())
    inherited |= ancestor.seen if ancestor else seen_by_weights(start)
    dataset = build_dataset(competition, recipe, fold, noise_dir, pseudo, strong_labels, inherited, not is_format_1)
    if recipe.site_noise and not dataset.noise.no_call and not is_format_1:
        raise KitError(f"site_noise does nothing here: no window outside fold {fold} is labelled as having no call.")

    info = _identity(recipe, fold, seed, own_code, dataset, start, teachers) | {
        "classes": competition.classes,
        "names": competition.names,
        "minutes": minutes if minutes < math.inf else None,
        "member": plain_name(member, "member") if member else "",
        "parent": start and start.name,
        "teachers": [run.name for run in teachers.runs] if teachers else pseudo.teachers if pseudo else [],
        "pseudo_labels": Path(pseudo_labels).name if pseudo_labels and pseudo and not teachers else "",
    }
    # The folds and the refit of one experiment share all but their fold.
    sources = {
        "data": _data_digest(competition),
        "noise": [path.name for path in audio_in(noise_dir)] if noise_dir and recipe.noise_mix else [],
        "start": ancestor.info["family"] if ancestor else info["weights"],
        "teachers": teachers.experiment if teachers else pseudo and pseudo.source,
        "guides": file_digest(strong_labels) if strong_labels else None,
        "minutes": info["minutes"] if recipe.finish_in_time or not recipe.steps else None,
    }
    info["family"] = fingerprint([recipe.changes(), seed, info["custom"], info["arguments"], sources])
    job = Job(
        folder, recipe, dataset, info, start, teachers, started + 60 * minutes, predictor, loss, augmentation, callback
    )
    processes = processes or (1 if recipe.predictor == "probe" else default_processes(recipe.batch_size))
    return run_distributed(functools.partial(run_job, job, resume_from), processes)


def _refuse_idle_parts(recipe: Recipe, parts: dict[str, Any]) -> None:
    given = {name for name, part in parts.items() if part}
    if recipe.predictor == "probe" and "teacher" not in given:
        raise KitError("A probe needs a teacher: the run whose embeddings it reads.")
    needs = [
        (
            "a network, and this is a probe",
            recipe.predictor != "probe",
            ["weights", "predictor", "augmentation", "noise_dir"],
        ),
        ("`weights`", "weights" in given, ["weights_seen"]),
        ("a pseudo_share, and no teacher", recipe.pseudo_share and "teacher" not in given, ["pseudo_labels"]),
        ("presence_guided", recipe.presence_guided, ["strong_labels"]),
    ]
    if "predictor" in given:  # a named recipe's own settings just give way
        changed = [
            name
            for name in _PREDICTOR_SETTINGS
            if all(getattr(recipe, name) != getattr(named, name) for named in RECIPES.values())
        ]
        needs.append(("one of the kit's predictors", False, changed))
        given.update(changed)
    for what, holds, names in needs:
        if not holds and (idle := given.intersection(names)):
            raise KitError(f"{listing(sorted(idle))} does nothing in this run: it needs {what}.")


def _split(competition: Competition, recipe: Recipe, fold: Fold, work: Path | None) -> Competition:
    split = with_folds(competition, recipe.n_folds, work and workspace.folds_table(work))
    last = split.n_folds - 1
    if fold != "all" and fold not in range(last + 1):
        raise KitError(f"fold must be 0 to {last}, or 'all', not {fold!r}.")
    return split


def _teachers(
    competition: Competition, teacher: StrPath | Blend | None, fold: Fold, places: list[StrPath | None]
) -> Teachers | None:
    """The teacher's runs of this fold, if it has any."""
    if not teacher:
        return None
    if not isinstance(teacher, Blend) and Path(teacher, "run.json").exists():
        runs, teacher = [Run.open(teacher)], Path(teacher).absolute().name
    else:
        runs = find_runs([place for place in places if place])
    if not isinstance(teacher, Blend) and str(teacher).endswith(".json"):
        teacher = Blend.load(teacher)
    by_fold = teachers_by_fold(competition, runs, teacher if isinstance(teacher, Blend) else [str(teacher)])
    return by_fold.get(fold, by_fold["all"])


def _identity(
    recipe: Recipe,
    fold: Fold,
    seed: int,
    own_code: dict[str, Any],
    dataset: Dataset,
    start: Path | None,
    teachers: Teachers | None,
) -> dict[str, Any]:
    own_code = {name: code for name, code in own_code.items() if code is not None}
    identity = {
        "recipe": recipe.to_json(),
        "fold": fold,
        "seed": seed,
        "arguments": {name: describe_arguments(code) for name, code in own_code.items()},
        "custom": {
            name: describe_code(code(recipe.bands, 2) if name == "predictor" else code)
            for name, code in own_code.items()
        },
        "data": dataset.fingerprint(),
        "weights": start and file_digest(start / "model.safetensors" if start.is_dir() else start),
        "teacher_digests": teachers and [run.digest for run in teachers.runs],
    }
    return identity | {"identity": fingerprint(identity | {"recipe": recipe.changes()})}


def _data_digest(competition: Competition) -> str:
    """Of the labels, before any fold is taken out."""
    recordings = competition.recordings.filter(["id", "primary_label", "secondary_labels", "weight", "stretches"])
    tables = (recordings, competition.windows, competition.soundscapes["id"])
    return fingerprint([competition.classes, *(table.to_numpy().tolist() for table in tables)])


def _starting_point(weights: Path) -> Path:
    """A run's folder, or an outside checkpoint. A run is always taken whole, so that what it has seen is inherited."""
    if not weights.exists():
        raise KitError(f"The weights {weights} do not exist.")
    in_a_run = (weights.parent / "run.json").exists()
    if in_a_run and weights.name == CHECKPOINT:
        raise KitError(
            f"{weights} only resumes its own run. Let that run export itself, and give `weights` its folder."
        )
    return weights.parent if in_a_run and weights.name == "model.safetensors" else weights
