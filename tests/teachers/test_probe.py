"""How far a probe trusts each of its heads, on made-up embeddings in which dimension k is class k's call."""

import numpy as np
import pytest

from kitlib.competition.metrics import macro_auc
from kitlib.teachers.probe import apply_head, label_head, stack_heads

CLASSES = 4
DIMENSIONS = 200
RIGHT = np.eye(DIMENSIONS + 1, CLASSES)
WRONG = np.eye(DIMENSIONS + 1, CLASSES, -CLASSES)


def windows(count, seed=0):
    rng = np.random.default_rng(seed)
    targets = (rng.random((count, CLASSES)) < 0.3).astype(np.float32)
    return rng.normal(size=(count, DIMENSIONS)) + 2 * targets @ RIGHT[:-1].T, targets


def stacked(teacher, embeddings, targets, groups=None, known=True):
    groups = range(len(targets)) if groups is None else groups
    return stack_heads(np.stack([teacher, 0 * teacher]), embeddings, targets, groups, np.full(CLASSES, known))


def auc_on_new_windows(head):
    embeddings, targets = windows(2000, seed=1)
    return macro_auc(targets > 0, apply_head(head, embeddings))


def test_a_good_teacher_outweighs_few_labels_though_they_fit_themselves_better():
    embeddings, targets = windows(40)
    assert auc_on_new_windows(label_head(embeddings, targets)) < 0.8
    assert auc_on_new_windows(stacked(RIGHT, embeddings, targets)[0]) > auc_on_new_windows(RIGHT) - 0.03


def test_a_wrong_teacher_gives_way_to_the_labels():
    head, (teacher_weight, _, _) = stacked(WRONG, *windows(600))
    assert teacher_weight < 0.25 and auc_on_new_windows(head) > auc_on_new_windows(label_head(*windows(600))) - 0.01


def test_labels_that_only_tell_their_site_are_not_trusted():
    rng = np.random.default_rng(0)
    sites = np.arange(400) // 20
    embeddings = rng.normal(size=(20, DIMENSIONS))[sites] + rng.normal(size=(400, DIMENSIONS))
    targets = (rng.random((20, CLASSES)) < 0.4).astype(np.float32)[sites]
    by_site, by_window = (stacked(0 * RIGHT, embeddings, targets, groups)[1][2] for groups in (sites, None))
    assert by_site < by_window / 2


@pytest.mark.parametrize("sites", [1, 3])
def test_a_class_that_one_site_alone_has_is_still_learnt(sites):
    embeddings, targets = windows(900)
    groups = targets.any(axis=1) * (sites > 1) + 2 * (np.arange(900) % 2) * ~targets.any(axis=1) * (sites > 1)
    head, _ = stacked(0 * RIGHT, embeddings, targets, groups, known=False)
    embeddings, targets = windows(2000, seed=1)
    assert (apply_head(head, embeddings) > 0)[targets > 0].mean() > 0.6 and auc_on_new_windows(head) > 0.88


def test_a_head_has_one_scale_and_is_zero_where_the_labels_never_differ():
    embeddings, targets = windows(50)
    targets[:, 2:] = [0, 1]
    scores = apply_head(label_head(embeddings, targets), embeddings)
    for column, present in zip(scores.T[:2], targets.T > 0):
        assert column[present].mean() - column[~present].mean() == pytest.approx(1, abs=1e-4)
    assert not scores[:, 2:].any()
