import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score

import kitlib
from kitlib import KitError
from kitlib.competition import folds, geography, metrics
from kitlib.competition.editions import EDITIONS
from kitlib.competition.split import with_folds
from kitlib.workspace import open_workspace


def write(folder, **tables):
    folder.mkdir(exist_ok=True)
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


def test_classes_are_strings_in_the_samples_order(tmp_path):
    competition = kitlib.read_competition(
        write(
            tmp_path,
            sample_submission="row_id,1161364,116570,0123,NA\nsoundscape_1_5,0,0,0,0\n",
            train="primary_label,secondary_labels,filename\n0123,\"['NA', '0123', 'x']\",0123/a.ogg\n"
            "NA,[''],NA/a.ogg\n",
        )
    )
    assert competition.classes == ["1161364", "116570", "0123", "NA"]
    assert list(competition.recordings["primary_label"]) == ["0123", "NA"]
    assert list(competition.recordings["secondary_labels"]) == [("NA",), ()]
    for trap in (
        "outside the class list",
        "repeat their primary",
        "have no recording",
        "one recording",
        "more than once",
    ):
        assert trap in str(competition)


def test_a_later_year_works_and_its_rules_can_be_set(tmp_path):
    sample = "row_id,a,b\nBC2028_Test_1_S1_20280101_000000_10,0,0\nBC2028_Test_1_S1_20280101_000000_20,0,0\n"
    edition = kitlib.read_competition(write(tmp_path, sample_submission=sample)).edition
    assert (edition.slug, edition.window_s, edition.metric) == ("birdclef-2028", 10, "macro_auc")
    edition = kitlib.read_competition(tmp_path, window_s=3, metric="padded_cmap", time_limit_minutes=60).edition
    assert (edition.window_s, edition.metric, edition.time_limit_minutes) == (3, "padded_cmap", 60)
    with pytest.raises(KitError, match="Did you mean 'window_s'"):
        kitlib.read_competition(tmp_path, window=3)


def test_wrong_folders_are_named(tmp_path, demo):
    with pytest.raises(KitError, match="nowhere does not exist"):
        kitlib.read_competition(tmp_path / "nowhere")
    with pytest.raises(KitError, match="not a competition folder"):
        kitlib.read_competition(tmp_path)
    with pytest.raises(KitError, match="inside the data folder"):
        open_workspace(demo.folder, demo.folder / "work")
    assert not (demo.folder / "work").exists()


@pytest.mark.parametrize(
    ("year", "classes", "scored", "windows"),
    [(2021, 48, 48, 2400), (2022, 152, 21, 0), (2023, 264, 264, 0), (2025, 206, 206, 0), (2026, 234, 234, 739)],
)
def test_real_tables_are_recognised_under_any_folder_name(real_data, tmp_path, year, classes, scored, windows):
    competition = kitlib.read_competition(shutil.copytree(real_data / f"editions/birdclef-{year}", tmp_path / "data"))
    assert competition.edition == EDITIONS[year]
    assert (len(competition.classes), len(competition.scored_classes)) == (classes, scored)
    assert len(competition.windows) == windows
    if year == 2021:
        assert (competition.windows["labels"].map(len) == 0).sum() == 1529
    if year == 2022:
        assert "133 rows repeat their primary" in str(competition) and "corshe, litshe1" in str(competition)
    if year == 2026:
        assert "7 files have fewer rows" in str(competition)
        assert competition.taxonomy["class_name"].value_counts()["Aves"] == 162


def test_real_2023_and_2024_recordings(real_data, tmp_path):
    derived = real_data / "editions/birdclef-2023/derived/train_metadata_extended.csv"
    competition = kitlib.read_competition(write(tmp_path / "a", train_metadata=derived.read_text()))
    assert competition.edition.year == 2023
    assert "227 recordings have no coordinates" in str(competition) and "7 classes have one" in str(competition)

    text = (real_data / "editions/birdclef-2024/derived/metadata.csv").read_text()
    folder = write(tmp_path / "b", train_metadata=text.replace("filepath", "filename").replace("data/train_audio/", ""))
    (folder / "unlabeled_soundscapes").mkdir()
    competition = kitlib.read_competition(folder)
    assert (competition.edition.year, len(competition.classes)) == (2024, 182)
    assert "19 file names occur more than once" in str(competition)
    recordings = competition.recordings.assign(fold=folds.recording_folds(competition.recordings, 5))
    assert recordings.groupby("id")["fold"].nunique().max() == 1


@pytest.mark.parametrize("seed", range(20))
def test_folds_keep_recordists_apart_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    size, n_folds = rng.integers(1, 400), rng.integers(2, 11)
    draws = {
        "primary_label": rng.zipf(1.5, size) % 40,
        "author": rng.integers(0, 60, size),
        "id": rng.integers(0, 9999, size),
    }
    recordings = pd.DataFrame(draws).astype(str)
    recordings["fold"] = folds.recording_folds(recordings, n_folds)
    assert recordings.groupby("author")["fold"].nunique().max() == 1
    assert recordings.groupby("id")["fold"].nunique().max() == 1
    for fold in range(n_folds):
        assert set(recordings["primary_label"][recordings["fold"] != fold]) == set(recordings["primary_label"])
    shuffled = recordings.sample(frac=1, random_state=seed)
    assert (folds.recording_folds(shuffled, n_folds) == shuffled["fold"]).all()


def test_ten_folds_hold_out_about_a_tenth(real_data):
    recordings = kitlib.read_competition(real_data / "editions/birdclef-2022").recordings
    assert (folds.recording_folds(recordings, 10) == 0).mean() == pytest.approx(0.1, abs=0.015)


def test_soundscapes_are_held_out_by_site_or_by_day(demo):
    soundscapes = with_folds(demo, 3).soundscapes
    masks = [folds.held_out(soundscapes["fold"], fold, repeat=True) for fold in range(3)]
    assert (sum(masks) == 1).all()
    assert all(soundscapes["site"][mask].nunique() == 1 and not soundscapes["labelled"][mask].all() for mask in masks)
    assert not folds.held_out(soundscapes["fold"], "all").any()
    two_sites = pd.DataFrame({"site": list("AAAB"), "day": list("1121"), "id": list("wxyz"), "labelled": True})
    two_sites = two_sites.assign(file=two_sites["id"], group=folds.soundscape_groups(two_sites))
    split = with_folds(dataclasses.replace(demo, soundscapes=two_sites), 3).soundscapes
    assert sorted(split.groupby("fold")["id"].agg(tuple)) == [("w", "x"), ("y",), ("z",)]


def test_row_f1_and_pooled_f1_by_hand():
    truth = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
    decided = np.array([[1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0], [0, 0, 0]], bool)
    assert metrics.row_f1(truth, decided) == pytest.approx((2 / 3 + 1 + 0 + 0 + 1) / 5)
    assert metrics.pooled_f1(truth, decided) == pytest.approx(2 * 3 / (6 + 6))
    # The last window holds a bird outside the class list, so "nocall" is wrong there.
    assert metrics.row_f1(truth, decided, np.array([0, 0, 0, 0, 1])) == pytest.approx((2 / 3 + 1) / 5)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, scores = rng.random((60, 12)) < np.linspace(0, 0.4, 12), rng.random((60, 12)).round(1)
    judged, ones = truth.any(axis=0), np.ones((5, 12))
    assert metrics.macro_auc(truth, scores) == pytest.approx(roc_auc_score(truth[:, judged], scores[:, judged]))
    padded = average_precision_score(np.vstack([truth, ones]), np.vstack([scores, ones]))
    assert metrics.padded_cmap(truth, scores) == pytest.approx(padded)
    balanced = np.mean([balanced_accuracy_score(t, s > 0.5) for t, s in zip(truth.T[judged], scores.T[judged])])
    assert metrics.balanced_accuracy(truth, scores > 0.5) == pytest.approx(balanced)
    assert np.isnan(metrics.macro_auc(truth & False, scores))


@pytest.mark.parametrize("fold", range(3))
def test_macro_auc_agrees_with_logged_values(real_data, fold):
    folder = real_data / f"editions/birdclef-2026/derived/scored_predictions/fold_0{fold}"
    table = pd.read_csv(folder / "best_valid_predictions.csv")
    score = metrics.macro_auc(table.filter(like="true__").to_numpy() > 0, table.filter(like="pred__").to_numpy())
    assert score == pytest.approx(
        json.loads((folder / "result_snapshot.json").read_text())["best_macro_auc"], abs=1e-10
    )


def test_geography():
    one_degree = 111.195
    recordings = pd.DataFrame(
        {"primary_label": list("abcd"), "latitude": [0.5, 0.6, 500 / one_degree, None], "longitude": 0}
    )
    assert geography.distances_km(recordings, (0, 0))[:2] == pytest.approx(
        [0.5 * one_degree, 0.6 * one_degree], abs=0.01
    )
    assert geography.species_near(recordings, (0, 0)) == ["a"]
    assert geography.distance_weights(recordings, (0, 0), 3)[2] == pytest.approx(0.5**0.5, abs=1e-4)
    with pytest.raises(KitError, match="no coordinates"):
        geography.species_near(recordings[3:], (0, 0))


def test_a_label_in_another_case_or_unicode_form_is_its_class(tmp_path):
    composed, decomposed = "M\u00f6we", "MO\u0308WE"
    train = f"primary_label,secondary_labels,filename\n{decomposed},,x/a.ogg\nb,{decomposed},b/b.ogg\n"
    competition = kitlib.read_competition(write(tmp_path, sample_submission=f"row_id,{composed},b\n", train=train))
    assert list(competition.recordings["primary_label"]) == [composed, "b"]
    assert competition.recordings["secondary_labels"][1] == (composed,) and not competition.foreign_labels


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"window_s": 0}, "window_s must be a number above 0, not 0"),
        ({"test_files": 1.5}, "test_files must be a whole number from 1, not 1.5"),
        ({"form": "column"}, "Did you mean 'columns'"),
        ({"slug": 2026}, "slug must be a str"),
    ],
)
def test_an_editions_settings_are_checked(setting, cause):
    with pytest.raises(KitError, match=cause):
        EDITIONS[2026].replace(**setting)


def test_ones_own_table_of_recordings_takes_no_submission(tmp_path, demo):
    own = kitlib.read_competition(write(tmp_path, train="primary_label,filename,author\na,a/1.ogg,someone\n"))
    assert demo.takes_submissions and not own.takes_submissions


def test_recordings_may_lie_in_one_folder_and_the_year_may_be_in_capitals(tmp_path):
    folder = tmp_path / "BirdCLEF-2027"
    (folder / "train_audio").mkdir(parents=True)
    (folder / "train_audio/a.ogg").touch()
    (folder / "train.csv").write_text(
        "primary_label,filename,author\nowl,a.ogg,A B\nowl,b.ogg,A\N{NO-BREAK SPACE}B\n", "utf-8"
    )
    competition = kitlib.read_competition(folder)
    assert list(competition.recordings["filename"]) == ["a.ogg", "owl/b.ogg"]
    assert competition.edition.slug == "birdclef-2027" and competition.recordings["group"].nunique() == 1


def test_a_column_of_the_sample_cannot_be_ignored(tmp_path):
    (tmp_path / "sample_submission.csv").write_text("row_id,site,owl\na_5,S1,0\n")
    with pytest.raises(KitError, match="cannot ignore site in sample_submission.csv"):
        kitlib.read_competition(tmp_path, columns={"site": ""})
