"""From timelines to answers."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit, logit, logsumexp

from kitlib.inference.chunks import compute_timelines
from kitlib.inference.postprocessing import (
    ABSENT,
    STEPS,
    PostProcessing,
    Scores,
    Stage,
    answer,
    member_scores,
    pool_windows,
    probabilities,
    ranks,
)
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline, count_windows


def timeline(times, logits, sharpness=1.0, classes=()):
    logits = np.array(logits, np.float32).reshape(len(times), -1)
    return Timeline(
        np.array(times, float),
        logits,
        np.ones((len(times), 1), "f4"),
        logits,
        np.array([sharpness], "f4"),
        classes=classes,
    )


def scores(windows, counts=None):
    windows = np.array(windows, float)
    counts = np.array(counts or [len(windows)])
    return Scores(windows, np.maximum.reduceat(windows, counts.cumsum() - counts).repeat(-(-counts // 3), 0), counts)


@pytest.mark.parametrize("seed", range(15))
def test_pooling_matches_its_definition_also_after_condensing(seed):
    rng = np.random.default_rng(seed)
    times, a = np.cumsum(rng.uniform(0, 1, 100)), rng.choice([0, 0.3, 1, 8, np.inf])
    line = timeline(times, rng.normal(0, 10, (100, 3)), a)
    starts = 2.5 * rng.integers(0, 12, 20)
    ends = starts + 2.5 * rng.integers(1, 9, 20)
    inside = [line.logits[(start <= times) & (times < end)] for start, end in zip(starts, ends)]
    define = {0: lambda x: x.mean(0), np.inf: lambda x: x.max(0)}.get(
        a, lambda x: (logsumexp(a * x, 0) - np.log(len(x))) / a
    )
    for pooled in (line.pool(starts, ends), line.condensed(2.5).pool(starts, ends)):
        np.testing.assert_allclose(pooled.logits, [define(x) for x in inside], atol=1e-4)
        np.testing.assert_array_equal(pooled.peaks, [x.max(0) for x in inside])


def test_a_window_without_a_stamp_takes_the_nearest():
    pooled = timeline([6, 22], [1, 2]).pool(np.arange(0.0, 30, 5), np.arange(5.0, 35, 5))
    assert pooled.logits[:, 0].tolist() == [1, 1, 1, 2, 2, 2]


def test_a_chunk_without_stamps_condenses_to_nothing():
    line = timeline([6, 22], [1, 2])
    joined = Timeline.join([line.between(0, 5).condensed(2.5), line.condensed(2.5)])
    assert joined.times.tolist() == [6.25, 21.25] and joined.logits[:, 0].tolist() == [1, 2]


def test_windows_are_counted_with_a_little_slack():
    assert [count_windows(seconds, 5) for seconds in (0.04, 59.996, 60, 60.004, 61, 600)] == [1, 12, 12, 12, 13, 120]


def test_the_two_level_rule_keeps_weak_calls_of_established_species_only():
    times, logits = np.arange(0.5, 600), np.full((600, 2), -20.0)
    logits[100:110, 0], logits[400:405] = 2, -1  # a clear stretch of the first species; a faint one of both
    member = pool_windows(timeline(times, logits), 120, 5, PostProcessing())
    assert member.species[:, 0].max() == pytest.approx(2 + np.log(10 / 30), abs=1e-4)
    stage = Stage([1], window_threshold=logit(0.18), species_threshold=0)
    assert np.argwhere(answer([member], PostProcessing(), stage, True)).tolist() == [[20, 0], [21, 0], [80, 0]]
    assert answer([member], PostProcessing(two_level=False), stage, True)[80].all()


def test_max_pooling_and_overlap():
    line = timeline([1, 4, 6, 9], [0, 4, 0, 0], sharpness=0)
    assert pool_windows(line, 2, 5, PostProcessing(pooling="max")).windows[:, 0].tolist() == [4, 0]
    assert pool_windows(line, 2, 5, PostProcessing(overlap=True)).windows[:, 0].tolist() == [2, 0.5]


def test_rivalry_lowers_the_classes_that_a_call_lifted_along():
    odds = np.array([[90, 9], [1e-3, 1e-3]])  # a call of the first class, then none
    line = dataclasses.replace(timeline([1, 6], np.log(odds)), softmax=True).condensed(2.5)
    raw, halfway, shares = (np.exp(pool_windows(line, 2, 5, PostProcessing(rivalry=r)).windows) for r in (0, 0.5, 1))
    np.testing.assert_allclose(raw, odds, rtol=1e-5)
    np.testing.assert_allclose(halfway, [[9, 0.9], [1e-3, 1e-3]], rtol=3e-3)
    np.testing.assert_allclose(shares, [[0.9, 0.09], [1e-3, 1e-3]], rtol=3e-3)
    assert pool_windows(timeline([1], [[5, 4]]), 1, 5, PostProcessing()).windows.tolist() == [
        [5, 4]
    ]  # not from a softmax
    huge = dataclasses.replace(timeline([1, 6], [[400, 0], [-400, -400]]), softmax=True)
    assert pool_windows(huge, 2, 5, PostProcessing()).windows.tolist() == [[200, -200], [-400, -400]]


def test_a_lifted_file_is_lowered_and_a_quiet_one_is_not():
    quiet = np.log(0.05 / 5)  # five classes that can be heard, one that is ruled out, and one that is unknown
    offsets = np.array([[9, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    heard = np.vstack([quiet + 4 + offsets, quiet - 2 + offsets])
    member = scores(np.column_stack([heard, np.full(4, ABSENT + 1e-6), np.full(4, np.nan)]), [2, 2])
    lowered = logit(probabilities(member, PostProcessing(file_floor=0.5)))
    np.testing.assert_allclose(lowered[:, :5], np.vstack([quiet + 2 + offsets, quiet - 2 + offsets]))
    assert np.isnan(lowered[:, 6]).all() and np.array_equal(member.windows[:, :5], heard)
    assert probabilities(scores([[3, 3], [3, 0]]), PostProcessing(file_floor=1))[0, 0] == expit(
        3
    )  # too few classes to tell


def test_smoothing_and_scaling_stay_inside_each_file():
    member = scores(logit([[0.1], [0.9], [0.1], [0.5], [0.5]]), [3, 2])
    assert probabilities(member, PostProcessing(smoothing=0.5))[:, 0] == pytest.approx([0.3, 0.5, 0.3, 0.5, 0.5])
    assert probabilities(member, PostProcessing(file_max=1))[:, 0] == pytest.approx([0.09, 0.81, 0.09, 0.25, 0.25])


def test_logits_are_averaged_over_the_members_that_know_a_class():
    both = member_scores([timeline([1], [[4, 0]], classes="ba")], 1, 5, PostProcessing(), list("abc"))
    only_b = member_scores([timeline([1], [[0]], classes="b")], 1, 5, PostProcessing(), list("abc"))
    assert answer([both, only_b], PostProcessing(), Stage([1, 3]), False)[0] == pytest.approx([0.5, expit(1), 0])
    local = member_scores([timeline([1], [[4, 4]], classes="ab")], 1, 5, PostProcessing(), list("ab"), possible=["b"])
    assert answer([local], PostProcessing(), Stage([1]), True).tolist() == [[False, True]]


def test_voting_differs_from_averaging():
    members, stage = [scores([[9]]), scores([[-1]]), scores([[-1]])], Stage([1, 1, 1], 0)
    assert (
        answer(members, PostProcessing(), stage, True).all()
        and not answer(members, PostProcessing(combine="vote"), stage, True).any()
    )


def test_rank_blending_averages_ties():
    assert ranks(np.array([[5.0], [1], [5], [0]]))[:, 0] * 5 == pytest.approx([3.5, 2, 3.5, 1])
    members = [scores([[0], [10], [20]]), scores([[0.2], [0.1], [0.1]])]
    assert answer(members, PostProcessing(combine="rank"), Stage([1, 1]), False)[:, 0] * 4 == pytest.approx(
        [2, 1.75, 2.25]
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_timeline_does_not_depend_on_how_the_audio_arrives(trained, seed):
    rng, networks = np.random.default_rng(seed), [Run.open(trained / "runs" / n).network() for n in ("first", "second")]
    samples = rng.normal(0, 0.1, [1, 900, 160_000, 160_700, 555_555, 800_000][seed]).astype("f4")
    together = compute_timelines(networks, np.split(samples, np.sort(rng.integers(0, len(samples), 7))))
    for network, line in zip(networks, together):
        (alone,) = compute_timelines([network], [samples])
        assert len(line.times) and np.isfinite(line.logits).all() and (np.diff(line.times) > 0).all()
        np.testing.assert_array_equal(line.times, alone.times)
        np.testing.assert_allclose(line.logits, alone.logits, atol=1e-4)


def test_every_setting_of_the_rule_is_described_as_a_step():
    assert set(STEPS) == set(PostProcessing.names())
