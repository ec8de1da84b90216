"""Teachers: the runs that a student of some fold may learn from, and what they make of its recordings."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import expit, logit

from kitlib.base.errors import KitError
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.ensemble.members import far_enough, named_groups, shipped
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import PostProcessing, Stage
from kitlib.inference.run import Run, runs_by_digest
from kitlib.inference.timeline import Timeline
from kitlib.scoring.stored import stored_timelines
from kitlib.teachers.embeddings import window_embeddings

OTHER_FOLDS = -1  # among teachers by fold: for a student whose fold none of them has
Taught = TypeVar("Taught")


class Teachers(NamedTuple):
    """A blend `for_probabilities`, with the runs of each member."""

    blend: Blend
    members: list[list[Run]]

    @property
    def runs(self) -> list[Run]:
        return [run for member in self.members for run in member]

    @property
    def has_outside_model(self) -> bool:
        return any(run.spec.is_outside for run in self.runs)

    @property
    def seen(self) -> frozenset[str]:
        return frozenset().union(*(run.seen for run in self.runs))

    @property
    def known_classes(self) -> list[str]:
        known = {name for run in self.runs for name in run.spec.known_classes}
        return [name for name in self.blend.classes if name in known]

    @property
    def family(self) -> list:
        """What they have in common with the same teachers of another fold."""
        weights = self.blend.stages[-1].weights
        members = {
            (run.info["family"], weight / max(weights)) for weight, runs in zip(weights, self.members) for run in runs
        }
        return [sorted(members), self.blend.to_json()["rule"]]

    def probabilities(self, path: str, timelines: dict[Run, Timeline]) -> np.ndarray:
        """(windows, classes); 0 for a class that none of them knows. A stand-in does not count."""

        def without_stand_ins(run: Run) -> Timeline:
            known = set(run.spec.known_classes)
            names = [name if name in known else "" for name in timelines[run].classes]
            return dataclasses.replace(timelines[run], classes=names)

        by_member = [list(map(without_stand_ins, runs)) for runs in self.members]
        return self.blend.probabilities(self.blend.scores(by_member, path))


def teachers_by_fold(
    competition: Competition, runs: Sequence[Run], chosen: Sequence[str] | Blend
) -> dict[Fold, Teachers]:
    """For "all", the named runs or members, or what the blend ships. For each of their folds, only its runs.

    A search has seen the held-out labels. So nothing that it chose or tuned teaches a student that holds out a fold:
    such a student gets the plain mean of the search's `candidates`, or the weights that were given by hand.
    An outside model belongs to every fold.
    """
    blend = chosen if isinstance(chosen, Blend) else _equal_blend(competition, runs, chosen)
    everyone = Teachers(blend.for_probabilities(), [runs_by_digest(member.runs, runs) for member in blend.members])
    if blend.classes != competition.classes or not everyone.known_classes:
        raise KitError(f"The teachers were made for other classes than those of {competition.folder}.")
    members = blend.candidates or blend.members
    weights = [1.0] * len(members) if blend.candidates else blend.stages[-1].weights
    member_runs = [_folds_of(member, runs) for member in members]

    def untuned(is_wanted: Callable[[Run], bool]) -> Teachers:
        wanted = [list(filter(is_wanted, folds)) for folds in member_runs]
        stage = Stage(list(itertools.compress(weights, wanted)))
        plain = Blend.of(competition, list(itertools.compress(members, wanted)), PostProcessing(), stage)
        return Teachers(plain.for_probabilities(), list(filter(None, wanted)))

    found: dict[Fold, Teachers] = {"all": everyone}
    held_out = {run.info["fold"] for folds in member_runs for run in folds}
    for fold in sorted(fold for fold in held_out if isinstance(fold, int)):
        found[fold] = untuned(lambda run: run.info["fold"] in (fold, None))  # noqa: B023
    if isinstance(chosen, Blend):
        found[OTHER_FOLDS] = untuned(lambda run: True)
    return found


def for_fold(by_fold: Mapping[Fold, Taught], fold: Fold) -> Taught:
    """What teaches a student of this fold."""
    if fold in by_fold:
        return by_fold[fold]
    return by_fold.get(OTHER_FOLDS, by_fold["all"])


def _folds_of(member: Member, runs: Sequence[Run]) -> list[Run]:
    """The runs that scored a member, or else those that it ships, as far as they are still there."""
    for digests in (member.scored_by, member.runs):
        found = []
        for name, digest in digests.items():
            with contextlib.suppress(KitError):
                found += runs_by_digest({name: digest}, runs)
        if found:
            return found
    return []


def _equal_blend(competition: Competition, runs: Sequence[Run], names: Sequence[str]) -> Blend:
    members = [
        Member(
            name,
            {run.name: run.digest for run in shipped(far_enough(folds, []))},
            scored_by={run.name: run.digest for run in folds},
        )
        for name, folds in named_groups(runs, [names] if isinstance(names, str) else names).items()
    ]
    return Blend.of(competition, members, PostProcessing())


def teaching_timelines(
    paths: Iterable[str], runs: Sequence[Run], work_dir: StrPath | None, window_s: float
) -> Iterator[tuple[str, dict[Run, Timeline]]]:
    """`stored_timelines`, but probes of an outside model read its stored embeddings, and cost no further pass."""
    probes = {run for run in runs if run.spec.is_outside and run.spec.reads == "probe"}
    stored_runs = list(dict.fromkeys(run.embedder if run in probes else run for run in runs))
    for path, lines in stored_timelines(dict.fromkeys(paths, stored_runs), work_dir, window_s):
        for probe in probes:
            embedded = lines[probe.embedder]
            weights, bias = probe.spec.head_weights
            logits = embedded.logits @ weights.T + bias
            lines[probe] = dataclasses.replace(
                embedded, logits=logits, peaks=logits, classes=probe.spec.classes, softmax=probe.spec.softmax
            )
        yield path, lines


@dataclass(frozen=True)
class TeacherOutputs:
    """By path: `embeddings` (windows, dimensions) and `logits` (windows, the student's classes), as float16."""

    window_s: float
    embeddings: dict[str, np.ndarray]
    logits: dict[str, np.ndarray]
    known: np.ndarray  # (classes,), a mask

    @classmethod
    def compute(
        cls, teachers: Teachers, paths: Iterable[str], classes: list[str], work_dir: StrPath | None
    ) -> "TeacherOutputs":
        """The embeddings are those of the first run that has any; zeros, which teach nothing, if none has."""
        with_embeddings = [run for run in teachers.runs if run.spec.embedding or not run.spec.is_outside]
        readers = [run.embedder for run in with_embeddings[:1]]
        window_s = teachers.blend.edition.window_s
        columns = [teachers.blend.classes.index(name) for name in classes]
        teacher = cls(window_s, {}, {}, np.isin(classes, teachers.known_classes))
        for path, timelines in teaching_timelines(paths, teachers.runs + readers, work_dir, window_s):
            logits = logit(teachers.probabilities(path, timelines)[:, columns]).clip(-20, 20).astype(np.float16)
            teacher.logits[path] = logits
            teacher.embeddings[path] = (
                window_embeddings(timelines[readers[0]], window_s) if readers else 0 * logits[:, :1]
            )
        if not teacher.embeddings:
            raise KitError("The teacher could read none of the recordings.")
        return teacher

    @property
    def dimensions(self) -> int:
        return len(self.mean_direction)

    @cached_property
    def mean_direction(self) -> np.ndarray:
        """What all embeddings share says nothing of a recording, and would be most of what a student learns."""
        return np.mean([_unit(windows).mean(axis=0) for windows in self.embeddings.values()], axis=0)

    def targets_for(self, path: str, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """The embedding, of length 1, and the soft labels of an excerpt: its windows' by how much it has of each."""
        if path not in self.embeddings:
            return 0 * self.mean_direction, np.zeros(1)
        starts = np.arange(len(self.embeddings[path])) * self.window_s
        overlaps = (np.minimum(starts + self.window_s, end_s) - np.maximum(starts, start_s)).clip(min=0)
        rows = np.flatnonzero(overlaps)
        shares = overlaps[rows] / max(1e-9, overlaps.sum())
        embedding = _unit(shares @ (_unit(self.embeddings[path][rows]) - self.mean_direction))
        labels = shares @ expit(self.logits[path][rows].astype(np.float32)) * self.known
        # A clear call lifts its look-alikes too, which together must not outweigh the recording's own label.
        return embedding, labels / max(1, labels.sum())


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-9)
