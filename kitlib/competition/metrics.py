"""The competitions' metrics. `truth` is boolean, and all arrays are (windows, classes).

`foreign` counts, per window, the true labels that are outside the class list: no prediction can find them.
A metric with nothing to judge is NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kitlib.base.errors import blaming

Counts = np.ndarray | int
OwnMetric = Callable[[np.ndarray, np.ndarray], float]  # of truth and scores; higher is better


def class_auc(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """ROC-AUC per class: the share of (positive, negative) pairs in the right order, ties counting half."""
    aucs = np.full(truth.shape[1], np.nan)
    positives = truth.sum(axis=0)
    judged = np.flatnonzero((positives > 0) & (positives < len(truth)))
    # One sort and a lookup of the few positives: the search calls this thousands of times.
    columns = scores.T[judged]
    for index, true, column, ordered in zip(judged, truth.T[judged], columns, np.sort(columns, axis=1)):
        found = column[true]
        count = int(positives[index])
        below = (ordered.searchsorted(found, "left") + ordered.searchsorted(found, "right")).sum() / 2
        aucs[index] = (below - count**2 / 2) / (count * (len(truth) - count))
    return aucs


def macro_auc(truth: np.ndarray, scores: np.ndarray, foreign: Counts = 0) -> float:
    """2024 onward: the mean ROC-AUC over the classes that have positives (and negatives)."""
    return _mean(class_auc(truth, scores))


def class_ap(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Average precision per class: of the windows that score at least as high as a positive, the share that are."""
    precisions = np.full(truth.shape[1], np.nan)
    for index in np.flatnonzero(truth.any(axis=0)):
        column = scores[:, index]
        found = np.sort(column[truth[:, index]])
        hits = len(found) - found.searchsorted(found)
        calls = len(column) - np.sort(column).searchsorted(found)
        precisions[index] = np.mean(hits / calls)
    return precisions


def cmap(truth: np.ndarray, scores: np.ndarray, foreign: Counts = 0) -> float:
    """The mean average precision over the classes that have positives. Unlike AUC, it feels every false alarm."""
    return _mean(class_ap(truth, scores))


def padded_cmap(truth: np.ndarray, scores: np.ndarray, foreign: Counts = 0) -> float:
    """2023: `cmap` after adding five rows of ones to both arrays."""
    padding = np.ones((5, truth.shape[1]))
    return cmap(np.vstack([truth, padding]) > 0, np.vstack([scores, padding]))


def balanced_accuracy(truth: np.ndarray, decisions: np.ndarray, foreign: Counts = 0) -> float:
    """2022, without its hidden row mask: the mean over classes of (true positive rate + true negative rate) / 2."""
    with np.errstate(invalid="ignore"):
        rates = [(side & (decisions == truth)).sum(axis=0) / side.sum(axis=0) for side in (truth, ~truth)]
    return _mean((rates[0] + rates[1]) / 2)


def row_f1(truth: np.ndarray, decisions: np.ndarray, foreign: Counts = 0) -> float:
    """2021: the mean over windows of 2 |true and predicted| / (|true| + |predicted|), with `nocall` as a label."""
    hits, labels = _hits_and_labels(truth, decisions, foreign)
    return _mean(2 * hits / labels)


def pooled_f1(truth: np.ndarray, decisions: np.ndarray, foreign: Counts = 0) -> float:
    """Schlüter 2021: the F-score of counts added up over all windows and classes, `nocall` included."""
    hits, labels = _hits_and_labels(truth, decisions, foreign)
    return float(2 * hits.sum() / labels.sum()) if len(truth) else np.nan


def _hits_and_labels(truth: np.ndarray, decisions: np.ndarray, foreign: Counts) -> tuple[np.ndarray, np.ndarray]:
    true = truth.sum(axis=1) + foreign
    predicted = decisions.sum(axis=1)
    hits = (truth & decisions).sum(axis=1) + ((true == 0) & (predicted == 0))
    return hits, np.maximum(true, 1) + np.maximum(predicted, 1)


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


class Metric(NamedTuple):
    label: str
    function: Callable[[np.ndarray, np.ndarray, Counts], float]
    decisions: bool  # whether it judges yes or no, and not scores


METRICS = {
    "macro_auc": Metric("macro AUC", macro_auc, False),
    "padded_cmap": Metric("padded cmAP", padded_cmap, False),
    "balanced_accuracy": Metric("balanced accuracy", balanced_accuracy, True),
    "row_f1": Metric("row-wise F1", row_f1, True),
    "pooled_f1": Metric("pooled F-score", pooled_f1, True),
}


def get_metric(metric: str | OwnMetric, decisions: bool = False) -> Metric:
    """One of `METRICS`, or a user's function. That judges what is submitted: scores, or else `decisions`."""
    if isinstance(metric, str):
        return METRICS[metric]
    label = getattr(metric, "__name__", "metric")

    def function(truth: np.ndarray, values: np.ndarray, foreign: Counts) -> float:
        rule = (
            f"must give one number for two arrays of shape {truth.shape}, in which some classes may have no positives"
        )
        with blaming(f"{label}(truth, scores) {rule}"):
            return float(metric(truth.copy(), values.copy()))

    return Metric(label, function, decisions)
