"""The three iterates, and their scores.

All clips and copies are rows of one table, and a training or test set is a boolean mask over it. Every held-out
score reruns the iterates without its test clips, so those clips have no say in the self-made labels either.
"""

import copy
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

from kitlib.base.errors import KitError, check_choice, listing, listing_causes
from kitlib.base.parallel import in_threads
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath
from kitlib.presence.clips import Extractor, clip_starts
from kitlib.presence.model import Classifier, PresenceModel
from kitlib.presence.settings import LEARNERS, Learner, Settings
from kitlib.presence.sources import weak_labels

ITERATES = ("first", "second", "third")
HEADLINE = "held-out groups"
LEFT_OUT = "set left out"
CARD = "card's protocol"
CARD_CHECK = "card's last check"
TEST_SHARE = 0.25
LONGEST_LABELLED_S = 600


class Fit(NamedTuple):
    classifier: Any
    rows: np.ndarray  # what it was trained on
    on_training: dict[str, float]  # its `measure` there


Splits = list[tuple[Fit, np.ndarray]]  # each split's fit and test rows
Trials = dict[str, Splits]  # by the name of the test set


def gather_clips(
    labelled: pd.DataFrame, competitions: Sequence[Competition], settings: Settings, work_dir: StrPath | None = None
) -> pd.DataFrame:
    """A seeded sample of clips with their copies. `given` tells a labelled set's label from a recording's weak one."""
    clips = _labelled_clips(labelled, settings, work_dir).assign(given=True, species="")
    if not competitions:
        return clips
    recordings = pd.concat(map(weak_labels, competitions)).drop_duplicates("path", ignore_index=True)
    chosen = _capped(clip_starts(list(_capped(recordings, settings)["path"])), settings)
    starts = chosen.groupby("path", sort=False)["start"].agg(list).to_dict()
    pool = Extractor(settings.features, 0, settings.copies, settings.seed)(starts, work_dir, starts)
    return pd.concat([clips, pool.merge(recordings, on="path").assign(given=False)], ignore_index=True)


def _labelled_clips(labelled: pd.DataFrame, settings: Settings, work_dir: StrPath | None) -> pd.DataFrame:
    chosen = _capped(labelled, settings)
    failures: dict[str, str] = {}
    extract = Extractor(settings.features, LONGEST_LABELLED_S, settings.copies, settings.seed)
    clips = extract(chosen["path"], work_dir, failures=failures).merge(labelled, on="path")
    if lost := set(chosen["dataset"]) - set(clips["dataset"]):
        raise KitError(f"No clip of the set {listing(sorted(lost))} could be read: {listing_causes(failures)}")
    if too_long := sorted(set(clips["path"][clips["start"] > 0])):
        raise KitError(f"A labelled clip may last up to {LONGEST_LABELLED_S} s. Longer: {listing(too_long)}.")
    return clips


def _capped(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    return table.sample(min(len(table), settings.max_clips), random_state=settings.seed).sort_index()


def measure(truth: np.ndarray, probability: np.ndarray) -> dict[str, float]:
    """Accuracy, precision and recall at 0.5, AUROC, and the number of clips. What is undefined is NaN."""
    said = probability > 0.5
    bird = truth == 1
    return {
        "accuracy": _share(said == bird),
        "precision": _share(bird[said]),
        "recall": _share(said[bird]),
        "auroc": metrics.roc_auc_score(bird, probability) if 0 < bird.sum() < len(bird) else np.nan,
        "clips": len(truth),
    }


def _share(mask: np.ndarray) -> float:
    return mask.mean() if len(mask) else np.nan


def _first_trees(classifier: Any, trees: int) -> Any:
    """What a fit with fewer trees would have given, since each learner adds one tree after another."""
    if isinstance(classifier, XGBClassifier):
        smaller = LEARNERS["xgboost"]()
        smaller.load_model(classifier.get_booster()[:trees].save_raw())
    else:
        smaller = copy.copy(classifier)
        smaller.estimators_ = classifier.estimators_[:trees]
    return smaller


class Study:
    """Fits and scores on a table from `gather_clips`. `curves` collects ROC curves as scores are made."""

    def __init__(self, clips: pd.DataFrame, settings: Settings) -> None:
        self.clips = clips
        self.settings = settings
        self.x = clips[settings.features.columns].to_numpy(np.float32)
        self.y = clips["label"].to_numpy(int)
        self.given = clips["given"].to_numpy(bool)
        self.original = clips["copy"].to_numpy() == 0
        self.sets = self._datasets(self.given)
        self.competitions = self._datasets(~self.given)
        self.curves: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {name: {} for name in ITERATES}

    def _among(self, column: str, values: Iterable[str]) -> np.ndarray:
        return self.clips[column].isin(values).to_numpy()

    def _datasets(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows & self._among("dataset", [name]) for name in self.clips["dataset"][rows].unique()}

    def _has_both_classes(self, rows: np.ndarray) -> bool:
        return 0 < self.y[rows].sum() < rows.sum()

    def _train(self, rows: np.ndarray, trees: int, depth: int, learner: str = "xgboost") -> Any:
        if not self._has_both_classes(rows):
            raise KitError("A split left only one class to train on. Each class needs clips in several groups.")
        if self.settings.embeddings:  # on a thousand dimensions, trees are far slower and no better
            classifier = LogisticRegression(max_iter=1000)
        else:
            classifier = LEARNERS[learner](n_estimators=trees, max_depth=depth, random_state=self.settings.seed)
        return classifier.fit(self.x[rows], self.y[rows])

    def _measured(self, classifier: Any, rows: np.ndarray) -> Fit:
        return Fit(classifier, rows, measure(*self._outcome(classifier, rows)))

    def _fit(self, rows: np.ndarray, stage: int) -> Fit:
        return self._measured(self._train(rows, self.settings.trees[stage], self.settings.depths[stage]), rows)

    def _outcome(self, classifier: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels of some rows, and their probabilities."""
        return self.y[rows], classifier.predict_proba(self.x[rows])[:, 1] if rows.any() else np.empty(0)

    def select(self, teacher: Fit, stage: int) -> np.ndarray:
        """The competition rows that the second (`stage` 1) or third (2) iterate keeps. Copies follow their clip."""
        _, probability = self._outcome(teacher.classifier, self.original)
        clip_of_row = self.original.cumsum() - 1
        likely = probability[clip_of_row] > self.settings.thresholds[stage - 1]
        short = self.clips["duration"].to_numpy() <= self.settings.short_s[stage - 1]
        return ~self.given & (likely | short | (self.y == 0))

    def iterate(self, held_out: np.ndarray) -> list[Fit]:
        """The three iterates, none of which sees the rows `held_out`."""
        fits: list[Fit] = []
        for stage in range(len(ITERATES)):
            rows = (self.given | self.select(fits[-1], stage)) if stage else (self.given & self.original)
            fits.append(self._fit(rows & ~held_out, stage))
        return fits

    def _quarter(self, names: pd.Series, repeat: int) -> list[str]:
        unique = sorted(set(names))
        count = min(len(unique) - 1, max(1, round(TEST_SHARE * len(unique))))
        return list(np.random.default_rng([self.settings.seed, repeat]).permutation(unique)[:count])

    def split(self, repeat: int) -> np.ndarray:
        """The rows of a quarter of each labelled set's groups."""
        groups = [group for rows in self.sets.values() for group in self._quarter(self.clips["group"][rows], repeat)]
        if not groups:
            raise KitError(f"No test clips can be held out: each of {listing(self.sets)} has only one group.")
        return self._among("group", groups)

    @cached_property
    def final(self) -> list[Fit]:
        """The iterates on everything."""
        return self.iterate(np.zeros(len(self.y), bool))

    @cached_property
    def _by_group(self) -> list[tuple[np.ndarray, list[Fit]]]:
        splits = [self.split(repeat) for repeat in range(max(self.settings.repeats))]
        return list(zip(splits, in_threads(self.iterate, splits, "Fitting splits")))

    def _without(self, rows: np.ndarray) -> list[Fit]:
        """The iterates without the groups of some rows. A recording can return in a later competition."""
        return self.iterate(self._among("group", set(self.clips["group"][rows])))

    def _without_each(self, datasets: dict[str, np.ndarray]) -> dict[str, list[Fit]]:
        left_out = datasets if len(datasets) > 1 else {}
        return dict(zip(left_out, in_threads(self._without, left_out.values(), "Leaving sets out")))

    @cached_property
    def _by_set(self) -> dict[str, list[Fit]]:
        return self._without_each(self.sets)

    @cached_property
    def _by_competition(self) -> dict[str, list[Fit]]:
        return self._without_each(self.competitions)

    def _on_held_out_groups(self, stage: int) -> Trials:
        splits = self._by_group[: self.settings.repeats[stage]]
        tests = {"all sets": self.given, **self.sets} if len(self.sets) > 1 else self.sets
        return {
            name: [(fits[stage], held & rows & self.original) for held, fits in splits] for name, rows in tests.items()
        }

    def _on_sets_left_out(self, stage: int) -> Trials:
        return {name: [(fits[stage], self.sets[name] & self.original)] for name, fits in self._by_set.items()}

    def _score(self, splits: Splits) -> dict[str, float]:
        """Means over the splits."""
        test = pd.DataFrame(measure(*self._outcome(fit.classifier, rows)) for fit, rows in splits)
        train = pd.DataFrame(fit.on_training for fit, _ in splits)
        means = {**test.mean().add_prefix("test_"), **train.mean().add_prefix("train_")}
        return means | {"test_auroc_std": test["auroc"].std(), "splits": len(splits)}

    def _report(self, iterate: str, by_protocol: dict[str, Trials]) -> pd.DataFrame:
        """A row of scores for each protocol and test set. The first split of each leaves its ROC curve."""
        rows = []
        for protocol, trials in by_protocol.items():
            for name, splits in trials.items():
                rows.append({"iterate": iterate, "protocol": protocol, "tested_on": name, **self._score(splits)})
                fit, test = splits[0]
                self._keep_curve(iterate, f"{protocol}: {name}", fit, test)
                if protocol == HEADLINE and "training" not in self.curves[iterate]:
                    self._keep_curve(iterate, "training", fit, fit.rows)
        return pd.DataFrame(rows)

    def _keep_curve(self, iterate: str, label: str, fit: Fit, rows: np.ndarray) -> None:
        if self._has_both_classes(rows):
            self.curves[iterate][label] = metrics.roc_curve(*self._outcome(fit.classifier, rows))[:2]

    def grid(self, iterate: str) -> pd.DataFrame:
        """Every learner and size for the first or second iterate, on held-out groups. It chooses nothing."""
        check_choice("iterate with a grid", iterate, ITERATES[:2])
        if self.settings.embeddings:
            raise KitError("The grid compares trees on the 24 features. A model of embeddings has none.")
        stage = ITERATES.index(iterate)
        settings = self.settings
        splits = [(fits[stage], held & self.original) for held, fits in self._by_group[: settings.repeats[stage]]]
        learners = (settings.first_learners, settings.second_learners)[stage]
        most_trees = max(settings.grid_trees)

        def train(job: tuple[Learner, int, int]) -> Any:
            learner, depth, repeat = job
            fit, _ = splits[repeat]
            if (learner, most_trees, depth) == ("xgboost", settings.trees[stage], settings.depths[stage]):
                return fit.classifier
            return self._train(fit.rows, most_trees, depth, learner)

        jobs = list(itertools.product(learners, settings.grid_depths, range(len(splits))))
        largest = dict(zip(jobs, in_threads(train, jobs, "Fitting the grid")))

        def score(point: tuple[Learner, int, int]) -> dict[str, Any]:
            learner, trees, depth = point
            trials = [
                (self._measured(_first_trees(largest[learner, depth, repeat], trees), fit.rows), test)
                for repeat, (fit, test) in enumerate(splits)
            ]
            return {"learner": learner, "trees": trees, "depth": depth, **self._score(trials)}

        points = list(itertools.product(learners, settings.grid_trees, settings.grid_depths))
        return pd.DataFrame(in_threads(score, points, "Scoring the grid"))

    def scores(self, iterate: str) -> pd.DataFrame:
        """One iterate under each protocol. The first row is the headline."""
        check_choice("iterate", iterate, ITERATES)
        stage = ITERATES.index(iterate)
        settings = self.settings
        everything = self.final[stage].rows

        def at_random(repeat: int) -> tuple[Fit, np.ndarray]:
            test = np.random.default_rng([settings.seed, repeat]).random(len(self.y)) < TEST_SHARE
            return self._fit(everything & ~test, stage), everything & test

        name = "random rows, with copies and self-made labels" if stage else "random clips"
        by_protocol = {
            HEADLINE: self._on_held_out_groups(stage),
            LEFT_OUT: self._on_sets_left_out(stage),
            CARD: {name: list(in_threads(at_random, range(settings.repeats[stage]), "Fitting splits"))},
        }
        return self._report(iterate, by_protocol)

    def last_check(self, species: Sequence[str] = ()) -> pd.DataFrame:
        """The third iterate without each competition (if there are several), and without `species`, tested on them.

        By default a seeded quarter of the species is left out. The test labels are self-made, as on the card.
        """
        known = self.clips["species"][~self.given]
        for name in species:
            check_choice("species to leave out", name, sorted(set(known)))
        parts = {name: (self.competitions[name], fits) for name, fits in self._by_competition.items()}
        if names := list(species) or self._quarter(known, 0):
            rows = self._among("species", names)
            parts[f"{len(names)} species"] = rows, self._without(rows)
        trials = {
            f"{name}, self-made labels": [(third, rows & self.original & self.select(second, 2))]
            for name, (rows, (_, second, third)) in parts.items()
        }
        return self._report("third", {CARD_CHECK: trials})

    def ranking(self) -> pd.Series:
        """Each iterate's mean AUROC on given labels, the best first.

        The model labels recordings of other origin, so sets that were left out judge it, unless there is only one.
        """
        protocol = LEFT_OUT if self._by_set else HEADLINE
        means = {}
        for stage, name in enumerate(ITERATES):
            trials = self._on_sets_left_out(stage) or self._on_held_out_groups(stage)
            means[name] = self._score(list(itertools.chain(*trials.values())))["test_auroc"]
        return pd.Series(means, name=f"AUROC, {protocol}").sort_values(ascending=False, kind="stable")

    def model(self, keep: str = "best") -> PresenceModel:
        """The iterates on everything, and the third without each competition, as `without-<its folder>`.

        `keep` names the one that predicts. "best" is the first of `ranking`.
        """
        fits = dict(zip(ITERATES, self.final))
        fits |= {f"without-{name}": third for name, (*_, third) in self._by_competition.items()}
        sets = self.clips["dataset"]
        iterates = {name: Classifier.of(fit.classifier, tuple(sets[fit.rows].unique())) for name, fit in fits.items()}
        return PresenceModel(iterates, self.ranking().index[0] if keep == "best" else keep, self.settings.features)
