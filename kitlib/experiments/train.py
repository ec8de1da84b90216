"""Training a run: what it learns from, and what makes it this run."""

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.base.settings import Count, Positive, Whole, checked
from kitlib.competition.corrections import with_corrections
from kitlib.competition.extras import with_extras
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.competition.split import stored_counts, with_folds, with_format_1_folds
from kitlib.experiments.examples import build_dataset
from kitlib.experiments.folder import RunFolder, copies_of
from kitlib.experiments.identity import data_digest, family_digest
from kitlib.experiments.inputs import StartingPoint, Teaching, refuse_idle_inputs
from kitlib.experiments.job import Job, run_job
from kitlib.experiments.launch import default_processes
from kitlib.experiments.own_parts import describe_parts, has_own_network
from kitlib.files.audio import audio_in
from kitlib.files.storage import StrPath, as_paths, file_digest, fingerprint, plain_name, refuse_inside
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run, runs_in, work_of
from kitlib.inference.run_info import complete
from kitlib.models.build import MakeModel, MakePredictor
from kitlib.recipes import Recipe, get_recipe
from kitlib.teachers.probe import Prober
from kitlib.training.dataset import Dataset
from kitlib.training.loop import Augmentation, Callback
from kitlib.training.losses import Loss

DEFAULT_MINUTES = 10  # for a recipe that is sized by time


def train(
    competition: Competition,
    recipe: str | Recipe,
    folder: StrPath,
    *,
    fold: Fold | None = None,
    group_by: str = "",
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
    model: MakeModel | None = None,
    predictor: MakePredictor | None = None,
    loss: Loss | None = None,
    augmentation: Augmentation | None = None,
    callback: Callback | None = None,
    same_code: bool = False,
) -> Run:
    """Train and export a run in `folder`. The same finished run is skipped, an unfinished one resumed, another refused.

    A `folder` in `work_dir/runs` uses that work folder's folds.csv, cache and runs.

    Parameters
    ----------
    fold : the fold to hold out, or "all" for a final refit. By default 0, but a probe of an outside model fits them
        all: the refit in `folder`, which is returned, and each fold beside it as `<name>-fold<k>`.
    group_by : "site", "day" or "file": what soundscapes are held out by. By default, as the work folder began.
    member : the name under which it is joined with other folds and a refit. By default, those of the same experiment.
    extra_dirs, corrections : folders of more recordings, and a table that relabels, drops, weighs or cuts some.
    max_minutes : for all but a teacher's first pass, counted from `started` (by `time.monotonic`) or from now.
    weights : an earlier run's folder or a checkpoint file to start from.
    weights_seen : the recordings that such a file was trained on: their names, a folder, or "focal" for all of those.
    teacher : what to distil, or to probe: a run's name or folder, a member's name, a blend or its file.
    pseudo_labels, strong_labels : what 04_pseudo_label and 02_presence left, for recipes that ask for them.
    resume_from : folders that may hold an earlier part of this run, under the same name, or its teacher.
    processes : distributed processes on this machine. By default one per GPU.
    model : `(n_classes)` to a module from waveforms (batch, samples) at 32 kHz to logits (batch, classes).
    predictor : `(bands, outputs)` to a module from (batch, 1, bands, frames) to (batch, outputs, rows, steps).
    loss : `(logits, targets)` to a value per example, per target, or for the whole batch.
    augmentation : `(waves, targets)` to new ones, after the recipe's own.
    callback : is given each row of the history as it is made, in this process.
    same_code : your word that your own parts do what they did for the stored run, where the kit cannot tell.
    """
    started = started or time.monotonic()
    folder = Path(folder).expanduser().absolute()
    recipe = get_recipe(recipe) if isinstance(recipe, str) else recipe
    seed = checked("seed", seed, Whole)
    minutes = _time_limit(recipe, max_minutes)
    for data_dir in filter(None, [competition.folder, noise_dir, *as_paths(extra_dirs)]):
        refuse_inside(folder, data_dir)
    parts = {"model": model, "predictor": predictor, "loss": loss, "augmentation": augmentation}
    own_parts = {name: part for name, part in parts.items() if part is not None}
    inputs = {"teacher": teacher, "weights": weights, "weights_seen": weights_seen, "noise_dir": noise_dir}
    inputs |= {"pseudo_labels": pseudo_labels, "strong_labels": strong_labels}
    refuse_idle_inputs(recipe, {*own_parts, *(name for name, value in inputs.items() if value)})

    work = work_of(folder)
    stored = next((run.info for run in copies_of(folder, resume_from)), complete({}))
    may_fit_all = fold is None and stored["fold"] in (None, "all")
    fold = int(fold or 0) if fold is None or str(fold).isdigit() else fold
    split = stored["split"]
    n_folds = recipe.n_folds or stored["n_folds"] or _n_folds_of_nearest_run(recipe, work, resume_from)
    competition = _with_split(competition, n_folds, group_by or stored["group_by"], fold, split, work)
    competition = with_extras(competition, extra_dirs) if extra_dirs else competition
    competition = with_corrections(competition, corrections) if corrections else competition
    teaching = Teaching.gather(competition, recipe, fold, teacher, pseudo_labels, work, resume_from)
    if weights and has_own_network(own_parts) and teaching.is_a_kit_network(weights):
        # A round offers its teacher's weights without knowing what the project's notebook trains.
        print(f"Your own network starts afresh: its teacher {weights} is one of the kit's.")
        weights = None
    start = StartingPoint.at(weights, weights_seen, competition)
    inherited = start.seen | teaching.seen
    deadline = started + teaching.seconds + 60 * (minutes or math.inf)

    def prepare(folder: Path, fold: Fold) -> Job:
        every_class = split == "folds.csv"
        dataset = build_dataset(
            competition, teaching.recipe, fold, noise_dir, teaching.pseudo, strong_labels, inherited, every_class
        )
        fitted = _fitted_to(dataset, teaching.recipe, fold, split)

        info = complete(
            {
                "recipe": fitted.to_json(),
                "fold": fold,
                "seed": seed,
                "minutes": minutes,
                "custom": describe_parts(own_parts, fitted, len(dataset.classes)),
                "split": split,
                "n_folds": n_folds or competition.n_folds,
                "group_by": competition.group_by,
                "data": data_digest(dataset),
                "member": plain_name(member, "member") if member else "",
                "classes": competition.classes,
                "names": competition.names,
                **start.info,
                **teaching.info,
            }
        )
        sources = {
            "noise": [path.name for path in audio_in(noise_dir)] if noise_dir else [],
            "start": start.family,
            "teachers": teaching.family,
            "guides": file_digest(strong_labels) if strong_labels else None,
        }
        info["family"] = family_digest(info, fitted, competition, sources)
        info["identity"] = fingerprint([info["family"], fold, info["data"]])

        run_folder = RunFolder(folder, info, dataset.seen, resume_from, same_code)
        return Job(run_folder, fitted, seed, dataset, start.path, teaching.teachers, deadline, own_parts, callback)

    if recipe.predictor != "probe":
        processes = checked("processes", processes or default_processes(recipe.batch_size), Count)
        return run_job(prepare(folder, fold), processes)
    prober = Prober(teaching.probed_run(), competition, work)
    folds = {folder: fold}
    if may_fit_all and prober.teacher.info["state"] == "imported":  # it is the teacher of every fold
        folds = {folder: "all"} | {Path(f"{folder}-fold{k}"): k for k in range(competition.n_folds)}
    runs = [run_job(prepare(*place), 1, prober) for place in folds.items()]
    return runs[0]


def _time_limit(recipe: Recipe, max_minutes: float | None) -> float | None:
    if max_minutes is not None:
        return checked("max_minutes", max_minutes, Positive)
    return None if recipe.steps or recipe.epochs else DEFAULT_MINUTES


def _n_folds_of_nearest_run(recipe: Recipe, work: Path | None, resume_from: Sequence[StrPath]) -> int:
    """Recipes once brought their own `n_folds`. New folds must join the runs that were stored with those."""
    table = work and workspace.folds_table(work)
    if not table or not table.exists() or len(counts := stored_counts(table)) == 1:
        return 0
    infos = [run.info for root in (table.parent, *resume_from) for run in runs_in(Path(root))]
    infos = [info for info in infos if info["recipe"].get("n_folds") == 0 and (info["n_folds"] in counts or not counts)]
    settings = recipe.to_json().items()
    infos.sort(key=lambda info: sum(info["recipe"][name] != value for name, value in settings))
    return infos[0]["n_folds"] if infos else 0


def _with_split(
    competition: Competition, n_folds: int, group_by: str, fold: Fold, split: str, work: Path | None
) -> Competition:
    if split != "folds.csv":
        return with_format_1_folds(competition, n_folds)
    competition = with_folds(competition, n_folds, work and workspace.folds_table(work), group_by)
    if fold != "all" and fold not in range(competition.n_folds):
        raise KitError(f"fold must be 0 to {competition.n_folds - 1}, or 'all', not {fold!r}.")
    return competition


def _fitted_to(dataset: Dataset, recipe: Recipe, fold: Fold, split: str) -> Recipe:
    """The recipe with the steps that its `epochs` come to."""
    if recipe.site_noise and not dataset.noise.no_call and split == "folds.csv":
        raise KitError(f"site_noise does nothing here: no window outside fold {fold} is labelled as having no call.")
    if not recipe.epochs:
        return recipe
    recordings = len({clip.path for clip in dataset.pools[0].clips})
    return dataclasses.replace(recipe, steps=math.ceil(recipe.epochs * recordings / recipe.batch_size))
