"""What a run is given beside its data: weights to start from and teachers. Inputs that would do nothing are refused."""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors

from kitlib.base.errors import KitError, listing
from kitlib.competition.folds import Fold
from kitlib.competition.origins import Marks, Origins
from kitlib.competition.reader import Competition
from kitlib.experiments.folder import CHECKPOINT
from kitlib.experiments.own_parts import has_own_network
from kitlib.files.storage import StrPath, file_digest
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run, find_runs
from kitlib.recipes import RECIPES, Recipe
from kitlib.teachers.pseudo_labels import PseudoLabels, label_soundscapes
from kitlib.teachers.teacher import Teachers, for_fold, teachers_by_fold

_PREDICTOR_SETTINGS = ("stages", "head_width", "drop_path", "dropout", "dropout_samples", "caution")
_LAYER_SETTINGS = (
    *("n_fft", "hop", "bands", "fmin", "fmax", "compression", "compression_a", "learn_compression", "median"),
    *("predictor", "stages", "head_width", "pooling"),
)
_NETWORK_SETTINGS = (
    *(*_LAYER_SETTINGS, "drop_path", "dropout", "dropout_samples", "caution", "steady_head", "band_statistics"),
    *("sharpness", "learn_sharpness", "margins", "pitch_shift", "magnitude_warp", "damping", "time_mask", "band_mask"),
)
_DISTILLED_SHARE = 0.3  # of a student's examples are unlabelled soundscapes, unless it has a `pseudo_share`


@dataclass(frozen=True)
class StartingPoint:
    """An earlier run's folder, a checkpoint file, or nothing."""

    path: Path | None = None
    seen: Marks = frozenset()
    family: str | None = None
    info: dict[str, Any] = field(default_factory=dict)  # for run.json

    @classmethod
    def at(cls, weights: StrPath | None, declared: str | Iterable[str], competition: Competition) -> "StartingPoint":
        """A run is always taken whole, so that what it has seen is inherited."""
        if not weights:
            return cls()
        path = Path(weights).expanduser()
        if not path.exists():
            raise KitError(f"The weights {path} do not exist.")
        in_a_run = (path.parent / "run.json").exists()
        if in_a_run and path.name == CHECKPOINT:
            raise KitError(
                f"{path} only resumes its own run. Let that run export itself, and give `weights` its folder."
            )
        if in_a_run and path.name == "model.safetensors":
            path = path.parent
        ancestor = Run.open(path) if path.is_dir() else None
        digest = file_digest(path / "model.safetensors" if ancestor else path)
        origins = Origins(competition)
        seen = origins.with_doubt(ancestor.seen if ancestor else _seen_by_weights(path), path) | origins.declared(
            declared
        )
        return cls(
            path, seen, ancestor.info["family"] if ancestor else digest, {"weights": digest, "parent": path.name}
        )


@dataclass(frozen=True)
class Teaching:
    """A student's teachers or stored pseudo-labels, or neither, and its recipe with the share that they get."""

    recipe: Recipe
    teachers: Teachers | None = None
    pseudo: PseudoLabels | None = None
    seen: Marks = frozenset()
    family: object = None
    info: dict[str, Any] = field(default_factory=dict)  # for run.json
    seconds: float = 0.0  # that the teachers took, which do not count towards `max_minutes`

    def is_a_kit_network(self, folder: StrPath) -> bool:
        """Whether `folder` is the run of one of these teachers, and has no model or predictor of the user's."""
        if Path(folder).name not in self.info.get("teachers", []):
            return False
        return not has_own_network(Run.open(folder).info["custom"])

    @classmethod
    def gather(
        cls,
        competition: Competition,
        recipe: Recipe,
        fold: Fold,
        teacher: StrPath | Blend | None,
        pseudo_labels: StrPath | None,
        work: Path | None,
        run_dirs: Sequence[StrPath],
    ) -> "Teaching":
        if pseudo_labels:
            stored = PseudoLabels.load(pseudo_labels, competition.classes).for_fold(fold)
            info = {"teachers": stored.teachers, "pseudo_labels": Path(pseudo_labels).name}
            seen = Origins(competition).with_doubt(stored.seen, Path(pseudo_labels))
            return cls(recipe, pseudo=stored, seen=seen, family=stored.source, info=info)
        began = time.monotonic()
        by_fold = _find_teachers(competition, teacher, [*run_dirs, work]) if teacher else {}
        teachers = for_fold(by_fold, fold) if by_fold else None
        pseudo = None
        if teachers and recipe.predictor != "probe" and not competition.soundscapes["labelled"].all():
            if not recipe.pseudo_share and (share := min(_DISTILLED_SHARE, 1 - recipe.soundscape_share)):
                recipe = recipe.replace(pseudo_share=share, pseudo_balance=1)
            # BirdNET's probabilities are so low that, unless they are lifted, a student learns little but "no call".
            power = None if teachers.has_outside_model else 1
            pseudo = label_soundscapes(competition, {"all": teachers}, work, power)
        elif recipe.pseudo_share:
            raise KitError(
                "The recipe has a pseudo_share, but no pseudo-labels were given. Make them with 04_pseudo_label."
            )
        if not teachers:
            return cls(recipe)
        origins = Origins(competition)
        seen = frozenset().union(*(origins.with_doubt(run.seen, run.folder) for run in teachers.runs))
        info = {
            "teachers": [run.name for run in teachers.runs],
            "teacher_digests": [run.digest for run in teachers.runs],
        }
        return cls(recipe, teachers, pseudo, seen, by_fold["all"].family, info, time.monotonic() - began)

    def probed_run(self) -> Run:
        runs = self.teachers.runs if self.teachers else []
        if len(runs) != 1:
            raise KitError(f"A probe reads one run, but its teacher has {len(runs)}. Name one of them.")
        return runs[0]


def _find_teachers(
    competition: Competition, teacher: StrPath | Blend, places: list[StrPath | None]
) -> dict[Fold, Teachers]:
    """`teacher` is a run's folder, a blend or its file, or the name of a run or a member in `places`."""
    if not isinstance(teacher, Blend) and Path(teacher, "run.json").exists():
        run = Run.open(teacher)
        return teachers_by_fold(competition, [run], [run.name])
    if str(teacher).endswith(".json") and not isinstance(teacher, Blend):
        teacher = Blend.load(teacher)
    runs = find_runs(list(filter(None, places)))
    return teachers_by_fold(competition, runs, teacher if isinstance(teacher, Blend) else [str(teacher)])


def refuse_idle_inputs(recipe: Recipe, given: set[str]) -> None:
    """`given` names the inputs and the own parts that a run has."""
    is_probe = recipe.predictor == "probe"
    if is_probe and "teacher" not in given:
        raise KitError("A probe needs a teacher: the run whose embeddings it reads.")
    needs = [
        (
            "a network, and this is a probe",
            not is_probe,
            {"weights", "model", "predictor", "loss", "augmentation", "noise_dir"},
        ),
        ("`weights`", "weights" in given, {"weights_seen"}),
        ("a noise_mix above 0", recipe.noise_mix, {"noise_dir"}),
        ("a pseudo_share, and no teacher", recipe.pseudo_share and "teacher" not in given, {"pseudo_labels"}),
        ("presence_guided", recipe.presence_guided, {"strong_labels"}),
    ]
    for what, holds, names in needs:
        if not holds and (idle := given & names):
            raise KitError(f"{listing(sorted(idle))} does nothing in this run: it needs {what}.")
    if "predictor" in given and (changed := _changed(recipe, _PREDICTOR_SETTINGS)):
        raise KitError(f"{listing(changed)} does nothing in this run: it needs one of the kit's predictors.")
    if "model" in given:
        changed = _changed(recipe, _NETWORK_SETTINGS)
        if recipe.context_s not in (recipe.excerpt_s, RECIPES["cnn14"].context_s):
            changed.append("context_s")
        if changed:
            raise KitError(
                f"{listing(changed)} does nothing in this run: your model brings its own front end and layers."
            )


def has_network_of(run: Run, recipe: Recipe) -> bool:
    """Whether a student with this recipe can start from all of the run's weights."""
    if has_own_network(run.info["custom"]) or not (run.folder / "model.safetensors").exists():
        return False
    return all(run.info["recipe"][name] == getattr(recipe, name) for name in _LAYER_SETTINGS)


def _changed(recipe: Recipe, settings: Sequence[str]) -> list[str]:
    """Those of `settings` that differ from the nearest named recipe, whose own values just give way."""
    differences = (
        [name for name in settings if getattr(recipe, name) != getattr(named, name)] for named in RECIPES.values()
    )
    return min(differences, key=len)


def _seen_by_weights(path: Path) -> frozenset[str]:
    """What a run's model.safetensors has seen, wherever it was copied. Other files do not say."""
    if path.suffix != ".safetensors":
        return frozenset()
    with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        return frozenset(json.loads((file.metadata() or {}).get("kitlib_seen", "[]")))
    return frozenset()  # loading it names the fault
