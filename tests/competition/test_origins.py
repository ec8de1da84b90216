"""The door against leaks: nothing of a held-out origin trains, by any way in, and nothing that trained is scored."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import kitlib
from kitlib.competition.extras import with_extras
from kitlib.competition.origins import ANY_FOCAL, Origins, unseen
from kitlib.competition.split import with_folds
from kitlib.experiments.examples import build_dataset
from kitlib.files.storage import read_document, write_document

BRIEF = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, backgrounds=2)
HELD_OUT = "BC2026_Train_0001_S02_20260102_050000"  # by fold 0, with all of S02


@pytest.fixture(scope="module")
def split(demo):
    """One recording of lowowl in fold 0 is iNat123, and another XC710001."""
    split = with_folds(demo, 3)
    recordings = split.recordings.copy()
    rows = recordings.index[(recordings["fold"] == 0) & (recordings["primary_label"] == "lowowl")]
    recordings.loc[rows[:2], "id"] = ["iNat123", "XC710001"]
    return dataclasses.replace(split, recordings=recordings)


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, np.random.default_rng(list(name.encode())).normal(0, 0.1, 3200), 32_000)


def trained_on(split, folder, way_in, fold):
    """The names of the files in `folder` that a fold trains on."""
    competition = with_extras(split, folder) if way_in == "extra_dirs" else split
    dataset = build_dataset(competition, BRIEF, fold, noise_dir=folder if way_in == "noise_dir" else None)
    return {Path(clip.path).name for clip in dataset.training_clips if Path(clip.path).is_relative_to(folder)}


@pytest.mark.parametrize("way_in", ["extra_dirs", "noise_dir"])
@pytest.mark.parametrize(
    "name",
    [
        f"{HELD_OUT}__5.wav",
        f"{HELD_OUT}_15.flac",
        f"0.912_1_{HELD_OUT.lower()}-3.0s.wav",
        f"{HELD_OUT}/0.wav",
        "BC2026_Test_0077_S02_20270301_120000.wav",
        "s02/20270301/20270301_120000.WAV",
        "S02_rain.wav",
        "iNat123_0.wav",
        "xc 710001 part2.wav",
        "s02rain.wav",
        "20260102_050000_10.wav",
    ],
)
def test_a_file_trains_only_in_the_folds_that_train_on_its_origin(split, tmp_path, way_in, name):
    write(tmp_path, f"lowowl/{name}", "lowowl/stranger.wav")
    assert trained_on(split, tmp_path, way_in, 0) == {"stranger.wav"}
    assert trained_on(split, tmp_path, way_in, 1) == {"stranger.wav", Path(name).name}


@pytest.mark.parametrize(
    "name", ["123.wav", "N123.wav", "710001_3.wav", "INAT123.wav", "710001.wav", "Strix-aluco-710001.wav"]
)
def test_a_download_of_a_held_out_recording_does_not_train(split, tmp_path, name):
    write(tmp_path, f"lowowl/{name}", "falwar/123.flac", "lowowl/XC123.wav")
    assert trained_on(split, tmp_path, "extra_dirs", 0) == {"123.flac", "XC123.wav"}


@pytest.mark.parametrize("way_in", ["extra_dirs", "noise_dir"])
def test_a_renamed_copy_of_a_held_out_soundscape_does_not_train(split, tmp_path, way_in):
    write(tmp_path, "lowowl/stranger.wav")
    shutil.copy(split.folder / f"train_soundscapes/{HELD_OUT}.ogg", tmp_path / "lowowl/nice.ogg")
    assert trained_on(split, tmp_path, way_in, 0) == {"stranger.wav"}


def test_a_recorders_counter_and_the_pieces_of_a_recording_are_no_copies(split, tmp_path):
    names = [
        *(f"240501_{number:04}.wav" for number in range(1, 6)),
        "XC9_1.wav",
        "XC9_2.wav",
        "XC8_song.wav",
        "XC8_call.wav",
    ]
    write(tmp_path / "lowowl", *names)
    assert trained_on(split, tmp_path, "extra_dirs", 0) == set(names)


def test_a_site_inside_a_birds_name_and_a_number_in_a_noises_name_mean_nothing(split):
    soundscapes = split.soundscapes.replace({"site": {"S02": "Falling"}})
    origins = Origins(dataclasses.replace(split, soundscapes=soundscapes))
    origins.trace(Path("/x"), ["/x/Synthetic Falling Warbler/a.wav", "/x/710001.wav"])
    assert origins.of(["/x/Synthetic Falling Warbler/a.wav", "/x/710001.wav"]) == {"a", "710001"}


def test_recorders_on_one_schedule_are_told_apart_by_their_folders(tmp_path):
    write(
        tmp_path,
        "Jay/a.wav",
        "Owl/b.wav",
        *(f"train_soundscapes/{site}/20240501_053000.wav" for site in ("dune", "marsh")),
    )
    origins, clip = Origins(kitlib.read_competition(tmp_path)), "/noise/dune/20240501_053000__5.wav"
    origins.trace(Path("/noise"), [clip])
    seen = origins.inherit(origins.of([clip]) | {"pond/20240501_053000"})
    assert list(unseen(origins.competition.soundscapes, seen)) == [False, True]


@pytest.fixture
def two_editions(demo):
    """No file in common, but the same recordists and sites."""

    def edition(recordings, soundscapes):
        windows = demo.windows[demo.windows["file"].isin(soundscapes["file"])]
        tables = {"recordings": recordings.reset_index(drop=True), "soundscapes": soundscapes.reset_index(drop=True)}
        return dataclasses.replace(demo, windows=windows, **tables)

    return edition(demo.recordings[:30], demo.soundscapes[:3]), edition(demo.recordings[30:], demo.soundscapes[3:])


@pytest.mark.parametrize("way", ["run", "weights file", "teacher", "pseudo_labels", "a run without recordists"])
def test_what_follows_last_years_run_is_not_scored_on_its_recordists_or_sites(two_editions, tmp_path, way):
    before, now = two_editions
    parent = kitlib.train(before, BRIEF, tmp_path / "old/runs/parent", fold="all")
    recipe, given = BRIEF, {"teacher" if way == "teacher" else "weights": parent.folder}
    if way == "weights file":
        given = {"weights": shutil.copy(parent.folder / "model.safetensors", tmp_path)}
    elif way == "pseudo_labels":
        recipe = BRIEF.replace(pseudo_share=0.5)
        given = {way: kitlib.pseudo_label(now, [parent], ["parent"]).save(tmp_path / "labels")}
    elif way == "a run without recordists":
        write_document(
            parent.folder / "seen.json", {"recordings": read_document(parent.folder / "seen.json")["recordings"]}
        )
    runs = [
        kitlib.train(now, recipe, tmp_path / "runs/child", **given),
        kitlib.train(now, BRIEF, tmp_path / "runs/new"),
    ]
    assert [len(kitlib.predict_oof(now, [run], tmp_path).files) for run in runs] == [0, 2]


def test_a_stored_run_that_trained_on_clips_of_a_soundscape_is_not_scored_there(demo, trained, tmp_path):
    folder = shutil.copytree(trained / "runs/first", tmp_path / "first")
    recordings = read_document(folder / "seen.json")["recordings"]
    write_document(folder / "seen.json", {"recordings": [*recordings, f"{HELD_OUT}__5"]})
    assert kitlib.predict_oof(demo, [kitlib.Run.open(folder)], tmp_path).is_focal


def test_an_edition_that_is_declared_as_seen_tells_its_recordists(demo, tmp_path):
    write(tmp_path, "train_audio/owl/XC1.wav")
    pd.DataFrame({"primary_label": ["owl"], "filename": "owl/XC1.wav", "author": "Generator-3"}).to_csv(
        tmp_path / "train.csv"
    )
    assert Origins(demo).declared(tmp_path) == {"XC1", "<recordist generator3>"}
    assert Origins(demo).declared("focal") == {ANY_FOCAL}
