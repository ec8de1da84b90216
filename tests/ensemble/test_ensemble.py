import dataclasses
import shutil

import numpy as np
import pytest
import soundfile
import torch
from simulated import simulated
from sklearn.metrics import average_precision_score

import kitlib
from kitlib import KitError
from kitlib.competition.origins import unseen_groups
from kitlib.ensemble import compare
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.search import remove_at_random, search
from kitlib.ensemble.tuning import fit, score_by_halves, steps_to_try
from kitlib.inference.blend import Blend
from kitlib.inference.bundle import pack
from kitlib.inference.network import Network
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run, find_runs
from kitlib.scoring.stored import stored_timelines
from kitlib.submit.offline import write_submission
from kitlib.teachers.outside import import_onnx
from kitlib.teachers.pseudo_labels import PseudoLabels, pseudo_label, sharpen
from kitlib.training import losses

BRIEF = kitlib.get_recipe("demo", steps=2, batch_size=4, validation_clips=4)


def names(blend):
    return [member.name for member in blend.members]


def for_probabilities(oof, blend):
    calibrated = blend.for_probabilities()
    return calibrated.probabilities([oof.scores(member, calibrated.rule) for member in blend.members])


def test_the_search_orders_by_worth_and_keeps_to_the_limit():
    members = [("junk", 0.1, -1), ("dear", 6, 1.5), ("cheap", 0.5, 1.4), ("best", 3, 2), ("huge", 100, 9)]
    oof = simulated(members)
    blend = search(oof)
    assert names(blend) == ["best", "cheap", "dear"]
    assert (np.diff(blend.report["tuning_scores"]) > 0).all() and blend.report["minutes"] == [15, 17.5, 47.5]
    assert [len(stage.weights) for stage in blend.stages] == [1, 2, 3]
    shorter = search(oof, time_limit_minutes=30)
    assert names(shorter) == ["best", "cheap"] and shorter.edition.time_limit_minutes == 30
    assert "No member fits" in str(search(oof, time_limit_minutes=0.1))


def test_the_headline_is_not_fooled_by_choosing_among_noise():
    reports = [search(simulated([(str(n), 0.1, 0) for n in range(25)], files=8, seed=seed)).report for seed in range(4)]
    assert np.mean([report["tuning_scores"][-1] for report in reports]) > 0.57
    assert np.mean([report["score"] for report in reports]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("year", [2021, 2022, 2023, 2026])
def test_random_removal_drops_the_harmful_members(year):
    oof = simulated([("a", 1, 2), ("bad", 1, -1), ("b", 1, 2), ("worse", 1, -2), ("c", 1, 2)], year=year)
    assert remove_at_random(oof, PostProcessing()) == oof.members[::2]
    assert sorted(names(search(oof, method="removal"))) == ["a", "b", "c"]


def test_two_files_rarely_overturn_the_starting_rule():
    rules = [search(simulated([("a", 1, 2)], files=2, seed=seed)).rule for seed in range(10)]
    assert rules.count(PostProcessing(file_floor=0.5, file_max=0.5, two_level=False)) >= 7


def test_the_starting_rule_gives_way_to_evidence_and_to_the_user():
    oof = simulated([("a", 1, 2)], files=200)
    for number, (timeline,) in enumerate(oof.timelines[oof.members[0]]):
        timeline.logits[:] -= 6
        if number % 2:
            timeline.logits[-2:] = 9  # a false alarm, so that the file's maximum misleads
    assert search(oof).rule.file_max == 0
    assert search(oof, rule={"file_max": 1}).rule.file_max == 1
    own_recordings = simulated([("a", 1, 9)])
    own_recordings.competition.takes_submissions = False
    assert search(own_recordings).rule.file_max == 0


def test_without_a_submission_the_headline_is_what_predict_gives():
    oof = simulated([("a", 1, 2)])
    oof.competition.takes_submissions = False
    for (timeline,) in oof.timelines[oof.members[0]][::3]:
        timeline.logits[:] += 4  # the floor would mend this, but `predict` has none
    blend = search(oof)
    predicted = for_probabilities(oof, blend)
    assert blend.report["score"] == pytest.approx(score_by_halves(oof, predicted))


def test_the_search_leaves_softmax_runs_something_to_detect():
    oof, rng = simulated([("a", 1, 2)], n_classes=20), np.random.default_rng(0)
    for file in oof.timelines[oof.members[0]]:
        timeline = file[0]
        timeline.logits[:] += rng.normal(8, 3, (12, 1)).repeat(2, axis=0)  # a rivalry of 1 would undo this best
        file[0] = dataclasses.replace(timeline, softmax=True)
    blend = search(oof)
    assert for_probabilities(oof, blend).max() > 0.9


def test_focal_recordings_judge_no_step_across_windows():
    oof = dataclasses.replace(simulated([("a", 1, 2)]), kind="focal recordings")
    assert steps_to_try(oof) == [{"pooling": "max"}, {"combine": "rank"}]


def test_the_floor_mends_files_with_a_lifted_background():
    oof = simulated([("a", 1, 2)])
    for (timeline,) in oof.timelines[oof.members[0]][::2]:
        timeline.logits[:] += 4
    plain, lowered = (fit(oof, oof.members, PostProcessing(file_floor=share))[1] for share in (0, 0.5))
    assert lowered > plain + 0.05 and search(oof).rule.file_floor == 0.5


def test_a_softmax_run_keeps_its_rivalry_from_validation_to_the_bundle(demo, tmp_path):
    recipe = BRIEF.replace(loss="softmax")
    run = kitlib.train(demo, recipe, tmp_path / "run")
    oof = predict_oof(demo, [run], tmp_path)
    blend = search(oof, rule=dataclasses.asdict(PostProcessing(rivalry=1)))
    pack(blend, [run], tmp_path / "bundle")
    predicted = kitlib.predict(tmp_path / "bundle", oof.files["path"])[demo.classes].to_numpy()
    np.testing.assert_allclose(for_probabilities(oof, blend), predicted, rtol=1e-5)
    odds, answered = np.exp(oof.scores(oof.members[0], blend.rule.replace(rivalry=0)).windows), oof.answer(blend)
    np.testing.assert_allclose(answered / (1 - answered), odds / (1 + odds.sum(1, keepdims=True)), rtol=1e-4)
    alone = kitlib.predict(run.folder, oof.files["path"])[demo.classes]
    np.testing.assert_allclose(alone, odds / (1 + odds.sum(1, keepdims=True)), rtol=1e-4)
    assert "all members, rivalry=0.0" in compare.step_table(oof).index
    assert not kitlib.train(demo, recipe, tmp_path / "own", loss=losses.focal).spec.softmax


def test_both_thresholds_are_tuned():
    oof = simulated([("a", 1, 12)], year=2021)
    for (timeline,) in oof.timelines[oof.members[0]]:
        timeline.logits[:] -= 6  # calls now lie around 0, and the rest around -12
    blend, score = fit(oof, oof.members, PostProcessing())
    assert score == 1 and blend.stages[0].window_threshold < -2.5 and blend.stages[0].species_threshold < -1


def test_the_bootstrap_tells_only_what_can_be_told():
    clear = compare.bootstrap(simulated([("weak", 1, 1), ("strong", 1, 2)]))
    assert clear.verdict.startswith("strong is better") and clear.low < clear.difference < clear.high < 0
    assert "cannot tell" in compare.bootstrap(simulated([("a", 1, 1), ("b", 1, 1)])).verdict
    assert "cannot tell" in compare.bootstrap(simulated([("a", 1, 0), ("b", 1, 9)], files=3)).verdict


def test_the_papers_table():
    oof = simulated([("a", 1, 3), ("bad", 1, -3), ("b", 1, 3)], year=2021)
    table = compare.paper_table(oof, oof)
    assert list(table["member of", "removal, own pooling"][:3]) == ["x", "", "x"]
    scores = table["pooled F", "all sites"]
    assert scores["ensemble: removal, own pooling"] > scores["a"] > scores["ensemble: all"]
    assert list(table["pooled F"].columns) == ["focal", "S0", "S1", "S2", "S3", "all sites"]
    assert (scores != table["row-wise F1", "all sites"]).all()


def test_validation_prediction_and_submission_agree_and_networks_run_once(demo, trained, monkeypatch, tmp_path):
    runs, blend = find_runs(trained), Blend.load(trained / "blend.json")
    unscaled = PostProcessing(overlap=True, smoothing=0.2)
    blend = dataclasses.replace(blend, rule=unscaled.replace(file_floor=0.5, file_max=0.5))
    with monkeypatch.context() as patch:
        patch.delattr(Network, "run_for")
        oof = predict_oof(demo, runs, trained)
    assert set(oof.files["site"]) == {"S02"} and blend.report["score"] > 0.9
    pack(blend, runs, tmp_path / "bundle")
    predicted = kitlib.predict(tmp_path / "bundle", oof.files["path"])[demo.classes]
    np.testing.assert_allclose(for_probabilities(oof, blend), predicted, rtol=1e-5)

    data = shutil.copytree(demo.folder, tmp_path / "data", ignore=shutil.ignore_patterns("*.ogg"))
    for path in oof.files["path"]:
        shutil.copy(path, data / demo.edition.test_dir)
    (data / "sample_submission.csv").unlink()
    submitted = write_submission(tmp_path / "bundle", data, tmp_path / "submission.csv")[demo.classes]
    np.testing.assert_allclose(oof.answer(blend), submitted, rtol=1e-4)


def test_folds_are_one_member_and_a_refit_inherits_without_a_score(demo, tmp_path):
    zero, one, refit = (kitlib.train(demo, BRIEF, tmp_path / f"f{fold}", fold=fold) for fold in (0, 1, "all"))
    oof = predict_oof(demo, [zero, one], tmp_path)
    assert set(oof.files["site"]) == {"S02", "S03"} and [len(runs) for runs in oof.timelines[oof.members[0]]] == [1] * 6
    folds, final = search(oof), search(predict_oof(demo, [zero, one, refit], tmp_path))
    assert (list(folds.members[0].runs), list(final.members[0].runs)) == (["f0", "f1"], ["fall"])
    assert (final.rule, final.stages) == (folds.rule, folds.stages)
    assert compare.run_table(demo, [zero, refit], tmp_path)["AUC"].isna().tolist() == [False, True]
    assert str(search(predict_oof(demo, [refit], tmp_path))).startswith("No out-of-fold score")
    apart = predict_oof(demo, [zero, one], tmp_path, members=["f0", "f1"])
    assert "Only 0 soundscapes are new to all members" in str(search(apart))


def test_without_labelled_soundscapes_held_out_recordists_judge(demo, trained, tmp_path):
    runs = find_runs(trained)
    oof = predict_oof(dataclasses.replace(demo, windows=demo.windows[:0]), runs, tmp_path)
    assert oof.kind.startswith("focal recordings mixed") and not set(oof.files["id"]) & runs[0].seen
    assert search(oof).report["score"] > 0.9
    with pytest.raises(KitError, match="other classes"):
        predict_oof(dataclasses.replace(demo, classes=["x"]), runs, tmp_path)


def test_the_run_table(demo, trained):
    table = compare.run_table(demo, find_runs(trained), trained)
    assert list(table["pooling"]) == ["lme", "attention"] and "mixup" not in table
    assert (table[["AUC", "AUC S02", "AUC Aves", "AUC Amphibia"]] > 0.8).all().all() and "AUC S01" not in table
    assert (table[["training min", "CPU s per file"]] > 0).all().all() and (table["classes not judged"] == 0).all()


def test_the_run_table_has_cmap_beside_the_editions_metric(demo, trained):
    runs = find_runs(trained)[:1]
    oof = predict_oof(demo, runs, trained)
    scores = oof.answer(kitlib.Blend.of(demo, oof.members, PostProcessing()))[oof.rows]
    as_2023 = dataclasses.replace(demo, edition=demo.edition.replace(metric="padded_cmap"))
    table = compare.run_table(as_2023, runs, trained)
    assert list(table)[:3] == ["AUC", "cmAP", "padded cmAP"]
    assert table["cmAP"].item() == pytest.approx(average_precision_score(oof.truth, scores))
    assert table["cmAP"].item() < table["padded cmAP"].item()


def test_species_far_from_a_site_are_ruled_out_there(demo, trained, tmp_path):
    recordings = demo.recordings.assign(
        latitude=np.where(demo.recordings["primary_label"] == "lowowl", 0.0, 9), longitude=0.0
    )
    runs = find_runs(trained)
    blend = search(
        predict_oof(dataclasses.replace(demo, recordings=recordings), runs, trained, site_places={"S02": [0, 0]})
    )
    pack(blend, runs, tmp_path / "bundle")
    peaks = kitlib.predict(tmp_path / "bundle", demo.soundscapes["path"][:2]).groupby("file")[demo.classes].max()
    assert (peaks.iloc[0] > 1e-6).all() and list(peaks.columns[peaks.iloc[1] > 1e-9]) == ["lowowl"]
    work = shutil.copytree(trained, tmp_path / "work")
    blend.save(work / "blend.json")
    for member in ("", "first"):
        peaks = kitlib.out_of_fold(demo.folder, work, member).predictions[demo.classes].max()
        assert list(peaks.index[peaks > 1e-9]) == ["lowowl"]


def test_power_and_cap():
    targets = sharpen(np.array([[0.5, 0.1], [1, 1]]), power=2, cap=0.75)
    assert targets == pytest.approx(np.array([[0.25, 0.01], [0.375, 0.375]]))


def test_a_student_inherits_what_its_teachers_saw(demo, trained, tmp_path):
    labels = pseudo_label(demo, find_runs(trained), Blend.load(trained / "blend.json"))
    labels.save(tmp_path / "labels")
    assert len(labels.windows) == 36 and labels.mass(demo).shape == (8, 3)
    assert unseen_groups(demo.soundscapes, labels.seen) == ["S02"]
    np.testing.assert_allclose(PseudoLabels.load(tmp_path / "labels", demo.classes).targets, labels.targets, atol=1e-3)
    recipe = BRIEF.replace(pseudo_share=0.5)
    same, other = (
        kitlib.train(demo, recipe, tmp_path / f"s{f}", fold=f, pseudo_labels=tmp_path / "labels") for f in (0, 1)
    )
    unlabelled = demo.soundscapes[~demo.soundscapes["labelled"]]
    assert list(unlabelled["site"][unlabelled["id"].isin(same.seen)]) == ["S01", "S03"]
    assert set(predict_oof(demo, [same], tmp_path).files["site"]) == {"S02"}
    assert predict_oof(demo, [other], tmp_path).files.empty and other.history["validation_auc"].isna().all()
    mixed = predict_oof(demo, [same, other], tmp_path, members=["s0", "s1"])
    assert len(mixed.files) == 3 and "known to be new to s1" in mixed.notes[0]
    with pytest.raises(KitError, match="Did you mean 'first'"):
        pseudo_label(demo, find_runs(trained), ["frist"])


class ToneDetector(torch.nn.Module):
    """Probabilities of a constant, of a 420 Hz tone and of a 1800 Hz one, in 3 s at 48 kHz."""

    def __init__(self):
        super().__init__()
        phases = 2 * torch.pi * torch.tensor([0, 420, 1800.0])[:, None, None] * torch.arange(240) / 48000
        self.register_buffer("kernels", phases.sin() * torch.hann_window(240))

    def forward(self, waves):
        energy = torch.nn.functional.conv1d(waves[:, None], self.kernels, stride=101).abs().amax(2)
        return waves[:, :7], energy / (1 + energy)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_outside_onnx_model_teaches_and_joins_a_blend(demo, trained, tmp_path):
    model = tmp_path / "outside.onnx"
    torch.onnx.export(
        ToneDetector(), (torch.zeros(1, 144_000),), model, dynamo=False, output_names=["embedding", "scores"]
    )
    (tmp_path / "map.csv").write_text("Class;Index\nwhithr;2\nlowowl;1\nunknown;0\n")
    arguments, options = (model, demo), {"class_map": tmp_path / "map.csv", "rate": 48000, "window_s": 3}
    with pytest.raises(KitError, match="Known: embedding, scores"):
        import_onnx(*arguments, tmp_path / "runs/tones", **options, output="x")
    with pytest.raises(KitError, match="does not take 240000 samples"):
        import_onnx(*arguments, tmp_path / "runs/tones", **options | {"window_s": 5}, output="scores")
    with pytest.raises(KitError, match="`seen` names no recording"):
        import_onnx(*arguments, tmp_path / "runs/tones", **options, output="scores", seen=["elsewhere.ogg"])
    first = demo.recordings.iloc[0]
    run = import_onnx(*arguments, tmp_path / "runs/tones", **options, output="scores", seen=first["filename"])
    assert run.seen == {first["id"]}
    labels = pseudo_label(demo, [run], ["tones"])
    assert (
        labels.taught == ["lowowl", "whithr"]
        and (labels.targets.any(axis=0) == np.isin(demo.classes, labels.taught)).all()
    )

    runs = [run, Run.open(shutil.copytree(trained / "runs/first", tmp_path / "runs/first"))]
    table = compare.run_table(demo, runs, tmp_path)
    assert table.loc["tones", "AUC Aves"] > 0.55 and np.isnan(table.loc["tones", "AUC Insecta"])
    blend = search(predict_oof(demo, runs, tmp_path))
    both = predict_oof(demo, runs, tmp_path).members
    stages = [blend.stages[0], blend.stages[0]._replace(weights=[1, 1])]
    pack(dataclasses.replace(blend, members=both, stages=stages, rule=PostProcessing()), runs, tmp_path / "bundle")
    pack(dataclasses.replace(blend, members=both[1:], stages=stages[:1], rule=PostProcessing()), runs, tmp_path / "own")
    blended, own = (kitlib.predict(tmp_path / name, demo.soundscapes["path"][0]) for name in ("bundle", "own"))
    assert [name for name in demo.classes if not np.allclose(blended[name], own[name])] == ["lowowl", "whithr"]


def test_a_lone_file_scores_the_untuned_blend():
    blend = search(simulated([("good", 1, 20), ("bad", 1, -40)], files=1))
    assert names(blend)[0] == "good" and blend.report["score"] == 0 and "untuned" in str(blend)


def test_files_of_one_name_and_size_keep_their_own_timelines(demo, trained, tmp_path):
    run, paths = Run.open(trained / "runs/first"), [tmp_path / bird / "2024" / "dawn.wav" for bird in "ab"]
    for path, source in zip(paths, demo.soundscapes["path"]):
        path.parent.mkdir(parents=True)
        soundfile.write(path, soundfile.read(source)[0][:320_000], 32_000)
    stored = stored_timelines({str(path): [run] for path in paths}, tmp_path / "cache", 5)
    assert not np.allclose(*(by_run[run].logits for by_run in dict(stored).values()))


def test_validation_has_a_submissions_windows(demo, trained, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(round(10.4 * 32_000)), 32_000)
    soundscapes = demo.soundscapes[1:2].assign(path=str(tmp_path / "a.wav"))
    windows = demo.windows[:1].assign(file=soundscapes["file"].iloc[0])
    oof = predict_oof(dataclasses.replace(demo, soundscapes=soundscapes, windows=windows), find_runs(trained), tmp_path)
    assert oof.files["count"].tolist() == [2]


def test_short_label_rows_are_united_for_longer_windows(demo):
    rows = demo.windows[:5].assign(labels=[("a",), ("b", "a"), (), (), ("c",)])
    longer = dataclasses.replace(demo, edition=demo.edition.replace(window_s=10), windows=rows)
    windows = longer.whole_windows()
    assert windows[["start", "end", "labels"]].to_numpy().tolist() == [[0, 10, ("a", "b")], [10, 20, ()]]
    with pytest.raises(KitError, match="from 1 to 6 s is not one of the 5 s windows"):
        dataclasses.replace(demo, windows=rows.assign(start=rows["start"] + 1, end=rows["end"] + 1)).whole_windows()


def test_runs_from_other_weights_are_other_members(demo, trained, tmp_path):
    def family(start, fold):
        run = kitlib.train(demo, BRIEF, tmp_path / f"{start.name}-{fold}", fold=fold, weights=start)
        return run.info["family"]

    first, other = trained / "runs/first", kitlib.train(demo, BRIEF, tmp_path / "other").folder
    assert family(first, 0) == family(first, "all") != family(other, "all")
