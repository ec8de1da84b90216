"""More recordings, and corrections."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from imitations import NAMES, with_scientific_names

import kitlib
from kitlib import KitError
from kitlib.competition.corrections import with_corrections
from kitlib.competition.extras import with_extras
from kitlib.competition.split import with_folds
from kitlib.experiments.examples import build_dataset
from kitlib.kaggle.contents import extra_files

RECIPE = kitlib.get_recipe("demo")


@pytest.fixture(scope="module")
def split(demo):
    return with_folds(with_scientific_names(demo), 3)


def write(path, artist=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", 32_000, 1) as file:
        file.artist = artist or "unknown"
        file.write(np.random.default_rng(list(path.name.encode())).normal(0, 0.1, 3200))


def extras(competition):
    return competition.recordings[competition.recordings["extra_dir"] != ""].set_index("id")


def test_folders_and_downloads_match_by_any_name_and_copies_stay_out(split, tmp_path):
    for name in [
        "LOWOWL/a.wav",
        "synthetic frog/b.wav",
        f"{NAMES['whithr'].replace(' ', '_')}/c.wav",
        "Turdus merula/d.wav",
        f"{NAMES['yelmon']}_Monkey/e.wav",
        f"XC777 - Whatever - {NAMES['falwar']}.wav",
        "falwar/XC777.wav",
    ]:
        write(tmp_path / name)
    shutil.copy(split.recordings["path"][0], tmp_path / "LOWOWL/renamed.ogg")
    found = extras(with_extras(split, tmp_path))["primary_label"]
    assert sorted(found) == ["0123", "falwar", "lowowl", "whithr", "yelmon"] and found["c"] == "whithr"
    with pytest.raises(KitError, match="No recording in .*merula is of one of the competition's classes"):
        with_extras(split, tmp_path / "Turdus merula")


def test_an_earlier_edition_is_matched_by_scientific_name(split, tmp_path):
    rows = {
        "primary_label": ["old1", "gone"],
        "scientific_name": [NAMES["lowowl"], "Aliena aaa"],
        "filename": ["old1/XC1.ogg", "gone/XC2.ogg"],
        "secondary_labels": ["['gone']", "[]"],
        "author": "Other",
    }
    pd.DataFrame(rows).to_csv(tmp_path / "train_metadata.csv", index=False)
    for name in rows["filename"]:
        write(tmp_path / "train_audio" / name)
    assert extras(with_extras(split, tmp_path))[["primary_label", "secondary_labels"]].to_numpy().tolist() == [
        ["lowowl", ()]
    ]


def test_extras_only_train_and_never_with_a_held_out_recordist(split, tmp_path):
    held, trained = (split.recordings["author"][split.recordings["fold"] == fold].iloc[0] for fold in (0, 1))
    for name, artist in {"tagged": held.upper(), "XC5": "", "stranger": "Somebody", "known": trained}.items():
        write(tmp_path / f"lowowl/{name}.flac", artist)
    (tmp_path / "metadata.csv").write_text(f"id,rec\n5,{held}\n")
    dataset, plain = build_dataset(with_extras(split, tmp_path), RECIPE, 0), build_dataset(split, RECIPE, 0)
    assert (
        dataset.seen - plain.seen == {"stranger", "known", "<recordist somebody>"}
        and dataset.validation.clips == plain.validation.clips
    )


def test_corrections_relabel_drop_weigh_and_cut(split, tmp_path):
    (tmp_path / "fixes.csv").write_text(
        "Filename;Primary label;Drop;Weight;Cut start;Cut end\n"
        "0123/SYN000.ogg;Synthetic Owl;;;;\nsyn001;;yes;;;\nSYN002.ogg;;;0,5;2;3\n"
        "SYN002.ogg;;;;0:00:06;\nSYN002;;;;3,2;3,5\n"
    )
    corrected = with_corrections(split, tmp_path / "fixes.csv")
    pool = build_dataset(corrected, RECIPE, "all").pools[0]
    assert [(path[-7:-4], start, end) for path, start, end in pool.clips[:4]] == [
        ("000", 0, np.inf),
        ("002", 0, 2),
        ("002", 3.5, 6),
        ("003", 0, np.inf),
    ]
    assert split.classes[pool.targets[0].argmax()] == "lowowl" and list(pool.weights[:4]) == [1, 0.5, 0.5, 1]
    assert pool.chances[1:3] / pool.chances[3] == pytest.approx([2 / 4.5, 2.5 / 4.5])
    assert list(corrected.recordings["fold"]) == list(split.recordings["fold"].drop(1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,drop\nSYN999,yes", "line 2: filename 'SYN999' is not one of the training"),
        ("filename,drop\nSYN000,maybe", "line 2: drop 'maybe' is neither"),
        ("filename,primary_label\nSYN000,dodo", "line 2: primary_label 'dodo' is not one of the classes"),
        ("filename,primary_label\nSYN000,lowowl\nSYN000,falwar", "line 3: primary_label 'falwar' contradicts"),
        ("filename,cut_start,cut_end\nSYN000,4,3", "line 2: cut_end '3' is not after"),
        ("filename,label\nSYN000,lowowl", "corrects nothing"),
    ],
)
def test_a_faulty_correction_names_its_line(split, tmp_path, text, message):
    (tmp_path / "fixes.csv").write_text(text)
    with pytest.raises(KitError, match=f"fixes.csv.*{message}"):
        with_corrections(split, tmp_path / "fixes.csv")


def test_ones_own_numbers_are_no_catalogue_and_a_listed_number_finds_its_recordist(split, tmp_path):
    for number, name in enumerate(["lowowl/001.wav", "falwar/001.wav", "falwar/902-Falling-Warbler.wav"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, np.full(3200, number / 10), 32_000)
    (tmp_path / "list.csv").write_text("id,rec\n902.0,Somebody\n")
    assert sorted(extras(with_extras(split, tmp_path))["author"]) == ["", "", "Somebody"]


def test_a_folder_of_two_species_teaches_both_whatever_the_secondary_target(split, tmp_path):
    for name in ["lowowl,falwar/a.wav", "lowowl/b.wav", "falwar/c.wav"]:
        write(tmp_path / name)
    for competition in (with_extras(split, tmp_path), kitlib.read_competition(tmp_path)):
        pool = build_dataset(competition, RECIPE.replace(secondary_target=0), "all").pools[0]
        assert [row.sum() for clip, row in zip(pool.clips, pool.targets) if clip.path.endswith("/a.wav")] == [2]


def test_of_a_folders_json_only_what_names_recordists_travels_to_kaggle(tmp_path):
    write(tmp_path / "lowowl/5.wav")
    (tmp_path / "lowowl/page1.json").write_text('{"recordings": [{"id": "5", "rec": "Somebody"}]}')
    (tmp_path / "kaggle.json").write_text('{"username": "me", "key": "dummy"}')
    assert sorted(path.name for path in extra_files(tmp_path).values()) == ["5.wav", "page1.json"]
