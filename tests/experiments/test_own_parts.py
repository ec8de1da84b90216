"""When a user's own code is taken for the same, and when the kit asks."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import kitlib
from kitlib import KitError
from kitlib.ensemble.members import join_folds
from kitlib.experiments.own_parts import _pickled, _repeated_trial, behaviour, describe_parts, doubt
from kitlib.training import losses

BRIEF = kitlib.get_recipe("demo", steps=2, batch_size=4, excerpt_s=1, validation_clips=2, backgrounds=2)


class Config:
    def __init__(self, **values):
        vars(self).update(values)


def mixup(alpha):
    beta = torch.distributions.Beta(alpha, alpha)

    def mix(waves, targets):
        share = beta.sample((len(waves), 1))
        return waves.lerp(waves.roll(1, 0), share), targets.lerp(targets.roll(1, 0), share)

    return mix


def loss_with(cfg):
    calls = []

    def loss(logits, targets):
        calls.append(cfg.name)
        return losses.bce(logits, targets) * (2 if len(calls) > cfg.warm_up else 1)

    return loss


def shifted(most):
    rng = np.random.default_rng()
    return lambda waves, targets: (waves.roll(int(rng.integers(most)), 1), targets)


def weighted(*weights):
    return nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(weights))


def with_dropout(rate):
    return lambda bands, outputs: nn.Sequential(nn.Conv2d(1, outputs, (bands, 3)), nn.Dropout(rate))


def test_another_value_inside_an_object_is_asked_about_and_a_skip_says_why(demo, tmp_path, capsys):
    run = kitlib.train(demo, BRIEF, tmp_path / "run", augmentation=mixup(0.2))
    assert kitlib.train(demo, BRIEF, run.folder, augmentation=mixup(0.2)).info == run.info
    assert "run is finished, and is skipped: it has the same settings" in capsys.readouterr().out
    with pytest.raises(KitError, match="your augmentation gives other results on a fixed trial.*same_code=True"):
        kitlib.train(demo, BRIEF, run.folder, augmentation=mixup(8.0))
    with pytest.raises(KitError, match=r"own parts \['augmentation'\] -> \[\]"):
        kitlib.train(demo, BRIEF, run.folder, same_code=True)


def test_folds_whose_loss_reads_the_runs_name_are_one_member_and_a_late_setting_is_noticed(demo, tmp_path):
    runs = [
        kitlib.train(demo, BRIEF, tmp_path / name, fold=fold, loss=loss_with(Config(name=name, warm_up=500)))
        for fold, name in enumerate("ab")
    ]
    assert list(join_folds(runs).values()) == [runs]
    with pytest.raises(KitError, match="your loss has cfg.warm_up 500 -> 900"):
        kitlib.train(demo, BRIEF, runs[0].folder, loss=loss_with(Config(name="a", warm_up=900)))


@pytest.mark.parametrize(
    ("name", "make", "one", "other"),
    [
        ("augmentation", mixup, [0.2], [0.4]),
        ("augmentation", shifted, [100], [200]),
        ("loss", weighted, [1.0, 1.0, 1.0], [1.0, 1.0, 1.5]),
        ("predictor", with_dropout, [0.1], [0.2]),
    ],
)
def test_the_trial_tells_values_apart_wherever_they_are_kept(name, make, one, other):
    first, again, changed = (
        {"source": "", "values": {}, "trial": _repeated_trial(name, _pickled(make(*values)), BRIEF, 3)}
        for values in (one, one, other)
    )
    assert not doubt(first, again) and "other results" in doubt(first, changed)
    assert behaviour(first) == behaviour(again) != behaviour(changed)


def seldom(waves, targets, p=0.01):
    return (-waves if torch.rand(()) < p else waves), targets


class Late:
    def __init__(self, after):
        self.cfg = {"after": after}
        self.calls = 0

    def __call__(self, waves, targets):
        self.calls += 1
        return (-waves if self.calls > self.cfg["after"] else waves), targets


def test_values_that_the_trial_cannot_see_are_noticed_in_a_partial_or_a_dict():
    parts = [partial(seldom, p=0.001), partial(seldom, p=0.002), Late(500), Late(900)]
    rare, less_rare, early, late = (describe_parts({"augmentation": one}, BRIEF, 3)["augmentation"] for one in parts)
    assert doubt(rare, less_rare) == "has p 0.001 -> 0.002" and behaviour(rare) != behaviour(less_rare)
    assert doubt(early, late) == 'has self.cfg {"after": 500} -> {"after": 900}'


def test_a_part_that_cannot_be_repeated_is_always_asked_about_and_no_part_is_disturbed():
    calls = []

    def augmentation(waves, targets):
        calls.append(1)
        return waves * np.random.default_rng().random(), targets

    described = describe_parts({"augmentation": augmentation}, BRIEF, 3)["augmentation"]
    assert "no repeatable trial" in doubt(described, described) and not calls


def test_an_edit_that_the_trial_cannot_see_is_asked_about():
    def first(logits, targets):
        return losses.bce(logits, targets) * logits.mean()

    def second(logits, targets):
        return losses.bce(logits, targets) * logits.mean().detach()

    assert (
        doubt(*(describe_parts({"loss": loss}, BRIEF, 3)["loss"] for loss in (first, second))) == "has another source"
    )


def test_an_examples_weight_acts_whatever_the_shape_of_the_loss():
    logits = torch.randn(3, 3, requires_grad=True)
    weights = torch.tensor([0, 0.5, 2])
    [expected] = torch.autograd.grad((losses.bce(logits, torch.eye(3)) * weights).mean(), logits)
    for loss in (losses.bce, nn.BCEWithLogitsLoss(), nn.BCEWithLogitsLoss(reduction="none")):
        [gradient] = torch.autograd.grad(losses.mean_loss(loss, logits, torch.eye(3), weights), logits)
        torch.testing.assert_close(gradient, expected)


def test_a_loss_over_pairs_only_ever_gets_whole_batches(demo, tmp_path):
    sizes = set()

    def loss(logits, targets):
        sizes.add(len(logits))
        return (logits[targets < 0.5][:, None] - logits[targets >= 0.5]).sigmoid().mean()

    run = kitlib.train(demo, BRIEF.replace(validation_clips=12), tmp_path / "run", loss=loss)
    assert sizes == {4} and 0 < run.history["validation_loss"].item() < 1
