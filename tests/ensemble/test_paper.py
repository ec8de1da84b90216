"""Where the kit follows Schlüter 2021 in combining members, and where docs/schluter-2021.md says that it does not."""

import dataclasses

import numpy as np
import pytest
import torch
from simulated import simulated

import kitlib
from kitlib.ensemble.search import remove_at_random, search
from kitlib.inference.blend import Blend
from kitlib.inference.postprocessing import PostProcessing, Scores, Stage, answer, pool_windows
from kitlib.inference.timeline import Timeline
from kitlib.models.frontend import FrontEnd


def calling(start_s, end_s, rule, logit=4):
    """A member's scores for two minutes, in which it hears one class from `start_s` to `end_s`."""
    times = np.arange(0.5, 120)
    logits = np.where((start_s < times) & (times < end_s), logit, -20).astype("f4")[:, None]
    return pool_windows(Timeline(times, logits, np.ones_like(logits), logits, np.ones(1, "f4")), 24, 5, rule)


def in_the_set(members, rule):
    return answer(members, rule, Stage([1] * len(members), window_threshold=-99), decide=True).any(axis=1)


def test_members_must_agree_on_a_half_minute_for_the_species_set():
    rule = PostProcessing()
    early, late = calling(0, 10, rule), calling(100, 110, rule)
    two_files = [Scores.join([early, late]), Scores.join([late, late])]
    assert in_the_set(two_files, rule).tolist() == [False] * 24 + [True] * 24
    assert in_the_set([member.only(np.array([False, True])) for member in two_files], rule).all()


def test_the_first_long_window_is_as_long_as_the_others():
    first, middle = (calling(start, start + 10, PostProcessing()).species.max() for start in (0, 50))
    assert first == pytest.approx(middle) == pytest.approx(4 + np.log(10 / 30))


def test_a_blend_stored_without_the_setting_keeps_its_species_set():
    oof = simulated([("a", 1, 2)], files=2, year=2021)
    stored = Blend.of(oof.competition, oof.members, PostProcessing()).to_json()
    assert Blend.from_json(stored, "new").rule == PostProcessing()
    del stored["rule"]["species_set"]
    rule = Blend.from_json(stored, "old").rule
    assert in_the_set([calling(0, 10, rule), calling(100, 110, rule)], rule).all()
    assert calling(0, 10, rule).species.max() == pytest.approx(4 + np.log(10 / 15))


def test_removal_retunes_the_thresholds():
    """The paper's species threshold would reject all that these members find, whichever is removed."""
    oof = simulated([("a", 1, 4), ("bad", 1, -3), ("b", 1, 4)], year=2021)
    lowered = {
        member: [[dataclasses.replace(line, logits=line.logits - 3, peaks=line.peaks - 3)] for (line,) in files]
        for member, files in oof.timelines.items()
    }
    kept = remove_at_random(dataclasses.replace(oof, timelines=lowered), PostProcessing())
    assert [member.name for member in kept] == ["a", "b"]


def test_the_survivors_of_removal_are_equal_and_cut_at_the_time_limit():
    oof = simulated([("weak", 1, 1.5), ("dear", 1000, 2), ("strong", 1, 2.5)])
    assert remove_at_random(oof, PostProcessing()) == oof.members
    blend = search(oof, method="removal")
    assert [member.name for member in blend.members] == ["strong", "weak"] and blend.stages[-1].weights == [1, 1]


@pytest.mark.parametrize("median", ["on", "offset"])
def test_damping_is_refused_where_the_median_would_cancel_it(median):
    with pytest.raises(kitlib.KitError, match="damping does nothing .* needs median='off'"):
        kitlib.get_recipe("b0", median=median, damping=0.5)


@pytest.mark.parametrize(("name", "acts"), [("vanilla", True), ("b0", False)])
def test_the_median_cancels_damping_of_logarithms_only(name, acts):
    torch.manual_seed(0)
    recipe, waves = kitlib.get_recipe(name), torch.randn(8, 32_000) / 10
    front_ends = [FrontEnd(dataclasses.replace(recipe, damping=share)) for share in (0, 1)]
    plain, damped = (front.denoise(front.mel(waves)) for front in front_ends)
    assert ((damped - plain).norm() / plain.norm() > 0.01) == acts
