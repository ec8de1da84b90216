"""Frozen folds, and what they leave to learn from."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kitlib
from kitlib import KitError
from kitlib.competition.folds import soundscape_groups
from kitlib.competition.split import with_folds
from kitlib.experiments.examples import build_dataset

BRIEF = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, backgrounds=2)


def made_up(demo, seed, count):
    rng = np.random.default_rng(seed)
    ids = [f"XC{seed}-{number}" for number in range(count)]
    rows = demo.recordings.sample(count, replace=True, random_state=seed).reset_index(drop=True)
    authors = rng.integers(0, 60 + 40 * seed, count)
    return rows.assign(id=ids, filename=[f"a/{name}.ogg" for name in ids], author=authors.astype(str), group=authors)


def test_few_recordists_get_few_folds_so_that_none_is_empty(demo):
    for recordings, count in ((demo.recordings.query("group < 6"), 3), (made_up(demo, 0, 200), 10)):
        split = with_folds(dataclasses.replace(demo, recordings=recordings))
        assert split.n_folds == count and set(split.recordings["fold"]) >= set(range(count))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_new_and_relabelled_recordings_move_no_others(demo, tmp_path, seed):
    path, old = tmp_path / "folds.csv", made_up(demo, 0, 448)
    before = with_folds(dataclasses.replace(demo, recordings=old), 5, path)
    changed = pd.concat([made_up(demo, seed, 30), old.assign(primary_label=["lowowl", *old["primary_label"][1:]])])
    after = with_folds(dataclasses.replace(demo, recordings=changed.reset_index(drop=True)), 5, path)
    assert list(after.recordings["fold"][30:]) == list(before.recordings["fold"])
    assert (after.recordings.groupby("author")["fold"].nunique() == 1).all() and len(pd.read_csv(path)) == 478 + 9
    assert with_folds(demo, 3, path).recordings["fold"].equals(with_folds(demo, 3).recordings["fold"])


def test_a_new_site_joins_and_a_new_file_follows_its_site(demo, tmp_path):
    early = demo.soundscapes[demo.soundscapes["site"] != "S03"][1:]
    before = with_folds(dataclasses.replace(demo, soundscapes=early), 3, tmp_path / "folds.csv", "site").soundscapes
    after = with_folds(demo, 3, tmp_path / "folds.csv").soundscapes
    assert after["fold"][before.index].equals(before["fold"]) and (after.groupby("site")["fold"].nunique() == 1).all()
    assert set(after["fold"]) == {0, 1, 2}


def with_labels_at(demo, *sites):
    soundscapes = demo.soundscapes.assign(labelled=demo.soundscapes["labelled"] & demo.soundscapes["site"].isin(sites))
    windows = demo.windows[demo.windows["file"].isin(soundscapes["file"][soundscapes["labelled"]])]
    return dataclasses.replace(
        demo, soundscapes=soundscapes.assign(group=soundscape_groups(soundscapes)), windows=windows
    )


@pytest.mark.parametrize("first_sites", [(), ("S01",), ("S01", "S02")])
def test_soundscapes_that_are_labelled_later_score_new_runs(demo, tmp_path, first_sites):
    before = with_folds(with_labels_at(demo, *first_sites), 3, tmp_path / "folds.csv").soundscapes.query("labelled")
    runs = [kitlib.train(demo, BRIEF, tmp_path / f"runs/{fold}", fold=fold) for fold in range(3)]
    oof = kitlib.predict_oof(demo, runs, tmp_path)
    assert (oof.kind, len(oof.files)) == ("soundscapes", 9)
    assert ("new days at known sites" in str(oof)) == bool(first_sites)
    assert with_folds(demo, 3, tmp_path / "folds.csv").soundscapes["fold"][before.index].equals(before["fold"])


@pytest.mark.parametrize("scape_folds", [[-1] * 12, [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0]])
def test_a_teams_split_that_leaves_no_soundscape_to_score_says_so(demo, tmp_path, capsys, scape_folds):
    names = [*demo.recordings["id"], *demo.soundscapes["id"]]
    folds = [*demo.recordings["author"].str[-1].astype(int) % 3, *scape_folds]
    pd.DataFrame({"filename": names, "fold": folds}).to_csv(tmp_path / "folds.csv", index=False)
    run = kitlib.train(demo, BRIEF, tmp_path / "runs/a")
    assert "folds.csv never holds out the whole of S01, S02, S03" in capsys.readouterr().out
    assert "None of the 9 labelled soundscapes" in str(kitlib.search(kitlib.predict_oof(demo, [run], tmp_path)))


def test_a_teams_own_split_holds_for_every_recipe(demo, tmp_path):
    folds = demo.recordings["author"].str[-1].astype(int) % 4
    pd.DataFrame({"Fold": folds, "Filename": demo.recordings["id"], "why": "ours"}).to_csv(
        tmp_path / "folds.csv", sep=";", index=False
    )
    recipe = kitlib.get_recipe("demo", steps=1, batch_size=2)
    run = kitlib.train(demo, recipe, tmp_path / "runs/a", fold=3)
    assert list(demo.recordings["id"].isin(run.seen)) == list(folds != 3)
    assert (pd.read_csv(tmp_path / "folds.csv", sep=";")["why"] == "ours").sum() == len(folds)
    with pytest.raises(KitError, match="fold must be 0 to 3"):
        kitlib.train(demo, recipe, tmp_path / "runs/b", fold=4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("SYN000,1.5", "line 2: fold '1.5' is not a fold"),
        ("SYN000,1\nx/SYN000.ogg,2", "line 3.*two folds"),
        ("SYN000,1\nSYN001,2", "from 0, without gaps"),
        ("a.npy,0", "puts no recording"),
    ],
)
def test_a_faulty_split_names_its_line(demo, tmp_path, rows, message):
    (tmp_path / "folds.csv").write_text(f"filename,fold\n{rows}\n")
    with pytest.raises(KitError, match=message):
        with_folds(demo, 3, tmp_path / "folds.csv")


@pytest.fixture(scope="module")
def real_labels(real_data, demo):
    competition = kitlib.read_competition(real_data / "editions/birdclef-2026")
    recorded = [name for name in competition.classes if "son" not in name[5:8]]  # its train.csv is not at hand
    return dataclasses.replace(
        competition,
        recordings=made_up(demo, 0, 500).assign(primary_label=np.resize(recorded, 500), secondary_labels=[()] * 500),
    )


@pytest.mark.parametrize(("group_by", "judged", "missed"), [("site", 34, 10), ("day", 49, 3), ("file", 65, 1)])
def test_what_each_grouping_can_judge_in_2026(real_labels, group_by, judged, missed):
    split = with_folds(real_labels, group_by=group_by)
    unjudged = kitlib.unjudged_classes(split).index
    assert (kitlib.fold_table(split).loc["together", "classes in them"], len(unjudged)) == (judged, 75 - judged)
    groups = split.windows.merge(split.soundscapes).explode("labels").groupby("labels")["group"].nunique()
    assert (groups[unjudged] > 1).sum() == missed


@pytest.mark.parametrize("recipe", ["cpu", "gpu", "b0", "vanilla"])
def test_every_class_of_2026_that_has_a_label_is_learnt(real_labels, recipe):
    competition = real_labels
    labelled = set(competition.recordings["primary_label"]).union(*competition.windows["labels"])
    dataset = build_dataset(competition, kitlib.get_recipe(recipe), 0)
    taught = np.any([pool.targets.max(axis=0) == 1 for pool in dataset.pools], axis=0)
    assert set(np.array(dataset.classes)[taught]) >= labelled & set(competition.classes) and "47158son15" in labelled
    judged = competition.windows[~competition.windows["file"].str[:-4].isin(dataset.seen)]
    assert recipe != "cpu" or len(set().union(*judged["labels"])) > 25


@pytest.mark.parametrize("fold", range(3))
def test_the_only_site_of_a_class_and_its_only_mention_always_train(demo, fold):
    recordings = demo.recordings[~demo.recordings["primary_label"].isin(["0123", "yelmon"])].reset_index(drop=True)
    recordings["secondary_labels"] = [("yelmon",), *[()] * (len(recordings) - 1)]
    labels = [
        tuple(set(names) - {"yelmon"} - ({"0123"} if "S02" not in file else set()))
        for file, names in demo.windows[["file", "labels"]].to_numpy()
    ]
    competition = dataclasses.replace(demo, recordings=recordings, windows=demo.windows.assign(labels=labels))
    recipe = kitlib.get_recipe("b0", n_folds=3, secondary_target=0, soundscape_share=0)
    dataset = build_dataset(competition, recipe, fold)
    assert dataset.classes == demo.classes and np.maximum(*(pool.targets.max(axis=0) for pool in dataset.pools)).all()


def test_windows_are_drawn_evenly_over_classes_and_sites(demo):
    labels = [
        ("lowowl",) if "S01" in file or start == 0 else ("falwar",)
        for file, start in demo.windows[["file", "start"]].to_numpy()
    ]
    pool = build_dataset(
        dataclasses.replace(demo, windows=demo.windows.assign(labels=labels)), kitlib.get_recipe("demo"), "all"
    ).pools[1]
    sites = [Path(clip.path).name.split("_")[3] for clip in pool.clips]
    drawn = pd.Series(pool.chances / pool.chances.sum()).groupby([pool.targets.argmax(axis=1), sites]).sum()
    assert drawn.tolist() == pytest.approx([1 / 4] * 2 + [1 / 6] * 3)


def test_a_split_with_rows_that_always_train_can_grow_and_keeps_its_look(demo, tmp_path):
    folds, path = demo.recordings["author"].str[-1].astype(int) % 3 - 1, tmp_path / "folds.csv"
    typed = "Our split\n" + pd.DataFrame({"filename": demo.recordings["id"], "fold": folds, "": "+"}).to_csv(
        sep=";", index=False
    )
    path.write_text(typed + "Total;70;\n")
    for _ in range(2):
        split = with_folds(demo, 10, path)
    assert split.n_folds == 2 and list(split.recordings["fold"]) == list(folds) and path.read_text().startswith(typed)


def teams_table(demo, path, **columns):
    """Recordists in three folds, and soundscapes dealt out file by file."""
    files = [*demo.recordings["filename"], *demo.soundscapes["file"]]
    folds = [*demo.recordings["group"] % 3, *demo.soundscapes.groupby("site").cumcount() % 3]
    pd.DataFrame({"filename": files, "fold": folds, **columns}).to_csv(path, index=False)
    return path


def test_a_teams_table_keeps_the_grouping_that_it_was_first_used_with(demo, tmp_path):
    path = teams_table(demo, tmp_path / "folds.csv")
    first = with_folds(demo, 0, path, "file")
    again = with_folds(demo, 0, path)
    assert again.group_by == "file" and again.soundscapes["fold"].equals(first.soundscapes["fold"])


def test_a_teams_recordings_keep_their_folds_under_another_grouping(demo, tmp_path):
    path = teams_table(demo, tmp_path / "folds.csv", group_by="File")
    assert list(with_folds(demo, 0, path, "site").recordings["fold"]) == list(
        with_folds(demo, 0, path).recordings["fold"]
    )


def test_a_teams_table_that_divides_recordists_is_said_to_judge_none_of_them(demo, tmp_path, capsys):
    recordings = demo.recordings.assign(group=0, author="one")
    folds = recordings.groupby("primary_label").cumcount() % 2
    recordings[["filename"]].assign(fold=folds).to_csv(tmp_path / "folds.csv", index=False)
    split = with_folds(dataclasses.replace(demo, recordings=recordings), 0, tmp_path / "folds.csv")
    assert not kitlib.fold_table(split)["focal recordings"].any()
    assert f"divides the recordists of {len(recordings)} focal recordings" in capsys.readouterr().out


def with_soundscapes(folder, files, **edition):
    pd.DataFrame({"primary_label": "owl", "filename": ["a.ogg", "b.ogg"]}).to_csv(folder / "train.csv", index=False)
    labels = pd.DataFrame({"filename": files, "start": 0, "end": 5, "primary_label": "owl"})
    labels.to_csv(folder / "train_soundscapes_labels.csv", index=False)
    return kitlib.read_competition(folder, **edition)


def test_sites_that_write_the_same_names_keep_their_folds_in_a_renamed_folder(tmp_path):
    files = [f"{site}/2027010{day}_050000.wav" for site in ("North", "South", "East") for day in (1, 2)]
    competition = with_soundscapes(tmp_path, files, soundscape_dir="field_audio")
    for _ in range(2):
        soundscapes = with_folds(competition, 3, tmp_path / "folds.csv").soundscapes
        assert sorted(soundscapes["fold"]) == [0, 0, 1, 1, 2, 2]


def test_a_number_that_counts_the_files_is_no_site(tmp_path):
    competition = with_soundscapes(tmp_path, [f"BC2027_{n:04}_2027010{n % 4 + 1}_050000.ogg" for n in range(12)])
    split = with_folds(competition)
    assert split.group_by == "day" and split.soundscapes["group"].nunique() == 4
    assert "12 files give no site" in str(competition)


def test_a_row_without_a_file_is_refused_with_its_line(demo, tmp_path):
    (tmp_path / "folds.csv").write_text("filename,fold\n,0\n")
    with pytest.raises(KitError, match="line 2: filename '' is empty"):
        with_folds(demo, 0, tmp_path / "folds.csv")
