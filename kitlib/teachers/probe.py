"""A probe: one linear head on a teacher's embeddings, which is a weighted sum of three ridge regressions.

They are fitted to the teacher's own logits, to the focal recordings, and to the labelled windows.
Here a head is an array (dimensions + 1, classes), whose last row is the bias.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import Ridge

from kitlib.base.errors import KitError
from kitlib.competition.metrics import macro_auc
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath
from kitlib.inference.network import NetworkSpec
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run
from kitlib.scoring.stored import stored_timelines
from kitlib.teachers.embeddings import window_embeddings
from kitlib.training.clips import Clip
from kitlib.training.dataset import Dataset, Pool

_SOURCES = ("teacher", "focal", "windows")
# Their weights where no labelled window can judge them, by whether the teacher knows the class.
_USUAL_WEIGHTS = {True: np.array([1.0, 4, 4]), False: np.array([1.0, 8, 8])}
_PRIOR = 50  # holds the weights near the usual ones: labelled windows are few, and much alike
_RARE = -5.0  # the logit of a class that has only focal recordings, in an ordinary window
_RIDGE = 3.0  # times the embeddings' total variance
_COPY_RIDGE = 0.03  # for the teacher's logits, which have no noise
_MOST_COPIED_WINDOWS = 20_000
_INNER_FOLDS = 5
_PSEUDO_COUNT = 3  # of windows with and without each class, so that one label hardly moves its base rate


class Prober:
    """Fits probes to one run. It reads each file's stored embeddings once, however many folds it fits."""

    def __init__(self, teacher: Run, competition: Competition, work_dir: StrPath | None) -> None:
        self.teacher = teacher
        self.work_dir = work_dir
        self.window_s = competition.edition.window_s
        self.groups = dict(zip(competition.soundscapes["path"], competition.soundscapes["group"]))
        self.embeddings: dict[str, np.ndarray] = {}  # by path: (windows, dimensions)
        self.logits: dict[str, np.ndarray] = {}  # by path: (windows, the classes that the teacher knows)

    def fit(self, dataset: Dataset) -> tuple[NetworkSpec, dict[str, float | None]]:
        """The probe, as a way to read the teacher's network, and a row of history with the weights that it chose."""
        clips = [clip for pool in dataset.pools for clip in pool.clips] + dataset.noise.soundscapes
        self._read([*clips, *dataset.validation.clips])
        focal_pool, *window_pools = dataset.pools
        known = np.isin(dataset.classes, self.teacher.spec.known_classes)
        teacher, explained = self._teachers_head(clips, dataset.classes)
        focal = label_head(*self._examples(focal_pool))
        head = teacher + focal * np.where(known, _USUAL_WEIGHTS[True][1], _USUAL_WEIGHTS[False][1])
        head[-1, ~known] += _RARE
        weights = _USUAL_WEIGHTS[True] * [1, 1, 0]
        for pool in window_pools:
            embeddings, targets, _ = self._examples(pool)
            groups = [self.groups[clip.path] for clip in pool.clips if len(self._windows(clip))]
            heard = targets.any(axis=0)
            if heard.any():
                heads = np.stack([teacher, focal])[:, :, heard]
                head[:, heard], weights = stack_heads(heads, embeddings, targets[:, heard], groups, known[heard])

        embeddings, targets, _ = self._examples(dataset.validation)
        auc = macro_auc(targets > 0, apply_head(head, embeddings))
        row: dict[str, float | None] = dict.fromkeys(("step", "learning_rate", "train_loss", "validation_loss"))
        row["validation_auc"] = None if math.isnan(auc) else auc
        row["teacher_r2"] = explained
        row |= {f"{source}_weight": float(weight) for source, weight in zip(_SOURCES, weights)}
        return self.teacher.embedder.spec.as_probe(dataset.classes, head[:-1].T, head[-1]), row

    def _read(self, clips: Sequence[Clip]) -> None:
        teacher = self.teacher
        wanted = {clip.path: [teacher, teacher.embedder] for clip in clips if clip.path not in self.embeddings}
        for path, lines in stored_timelines(wanted, self.work_dir, self.window_s):
            self.embeddings[path] = window_embeddings(lines[teacher.embedder], self.window_s)
            # Only the mean of a window's logits is linear in its mean embedding.
            by_mean = dataclasses.replace(lines[teacher], sharpness=np.zeros(1))
            starts = np.arange(len(self.embeddings[path])) * self.window_s
            logits = PostProcessing().logits(by_mean.pool(starts, starts + self.window_s))
            self.logits[path] = logits[:, : len(teacher.spec.known_classes)].astype(np.float16)

    def _windows(self, clip: Clip) -> np.ndarray:
        """(windows, dimensions): those that a clip overlaps. None if its file could not be read."""
        windows = self.embeddings.get(clip.path, np.zeros(0))
        last = math.ceil(min(len(windows), clip.end / self.window_s))
        return windows[int(clip.start / self.window_s) : last]

    def _examples(self, pool: Pool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean embeddings, the targets and the weights of the clips that could be read."""
        windows = [self._windows(clip) for clip in pool.clips]
        readable = np.flatnonzero([len(part) for part in windows])
        dimensions = next(iter(self.embeddings.values())).shape[1]
        means = np.array([windows[row].mean(axis=0, dtype=np.float32) for row in readable], np.float32)
        return means.reshape(-1, dimensions), pool.targets[readable], pool.weights[readable]

    def _teachers_head(self, clips: Sequence[Clip], classes: list[str]) -> tuple[np.ndarray, float]:
        """The head that comes closest to the teacher's logits in these files, and the share of their variance it gives.

        It is 0 for a class that the teacher does not know.
        """
        paths = [path for path in dict.fromkeys(clip.path for clip in clips) if path in self.embeddings]
        if not paths:
            raise KitError("The teacher could read none of the recordings.")
        paths = paths[:: math.ceil(sum(len(self.logits[path]) for path in paths) / _MOST_COPIED_WINDOWS)]
        embeddings = np.concatenate([self.embeddings[path] for path in paths], dtype=np.float32)
        logits = np.concatenate([self.logits[path] for path in paths], dtype=np.float32)
        table = pd.DataFrame(logits, columns=self.teacher.spec.known_classes).reindex(columns=classes, fill_value=0)
        logits = table.to_numpy(np.float32)
        head = _ridge(embeddings, logits, _COPY_RIDGE)
        errors = apply_head(head, embeddings) - logits
        return head, 1 - float(errors.var(axis=0).sum() / max(1e-9, logits.var(axis=0).sum()))


def apply_head(head: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """(examples, classes) scores."""
    return embeddings @ head[:-1] + head[-1]


def _ridge(
    embeddings: np.ndarray, targets: np.ndarray, penalty: float, weights: np.ndarray | None = None
) -> np.ndarray:
    alpha = penalty * max(1e-6, float(embeddings.var(axis=0).sum()))
    model = Ridge(alpha).fit(embeddings, targets, weights)
    return np.vstack([model.coef_.reshape(targets.shape[1], -1).T, model.intercept_])


def label_head(embeddings: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """A head that gives these examples a mean of 0, and each class's positives 1 more than its negatives.

    So a weight means the same for a class of three examples and for one of 500.
    """
    if not len(embeddings):
        return np.zeros((embeddings.shape[1] + 1, targets.shape[1]), np.float32)
    centred = (targets - targets.mean(axis=0)).astype(np.float32)
    head = _ridge(embeddings, centred, _RIDGE, weights)
    gaps = (apply_head(head, embeddings) * centred).mean(axis=0) / centred.var(axis=0).clip(min=1e-9)
    return head / np.where(gaps > 1e-4, gaps, np.inf)


def stack_heads(
    others: np.ndarray, embeddings: np.ndarray, targets: np.ndarray, groups: Sequence[str], known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add a head on labelled windows to the teacher's and the focal one, with weights that are fitted out of fold.

    Each class starts from its share of the windows. Classes that the teacher has `known`, and the rest, get weights of
    their own. Returns the sum, and the former's weights.
    """
    heads = np.stack([*others, label_head(embeddings, targets)])
    heads[:, -1] = -embeddings.mean(axis=0) @ heads[:, :-1]
    scores = np.stack([apply_head(head, embeddings) for head in heads])
    folds = pd.factorize(np.array(groups))[0] % _INNER_FOLDS
    for fold in np.unique(folds):
        trains = folds != fold
        scores[-1, ~trains] = apply_head(label_head(embeddings[trains], targets[trains]), embeddings[~trains])
    # A class that is heard in one fold alone cannot be found out of fold, whatever its head is worth.
    can_judge = (pd.DataFrame(targets).groupby(folds).any().sum() > 1).to_numpy()
    base_rates = logit((targets.sum(axis=0) + _PSEUDO_COUNT) / (len(targets) + 2 * _PSEUDO_COUNT))

    total = np.zeros_like(heads[0])
    chosen = {}
    for is_known, usual in _USUAL_WEIGHTS.items():
        columns = known == is_known
        judges = columns & can_judge
        chosen[is_known], bias = _fit_weights(scores[:, :, judges], base_rates[judges], targets[:, judges], usual)
        total[:, columns] = np.tensordot(chosen[is_known], heads[:, :, columns], 1)
        total[-1, columns] += base_rates[columns] + bias
    return total, chosen[True]


def _fit_weights(
    scores: np.ndarray, offsets: np.ndarray, targets: np.ndarray, usual: np.ndarray
) -> tuple[np.ndarray, float]:
    """A logistic regression of (windows, classes) `targets` on (heads, windows, classes) `scores`, plus `offsets`.

    Its weights stay positive, and near the `usual` ones. Returns them, and a bias.
    """
    inputs = np.stack([*(scores * usual[:, None, None]), np.ones_like(targets)], axis=-1)
    start = np.r_[np.ones(len(usual)), 0]

    def loss_and_gradient(factors: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ factors + offsets
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + _PRIOR / 2 * np.square(factors - start).sum()
        return loss, np.tensordot(expit(logits) - targets, inputs, 2) + _PRIOR * (factors - start)

    factors = minimize(loss_and_gradient, start, jac=True, bounds=[(0.05, None)] * len(usual) + [(None, None)]).x
    return factors[:-1] * usual, factors[-1]
