"""Which runs are one member, and how unlike members blend."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from simulated import simulated

import kitlib
from kitlib import KitError, plots
from kitlib.ensemble.members import far_enough, join_folds, shipped
from kitlib.ensemble.scales import without_lifting_the_flat
from kitlib.ensemble.tuning import calibrate, fit
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.priors import Priors
from kitlib.inference.run_info import complete
from kitlib.teachers.pseudo_labels import PseudoLabels

BRIEF = kitlib.get_recipe("demo", steps=2, batch_size=2, validation_clips=2, backgrounds=2)


def names(groups):
    return sorted([run.name for run in own] for own in groups.values())


def test_only_one_experiment_is_joined_and_member_names_it(demo, trained, tmp_path):
    teachers, recipe = kitlib.find_runs(trained), BRIEF.replace(pseudo_share=0.3)
    rounds = [
        kitlib.pseudo_label(demo, teachers, [name], work_dir=trained).save(tmp_path / "pseudo_labels")
        for name in ("first", "second", "second")
    ]
    assert [folder.name for folder in rounds] == ["pseudo_labels", "pseudo_labels-2", "pseudo_labels-2"]
    plan = {"round1-0": (0, rounds[0]), "round2-0": (0, rounds[1]), "round2-all": ("all", rounds[1])}
    runs = [
        kitlib.train(demo, recipe, tmp_path / "runs" / name, fold=fold, pseudo_labels=labels)
        for name, (fold, labels) in plan.items()
    ]
    assert [
        kitlib.workspace.pseudo_labels_for(tmp_path / "runs" / name, tmp_path) for name in ("round1-0", "new")
    ] == rounds[:2]
    table = kitlib.search(kitlib.predict_oof(demo, runs, tmp_path), weights={"round1-0": 2, "round2-all": 1}).table()
    assert table[["weight", "scored by", "ships"]].to_numpy().tolist() == [
        [2, "round1-0", "round1-0"],
        [1, "round2-0", "round2-all"],
    ]

    fewer = dataclasses.replace(demo, recordings=demo.recordings[1:])
    other = kitlib.train(fewer, recipe, tmp_path / "runs/fewer-all", fold="all", pseudo_labels=rounds[0])
    assert names(join_folds([runs[0], other])) == [["fewer-all"], ["round1-0"]]
    named = [
        kitlib.train(data, recipe, run.folder, fold=run.info["fold"], pseudo_labels=rounds[0], member="ours")
        for data, run in [(demo, runs[0]), (fewer, other)]
    ]
    assert join_folds(named) == {"ours": named}
    with pytest.raises(KitError, match="'ours' has one fold twice"):
        join_folds([*named, kitlib.Run(tmp_path / "twin", named[0].info)])


def test_format_1_runs_are_not_joined_by_name_order(tmp_path):
    plan = {"round1-0": 0, "round2-0": 0, "round2-all": "all"}
    runs = [
        kitlib.Run(tmp_path / name, complete({"family": "one", "fold": fold, "state": "finished", "split": "0.1.0"}))
        for name, fold in plan.items()
    ]
    assert names(join_folds(runs)) == [[name] for name in plan] and len(join_folds(runs[1:])) == 1


def test_a_blend_of_all_folds_teaches_fold_by_fold_and_a_kill_loses_no_scoring(demo, tmp_path, monkeypatch, capsys):
    runs = [kitlib.train(demo, BRIEF, tmp_path / f"runs/t{fold}", fold=fold) for fold in (0, 1, "all")]
    blend = kitlib.search(kitlib.predict_oof(demo, runs, tmp_path))
    labels = PseudoLabels.load(
        kitlib.pseudo_label(demo, runs, blend, work_dir=tmp_path).save(tmp_path / "labels"), demo.classes
    )
    assert [labels.for_fold(fold).teachers for fold in (0, 1, 2, "all")] == [["t0"], ["t1"], ["t0", "t1"], ["tall"]]
    assert "Fold 1 is labelled by t1. Labelled sites that can still judge a student: S03" in capsys.readouterr().out
    student = kitlib.train(
        demo, BRIEF.replace(pseudo_share=0.3), tmp_path / "runs/s", fold=1, pseudo_labels=tmp_path / "labels"
    )
    assert set(kitlib.predict_oof(demo, [student], tmp_path).files["site"]) == {"S03"}
    monkeypatch.delattr("kitlib.inference.network.Network.run_for")
    np.testing.assert_array_equal(kitlib.pseudo_label(demo, runs, blend, work_dir=tmp_path).targets, labels.targets)


def test_a_specialist_counts_for_its_classes_and_a_foreign_run_stops_nothing(demo, trained, tmp_path):
    frogs = kitlib.train(
        demo, kitlib.get_recipe("demo", steps=40, taxa="amphibia", classes=["47158SON01"]), tmp_path / "frogs"
    )
    first = kitlib.Run.open(trained / "runs/first")
    foreign = kitlib.Run(
        tmp_path / "pretrained",
        first.info | {"family": "x", "network": first.info["network"] | {"classes": list("abcdefgh")}},
    )
    shutil.copytree(first.folder, foreign.folder)
    runs = [first, frogs, foreign]
    table = kitlib.run_table(demo, runs, tmp_path)
    assert frogs.spec.classes == ["0123", "47158son01"] and table.loc["frogs", "AUC"] > 0.8
    assert table.loc["frogs", "AUC"] == table.loc["frogs", ["AUC Amphibia", "AUC Insecta"]].mean()
    oof = kitlib.predict_oof(demo, runs, tmp_path)
    assert "pretrained is left out" in oof.notes[0]
    both, alone = (oof.answer(Blend.of(demo, members, PostProcessing())) for members in (oof.members, oof.members[:1]))
    assert list(np.isclose(both, alone).all(axis=0)) == [False, False, *[True] * 6]
    with pytest.raises(KitError, match="Did you mean 'Amphibia'"):
        kitlib.train(demo, BRIEF.replace(taxa=["amphibians"]), tmp_path / "x")


def test_the_only_member_that_knows_a_class_is_shipped_though_it_scores_badly():
    oof = simulated([("good", 1, 3), ("poor", 1, -3)])
    oof.members[0].classes.remove("c5")
    for lines in oof.timelines[oof.members[0]]:
        lines[0] = dataclasses.replace(lines[0], classes=[*lines[0].classes[:-1], "foreign"])
    oof.windows["labels"] = [tuple(set(labels) - {"c5"}) for labels in oof.windows["labels"]]
    blend = kitlib.search(oof)
    assert blend.stages[-1].weights == [1, 0.01] and blend.report["tuning_scores"][1] > 0.95


def test_members_of_different_scales_blend_like_standardised_ones():
    oof = simulated([("a", 1, 1), ("b", 1, 1)])
    plain = fit(oof, oof.members, PostProcessing())[1]
    scaled = [[dataclasses.replace(line, logits=10 * line.logits + 5)] for (line,) in oof.timelines[oof.members[1]]]
    for spread, loses in [(10, False), (1, True)]:
        members = [oof.members[0], dataclasses.replace(oof.members[1], spread=spread)]
        other = dataclasses.replace(oof, timelines=dict(zip(members, [oof.timelines[members[0]], scaled])), _pooled={})
        assert (fit(other, members, PostProcessing())[1] < plain - 0.001) == loses


def test_spreads_are_measured_for_unlike_members_only(demo, trained, tmp_path):
    runs = kitlib.find_runs(trained)
    assert kitlib.predict_oof(demo, runs, trained).members[0].classes == demo.classes
    assert [member.spread for member in kitlib.predict_oof(demo, runs, trained).members] == [1, 1]
    fresh = kitlib.train(demo, BRIEF.replace(loss="softmax"), tmp_path / "fresh")
    learnt, flat = (member.spread for member in kitlib.predict_oof(demo, [runs[0], fresh], tmp_path).members)
    assert flat > 3 * learnt > 0  # so it counts less


def test_a_flat_member_is_not_lifted():
    spreads = without_lifting_the_flat({"outside": 3.1, "trained": 1.2, "begun": 0.1, "constant": 0.0})
    assert spreads == {"outside": 3.1, "trained": 1.2, "begun": 10, "constant": 1000}
    assert without_lifting_the_flat({"a": 0.2, "b": 0.1}) == {"a": 0.2, "b": 0.1}
    assert without_lifting_the_flat({"a": 0.0, "b": 0.0}) == {}


def with_logits(oof, name, change):
    """`oof`, with `change` applied to each timeline of a member."""
    for lines in next(files for member, files in oof.timelines.items() if member.name == name):
        lines[0] = change(lines[0])
    return oof


def knowing(oof, name, count):
    """`oof`, in which a member knows only its first `count` classes."""
    del next(member for member in oof.members if member.name == name).classes[count:]
    classes = [*oof.competition.classes[:count], *[""] * (len(oof.competition.classes) - count)]
    return with_logits(oof, name, lambda line: dataclasses.replace(line, classes=classes))


def weights_of(blend):
    return [(member.name, weight) for member, weight in zip(blend.members, blend.stages[-1].weights)]


@pytest.mark.parametrize("year", [2021, 2023, 2026])
@pytest.mark.parametrize("signal", [0, 0.6])
def test_a_weak_member_stays_out_though_it_leaves_the_order_alone(signal, year):
    oof = simulated([("good", 1, 3), ("weak", 0.1, signal), ("also good", 1, 3)], year=year)
    with_logits(oof, "weak", lambda line: dataclasses.replace(line, logits=line.logits / 100 - 4))
    assert {member.name for member in kitlib.search(oof).members} == {"good", "also good"}


def test_a_member_that_guesses_gets_no_weight_for_knowing_more_classes():
    for seed in range(6):
        oof = knowing(simulated([("good", 1, 3), ("guess", 1, 0)], files=4, seed=seed), "good", 5)
        assert weights_of(kitlib.search(oof)) == [("good", 1), ("guess", 0.01)]


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        (0.1, [("outside", 1), ("own", 0.01)]),
        (1.3, [("own", 1), ("outside", pytest.approx(2, abs=0.3))]),
        (4, [("own", 1), ("outside", 1)]),
    ],
)
def test_an_unscored_member_counts_the_more_the_weaker_the_scored_are(signal, expected):
    oof = simulated([("own", 1, signal)])
    oof.unscored.append(Member("outside", {"outside": ""}, 1, classes=oof.competition.classes[:5]))
    blend = kitlib.search(oof)
    assert weights_of(blend) == expected and ("are weak" in str(blend)) == (signal < 1)


def test_a_weak_member_does_not_take_the_time_of_an_unscored_one():
    oof = simulated([("own", 10, 0.1)])
    oof.unscored.append(Member("outside", {"outside": ""}, 10, classes=oof.competition.classes))
    assert weights_of(kitlib.search(oof)) == [("outside", 1)]


@pytest.mark.parametrize("year", [2021, 2026])
def test_the_deadline_never_falls_back_on_a_specialist(year):
    oof = knowing(simulated([("specialist", 1, 9), ("general", 1, 1)], year=year), "specialist", 2)
    by_hand = kitlib.search(oof, weights={"specialist": 2, "general": 1})
    assert weights_of(by_hand) == [("general", 1), ("specialist", 2)]
    assert by_hand.stages[0] == fit(oof, oof.members[1:], by_hand.rule)[0].stages[0]
    windows = oof.windows.assign(labels=[tuple({"c0", "c1"} & set(labels)) for labels in oof.windows["labels"]])
    only_its_labels = dataclasses.replace(oof, windows=windows)
    assert [member.name for member in kitlib.search(only_its_labels).members] == ["general", "specialist"]

    oof = knowing(simulated([("specialist", 1, 9)], year=year), "specialist", 2)
    oof.unscored.append(Member("outside", {"outside": ""}, 1, classes=oof.competition.classes))
    for weights in (None, {"specialist": 2, "outside": 1}):
        blend = kitlib.search(oof, weights=weights)
        blend.check("The blend")
        assert blend.members[0].name == "outside" and blend.report["score"] is not None


def test_calibration_recovers_the_true_odds():
    oof = simulated([("a", 1, 3)], files=300)  # each logit is a third of its likelihood ratio's logarithm
    assert calibrate(oof, Blend.of(oof.competition, oof.members, PostProcessing())) == pytest.approx(
        [3, logit(0.2)], abs=0.2
    )


def test_one_call_is_not_several_likely_classes():
    oof = simulated([("a", 1, 0)], files=1)
    (line,) = oof.timelines[oof.members[0]][0]
    line.logits[:] = [12, 10, 9, 0, 0, 0]
    oof.timelines[oof.members[0]][0] = [dataclasses.replace(line, softmax=True)]
    calibrated = Blend.of(oof.competition, oof.members, PostProcessing()).for_probabilities()
    shown = calibrated.probabilities([oof.scores(oof.members[0], calibrated.rule)])
    assert shown[0, :3] == pytest.approx([0.844, 0.114, 0.042], abs=0.001)


def test_priors_by_hand_and_without_a_files_own_group():
    files = [
        {"site": site, "hour": hour, "group": site, "rates": rates}
        for site, hour, rates in [("A", 3, {"frog": 1}), ("B", 9, {})]
    ]
    priors, overall = Priors(files, ["frog", "bird"]), 1.1 / 3
    assert expit(priors.shift("C", 3)[0, 0] + logit(overall)) == pytest.approx((1 + overall) / 2)
    assert priors.shift("A", 3)[0, 0] > priors.shift("A", 9)[0, 0] > 0 > priors.shift("B", 9)[0, 0]
    assert not priors.shift("A", 3, without="A").any() and not priors.shift("", np.nan).any()


def test_a_class_that_no_member_knows_gets_its_prior_in_the_submission(demo, trained, tmp_path):
    classes = [*demo.classes, "new"]
    labels = [("new",) if "S01" in file else () for file in demo.windows["file"]]
    competition = dataclasses.replace(
        demo, classes=classes, scored_classes=classes, windows=demo.windows.assign(labels=labels)
    )
    runs = kitlib.find_runs(trained)[:1]
    kitlib.pack(kitlib.search(kitlib.predict_oof(competition, runs, trained)), runs, tmp_path / "bundle")
    (tmp_path / "data/test_soundscapes").mkdir(parents=True)
    for site in ("S01", "S03"):
        shutil.copy(demo.recordings["path"][0], tmp_path / f"data/test_soundscapes/T_{site}_20260301_120000.ogg")
    new = kitlib.write_submission(tmp_path / "bundle", tmp_path / "data", tmp_path / "out.csv")["new"]
    assert new[0] > 10 * new[2] > 0
    assert not kitlib.predict(tmp_path / "bundle", tmp_path / "data")["new"].any()


def test_a_blend_with_too_few_weights_is_refused(trained, tmp_path):
    stored = json.loads((trained / "blend.json").read_text())
    stored["members"] = stored["members"][:1] * 3
    stored["stages"] = [stored["stages"][0] | {"weights": weights} for weights in ([1], [1, 1], [1, 1])]
    (tmp_path / "blend.json").write_text(json.dumps(stored))
    with pytest.raises(KitError, match="blend.json has 3 members, so its stages need 1, 2, ... 3 weights"):
        Blend.load(tmp_path / "blend.json")


def test_ones_own_step_is_scored_and_checked():
    def postprocess(table):
        return table.assign(**{name: -table[name] for name in table.columns[4:]})[::-1]

    oof = simulated([("a", 1, 2)])
    plain, turned = (kitlib.search(oof, postprocess=step) for step in (None, postprocess))
    assert turned.report["score"] == pytest.approx(1 - plain.report["score"]) and turned.postprocess.startswith("def ")
    for source, message in {
        "table[1:]": "every row",
        "table[['row_id']]": "every class",
        "np.log(table)": "import what it needs",
    }.items():
        with pytest.raises(KitError, match=message):
            kitlib.search(oof, postprocess=f"def postprocess(table): return {source}")


def test_the_experiments_keep_what_the_user_typed(demo, trained, tmp_path):
    runs, bundle = kitlib.find_runs(trained), kitlib.Bundle.open(trained / "bundle")
    table = kitlib.log_experiments(tmp_path, runs, kitlib.run_table(demo, runs, trained), bundle)
    assert (
        table["changes"][1] == "demo, hop=800, pooling=attention, steps=80"
        and not plots.leaderboard(table).axes[0].lines
    )
    typed = table.assign(leaderboard=["", "", "0,871"], note="+0.01; all mine", Mood="good").rename(
        columns={"note": "Note"}
    )
    typed.to_csv(tmp_path / "experiments.csv", sep=";", index=False)
    again = kitlib.log_experiments(tmp_path, runs, bundle=bundle)
    pd.testing.assert_frame_equal(again, typed.rename(columns={"Note": "note"}), check_dtype=False)
    assert plots.leaderboard(again).axes[0].lines[0].get_xydata().tolist() == [
        [round(bundle.blend.report["score"], 4), 0.871]
    ]


def test_a_step_that_the_metric_cannot_use_is_refused():
    for year, rule in [(2026, {"combine": "vote"}), (2026, {"species_set": "members"}), (2021, {"combine": "rank"})]:
        with pytest.raises(KitError, match="does nothing for the metric"):
            kitlib.search(simulated([("a", 1, 2)], year=year), rule=rule)


def test_ones_own_step_tells_files_of_one_name_apart():
    oof = simulated([("a", 1, 2)])
    paths = {path: f"{path}/rec.wav" for path in oof.files["path"]}
    oof = dataclasses.replace(
        oof, files=oof.files.replace(paths), windows=oof.windows.assign(path=oof.windows["path"].map(paths))
    )
    turned = kitlib.search(oof, postprocess="def postprocess(table): return table[::-1]")
    assert turned.report["score"] == kitlib.search(oof).report["score"]


@pytest.mark.parametrize(
    ("folds", "kept"),
    [
        ([("finished", 80), ("stopped", 70)], [0]),
        ([("finished", 3), ("finished", 80)], [1]),
        ([("finished", 3), ("stopped", 70)], [1]),
        ([("stopped", 70), ("stopped", 50), ("stopped", 3)], [0, 1]),
    ],
)
def test_a_fold_that_is_stopped_or_was_cut_short_does_not_ship_beside_whole_ones(demo, trained, tmp_path, folds, kept):
    runs = []
    for fold, (state, steps) in enumerate(folds):
        run = kitlib.Run.open(shutil.copytree(trained / "runs/first", tmp_path / str(fold)))
        runs.append(kitlib.Run(run.folder, run.info | {"fold": fold, "state": state, "steps": steps}))
    oof = kitlib.predict_oof(demo, runs, trained)
    assert list(oof.members[0].runs) == list(map(str, kept)) and "is behind its other folds" in oof.notes[0]


@pytest.mark.parametrize(("steps", "ships"), [(3, "fold"), (70, "refit")])
def test_a_refit_that_was_cut_short_does_not_replace_whole_folds(trained, steps, ships):
    info = kitlib.Run.open(trained / "runs/first").info
    fold = kitlib.Run(trained / "fold", info)
    refit = kitlib.Run(trained / "refit", info | {"fold": "all", "steps": steps})
    assert [run.name for run in shipped(far_enough([fold, refit], []))] == [ships]
