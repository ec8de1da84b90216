import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
import xgboost
from helpers import run_notebook

import kitlib
from kitlib import KitError, PresenceModel
from kitlib.files import audio
from kitlib.presence.clips import Extractor
from kitlib.presence.labels import COLUMNS, propose_bird_free, strong_labels
from kitlib.presence.settings import Settings
from kitlib.presence.sources import make_synthetic_sets, open_sources, read_labelled, weak_labels
from kitlib.presence.study import CARD, HEADLINE, LEFT_OUT, Fit, Study, gather_clips, measure

QUICK = {"grid_trees": [5], "grid_depths": [2, 3], "trees": [10, 10, 10], "repeats": [2, 2, 2], "copies": 1}
SETTINGS = Settings(**QUICK)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return make_synthetic_sets(tmp_path_factory.mktemp("presence") / "sets")


@pytest.fixture(scope="module")
def study(sets, demo):
    return Study(gather_clips(read_labelled([sets]), [demo], SETTINGS), SETTINGS)


def dcase(folder, text):
    (folder / "wav").mkdir()
    for name in ("007", "8"):
        soundfile.write(folder / "wav" / f"{name}.wav", np.zeros(100), 16_000)
    (folder / "labels.csv").write_text(text)
    (folder / "credits.csv").write_text("itemid,author\n")
    return folder


def test_reads_the_dcase_form(tmp_path):
    folder = dcase(tmp_path, "itemid,datasetid,hasbird\n007,ff,1\n8.wav,ff,0.0\n007,ff,TRUE\n")
    items = read_labelled([folder, folder / "labels.csv"])
    assert list(items["path"]) == [str(folder / "wav" / name) for name in ("007.wav", "8.wav")]
    assert list(items["label"]) == [1, 0] and items["group"].is_unique


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("007,a,1\n8,a,1", "'a' has only one class"),
        ("007,a,1\n9,a,0", "1 of 2 items have no audio file.*'9'"),
        ("007,a,1\n8,a,", "line 3: hasbird '' is neither 0 nor 1"),
        ("007,a,1\n007,a,0", "both with and without a bird.*007.wav"),
        ("", "has no rows"),
    ],
)
def test_bad_sets_are_explained(tmp_path, rows, message):
    with pytest.raises(KitError, match=message):
        read_labelled([dcase(tmp_path, f"itemid,datasetid,hasbird\n{rows}")])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_clip": 5}, "Did you mean 'max_clips'"),
        ({"repeats": 3}, "must be a list"),
        ({"repeats": [3, 3]}, "must be a list of 3"),
        ({"grid_trees": []}, "must not be empty"),
        ({"percentiles": [5, 5, 25, 50, 75, 90, 95]}, "six different"),
        ({"percentiles": [5, 25, 50, 75, 90, 100]}, "within 0 to 100"),
        ({"thresholds": [75, 90]}, "from 0 to 1"),
        ({"first_learners": ["xgbost"]}, "Did you mean 'xgboost'"),
        ({"embeddings": "runs/a", "depths": [3, 3, 3]}, "depths .* would do nothing with embeddings"),
    ],
)
def test_bad_settings_are_explained(overrides, message):
    with pytest.raises(KitError, match=message):
        Settings().replace(**overrides)


def test_the_demo_stays_out_of_a_model_of_named_sets(sets, demo, tmp_path):
    assert open_sources([sets], [], demo, tmp_path)[1] == []
    assert open_sources([sets], [demo.folder], demo, tmp_path)[1] == [demo]
    with pytest.raises(KitError, match="only ever read"):
        open_sources([sets], [], demo, sets / "work")


def test_only_known_other_taxa_without_a_bird_behind_them_are_negatives(demo):
    assert set(weak_labels(demo).query("label == 0")["species"]) == {"0123", "47158son01", "yelmon"}
    behind = demo.recordings.assign(secondary_labels=[("falwar",)] * len(demo.recordings))
    assert set(weak_labels(dataclasses.replace(demo, recordings=behind))["label"]) == {1}
    assert list(weak_labels(kitlib.read_competition(demo.folder / "train_audio"))["label"]) == [1] * 80


def test_measure():
    found = measure(np.array([1, 1, 1, 0, 0]), np.array([0.9, 0.4, 0.2, 0.6, 0.1]))
    assert found == pytest.approx({"accuracy": 2 / 5, "precision": 1 / 2, "recall": 1 / 3, "auroc": 4 / 6, "clips": 5})
    assert np.isnan(measure(np.ones(2), np.ones(2))["auroc"])


def test_selection_follows_the_card():
    class FirstFeature:
        def predict_proba(self, x):
            return np.c_[1 - x[:, 0], x[:, 0]]

    cases = [(0.95, 60, 1), (0.8, 60, 1), (0.75, 60, 1), (0.1, 15, 1), (0.1, 15.5, 1), (0.5, 60, 0)]
    rows = [(p if copy == 0 else 1 - p, *rest, copy) for p, *rest in cases for copy in (0, 1)]
    names = SETTINGS.features.columns
    clips = pd.DataFrame(rows, columns=[names[0], "duration", "label", "copy"])
    study = Study(clips.assign(given=False, dataset="a", **dict.fromkeys(names[1:], 0)), Settings())
    for stage, kept in ((1, [1, 1, 0, 1, 0, 1]), (2, [1, 0, 0, 0, 0, 1])):
        assert list(study.select(Fit(FirstFeature(), None, {}), stage)) == list(np.repeat(kept, 2))


def test_held_out_clips_have_no_say_in_any_iterate(study):
    held = study.split(0)
    assert held.sum() == study.given.sum() / 4 and not (held & ~study.given).any()
    assert not set(study.clips["group"][held]) & set(study.clips["group"][~held])
    settings = dataclasses.replace(SETTINGS, short_s=[0, 0])
    flipped = study.clips.assign(label=np.where(held, 1 - study.y, study.y))
    for one, other in zip(Study(study.clips, settings).iterate(held), Study(flipped, settings).iterate(held)):
        assert one.classifier.get_booster().save_raw() == other.classifier.get_booster().save_raw()


def test_the_cards_protocol_flatters_random_labels_and_the_headline_does_not():
    rng, settings = np.random.default_rng(0), Settings(repeats=[2, 2, 2], trees=[20, 20, 20])
    clips = pd.DataFrame(rng.normal(size=(400, 24)), columns=settings.features.columns)
    clips = clips.assign(label=rng.integers(2, size=400), group=clips.index.astype(str), dataset="a", given=True)
    clips = clips.loc[clips.index.repeat(4)].assign(copy=np.tile(range(4), 400), duration=5)
    auroc = Study(clips, settings).scores("second").set_index("protocol")["test_auroc"]
    assert auroc[HEADLINE] < 0.62 and auroc[CARD] > 0.95
    grid = Study(clips, settings.replace(grid_trees=[20], grid_depths=[10])).grid("second").iloc[0]
    assert (grid["test_auroc"], grid["test_clips"]) == (auroc[HEADLINE], 100)  # the grid has the headline's splits


def test_a_grids_smaller_sizes_score_as_if_they_were_fitted_alone():
    labels = np.arange(100) % 2
    clips = made_up(np.random.default_rng(0), "a", labels, labels)
    settings = Settings(repeats=[2, 1, 1], trees=[6, 1, 1], depths=[3, 1, 1], grid_depths=[3])
    small, both = (Study(clips, settings.replace(grid_trees=trees)).grid("first") for trees in ([2], [2, 6]))
    pd.testing.assert_frame_equal(both[both["trees"] == 2].reset_index(drop=True), small)
    assert (both.groupby("learner")["train_auroc"].nunique() == 2).all()


def test_scores_count_only_given_labels_and_no_copies(study):
    scores = study.scores("third").set_index(["protocol", "tested_on"])
    assert scores.loc[(HEADLINE, "all sets"), "test_clips"] == 48
    assert scores.loc[(HEADLINE, "all sets"), "test_auroc"] > 0.8
    assert list(scores.loc[LEFT_OUT, "test_clips"]) == [96, 96]
    frog_clips = (study.original & (study.clips["species"] == "0123")).sum()
    assert list(study.last_check(["0123"])[["test_clips", "splits"]].iloc[0]) == [frog_clips, 1]


def test_a_recording_in_two_competitions_is_left_out_of_both(study):
    again = study.clips[~study.given].assign(dataset="next year")
    checks = Study(pd.concat([study.clips, again], ignore_index=True), SETTINGS).last_check()
    assert list(checks["train_clips"][:2]) == [study.given.sum()] * 2


def made_up(rng, dataset, labels, signal, given=True):
    """Clips whose first feature is `signal` plus noise."""
    clips = pd.DataFrame(rng.normal(size=(len(labels), 24)), columns=SETTINGS.features.columns)
    clips.iloc[:, 0] += signal
    groups = dataset + clips.index.astype(str)
    return clips.assign(label=labels, dataset=dataset, group=groups, given=given, copy=0, duration=5, species="")


@pytest.mark.parametrize("weak_labels_help", [False, True])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_the_iterate_that_is_best_on_given_labels_predicts_and_all_are_saved(tmp_path, names, weak_labels_help):
    rng, few, many = np.random.default_rng(0), np.arange(80) % 2, np.arange(2000) % 2
    sets = [made_up(rng, name, few, 1.5 * few) for name in names]
    weak = made_up(rng, "c", many, 1.5 * (many if weak_labels_help else 1 - many), given=False)
    study = Study(pd.concat([*sets, weak], ignore_index=True), SETTINGS.replace(short_s=[15, 15], depths=[5, 2, 2]))
    study.model().save(tmp_path)
    model = PresenceModel.load(tmp_path)
    assert (model.keep == "first") != weak_labels_help
    new = made_up(rng, "new", many, 1.5 * many)
    assert measure(many, model.predict_clips(new))["auroc"] > 0.7
    for name, fit in zip(["first", "second", "third"], study.final):
        expected = fit.classifier.predict_proba(new.iloc[:, :24].to_numpy())[:, 1]
        np.testing.assert_allclose(PresenceModel.load(tmp_path, name).predict_clips(new), expected)
    with pytest.raises(KitError, match="Did you mean 'third'"):
        PresenceModel.load(tmp_path, "thrid")


def test_the_cards_model_without_one_competition_is_saved(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    parts = [made_up(rng, name, labels, 3 * labels, given=name == "a") for name in ("a", "2024", "2025")]
    Study(pd.concat(parts, ignore_index=True), SETTINGS).model("without-2025").save(tmp_path)
    model, never = PresenceModel.load(tmp_path), Study(pd.concat(parts[:2], ignore_index=True), SETTINGS).model("third")
    assert model.iterates[model.keep].trained_on == ("a", "2024") and model.iterates["third"].trained_on[-1] == "2025"
    np.testing.assert_array_equal(model.predict_clips(parts[2]), never.predict_clips(parts[2]))


def test_the_cap_is_seeded(sets, demo):
    def gathered(seed):
        return gather_clips(read_labelled([sets]), [demo], Settings(max_clips=6, copies=1, seed=seed))

    clips = gathered(0)
    assert list(clips["given"].value_counts()) == [12, 12]
    assert clips.equals(gathered(0)) and set(clips["path"]) != set(gathered(1)["path"])


def test_no_recording_is_decoded_twice(study, sets, demo, tmp_path, monkeypatch):
    decoded = []
    stream = audio.stream
    monkeypatch.setattr(
        audio, "stream", lambda path, *more, **named: decoded.append(path) or stream(path, *more, **named)
    )
    clips = gather_clips(read_labelled([sets]), [demo], Settings(max_clips=20, copies=1), tmp_path)
    labels = strong_labels(study.model(), demo, tmp_path)
    assert len(decoded) == len(set(decoded)) and set(clips["path"]) < set(decoded)
    assert labels.equals(strong_labels(study.model(), demo))


def test_save_load_and_predict(study, sets, tmp_path):
    study.model().save(tmp_path / "presence")
    model, clips = PresenceModel.load(tmp_path / "presence"), study.clips[study.given & study.original][:6]
    expected = xgboost.Booster(model_file=tmp_path / "presence" / "model.json").inplace_predict(study.x[clips.index])
    np.testing.assert_allclose(model.predict([*clips["path"][::-1], clips["path"][0]]), [*expected[::-1], expected[0]])
    assert model.predict([]).shape == (0,)
    quiet, bird = (audio.loop(audio.load(sets / name, 16_000), 80_000) for name in ("000.flac", "001.flac"))
    for name, samples in {"quiet": quiet, "bird": bird, "long": np.r_[quiet, quiet, bird, quiet]}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16_000)
    for_bird, for_long, for_quiet = model.predict(tmp_path)
    assert for_long == for_bird > for_quiet
    with pytest.raises(KitError, match=r"absent.wav \(no such file"):
        model.predict([tmp_path / "absent.wav"])
    np.testing.assert_equal(model.predict([tmp_path / "absent.wav", tmp_path / "bird.wav"]), [np.nan, for_bird])


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "format 99"), ({"sha256": ""}, "not the file"), ({"rate": 0}, "rate")]
)
def test_a_changed_model_is_refused(study, tmp_path, change, message):
    study.model().save(tmp_path / "presence")
    path = tmp_path / "presence" / "presence.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(KitError, match=message):
        PresenceModel.load(path.parent)


def test_an_unreadable_recording_is_named_and_skipped(study, demo, tmp_path, capsys):
    for name in ("falwar", "lowowl"):
        shutil.copytree(demo.folder / "train_audio" / name, tmp_path / name)
    (tmp_path / "falwar" / "broken.ogg").write_text("no audio")
    assert strong_labels(study.model(), kitlib.read_competition(tmp_path))["file"].nunique() == 20
    assert "broken.ogg: not readable" in capsys.readouterr().err


def test_an_unreadable_labelled_clip_costs_only_itself(sets, tmp_path, capsys):
    shutil.copytree(sets, tmp_path, dirs_exist_ok=True)
    (tmp_path / "001.flac").write_text("no audio")
    labelled = read_labelled([tmp_path])[:4]
    assert list(gather_clips(labelled, [], Settings(copies=0))["path"]) == list(labelled["path"].drop(1))
    assert "001.flac: not readable" in capsys.readouterr().err
    with pytest.raises(KitError, match=r"No clip of the set .*001.flac \(not readable"):
        gather_clips(labelled[1:2], [], Settings(copies=0))


def test_proposals_spare_a_recordings_best_clip(demo, tmp_path):
    alone = demo.recordings["secondary_labels"].map(len) == 0
    (a, b, c), busy = demo.recordings[alone].tail(3).itertuples(), demo.recordings["filename"][~alone].iloc[0]
    rows = [(a.filename, 0, 5, 0.01), (a.filename, 5, 8, 0.02), (b.filename, 0, 5, 0.0), (c.filename, 0, 5, 0.3)]
    rows += [(c.filename, 5, 8, 0.9), (busy, 0, 5, 0.0), (busy, 5, 8, 0.9)]
    proposed = propose_bird_free(pd.DataFrame(rows, columns=COLUMNS), demo, tmp_path / "out")
    assert list(proposed["path"]) == [str(tmp_path / "out" / f"{a.id}__0s.flac")]
    np.testing.assert_allclose(audio.load(proposed["path"][0]), audio.load(a.path)[: 5 * audio.RATE], atol=1e-4)


def test_the_model_needs_no_torch():
    code = "import sys, kitlib; kitlib.PresenceModel; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_notebook(demo, tmp_path):
    run_notebook("notebooks/02_presence.ipynb", tmp_path, data_dir=demo.folder, overrides={**QUICK, "max_clips": 100})
    folder = tmp_path / "work" / "presence"
    labels = pd.read_csv(folder / "strong_labels.csv")
    birds = demo.recordings[demo.recordings["primary_label"].map(demo.taxonomy["class_name"]) == "Aves"]
    assert list(labels.columns) == ["file", "start", "end", "probability"]
    assert labels[COLUMNS[:3]].to_numpy().tolist() == [[f, *t] for f in birds["filename"] for t in ((0, 5), (5, 8))]
    assert labels["probability"].mean() > 0.6
    assert len(pd.read_csv(folder / "grid_first.csv")) == 6
    assert set(pd.read_csv(folder / "scores.csv")["iterate"]) == {"first", "second", "third"}
    assert PresenceModel.load(folder).predict(birds["path"][:3]).shape == (3,)
    given = pd.read_csv(folder / "scores.csv").query("protocol == @LEFT_OUT")
    model, means = PresenceModel.load(folder), given.groupby("iterate")["test_auroc"].mean()
    assert means[model.keep] == means.max() and set(model.iterates) == set(means.index)


def test_a_model_of_embeddings_outlives_its_run(trained, sets, tmp_path):
    run = shutil.copytree(trained / "runs" / "first", tmp_path / "first")
    settings = Settings(embeddings=str(run), copies=0, repeats=[2, 2, 2])
    study = Study(gather_clips(read_labelled([sets]), [], settings), settings)
    paths = study.clips["path"][:4]
    embedded = kitlib.embed(run, paths).iloc[:, 3:].to_numpy()
    np.testing.assert_allclose(study.x[:4], embedded / np.linalg.norm(embedded, axis=1, keepdims=True), atol=1e-3)
    assert study.scores("first").set_index("protocol").loc[LEFT_OUT, "test_auroc"].min() > 0.8
    with pytest.raises(KitError, match="embeddings has none"):
        study.grid("first")
    study.model("first").save(tmp_path / "presence")
    shutil.rmtree(run)
    expected = study.final[0].classifier.predict_proba(study.x[:4])[:, 1]
    np.testing.assert_allclose(PresenceModel.load(tmp_path / "presence").predict(paths), expected, atol=1e-5)


def test_each_run_has_its_own_cached_embeddings(trained, sets, tmp_path):
    first, second = (
        Extractor(Settings(embeddings=str(trained / "runs" / name)).features)([sets / "001.flac"], tmp_path)
        for name in ("first", "second")
    )
    assert not first.equals(second)


def test_notebook_with_embeddings(demo, trained, tmp_path):
    shutil.copytree(trained / "runs" / "first", tmp_path / "work" / "runs" / "first")
    overrides = {"repeats": [1, 1, 1], "copies": 0, "max_clips": 60}
    run_notebook("notebooks/02_presence.ipynb", tmp_path, data_dir=demo.folder, embeddings="first", overrides=overrides)
    assert PresenceModel.load(tmp_path / "work" / "presence").features.columns[0] == "embedding_0"
    assert pd.read_csv(tmp_path / "work" / "presence" / "strong_labels.csv")["probability"].mean() > 0.5


def test_first_iterate_across_days_of_a_real_garden(real_data):
    settings = Settings(copies=0, repeats=[5, 1, 1], trees=[20, 1, 1])
    clips = gather_clips(read_labelled([real_data / "presence" / "garden"]), [], settings)
    assert clips["group"].nunique() == 27
    assert Study(clips, settings).scores("first")["test_auroc"][0] >= 0.96


def test_the_real_freefield_table_without_its_audio(real_data):
    with pytest.raises(KitError, match="7,690 of 7,690 items have no audio file"):
        read_labelled([real_data / "presence" / "dcase" / "ff1010bird.csv"])
