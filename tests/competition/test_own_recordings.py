"""People's own folders: recorders' names, backgrounds and annotated soundscapes."""

import shutil

import numpy as np
import pandas as pd
import pytest

import kitlib
from kitlib import KitError
from kitlib.competition.names import parse_soundscape_name, recorded_at
from kitlib.competition.origins import unseen
from kitlib.competition.split import with_folds
from kitlib.experiments.examples import build_dataset

TAXONOMY = "primary_label,common_name,scientific_name\nblabir,Blackbird,Turdus merula\nmewgul,Möwe,Larus canus\n"


def read(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return kitlib.read_competition(folder)


def annotated(folder, table):
    return read(folder, {"taxonomy.csv": TAXONOMY, "train_soundscapes/a.wav": "", "train_soundscapes/a.txt": table})


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("BC2026_Train_0001_S22_20240501_053000.ogg", "S22"),
        ("S4A01234_20240501_053000.wav", "S4A01234"),
        ("SM301234_0+1_20240501_053000.wav", "SM301234"),
        ("SM301234__1__20240501_053000_000.wav", "SM301234"),
        ("SM301234_-0-_20240501$053000.wav", "SM301234"),
        ("24F319055FDF2F7B_20240501_053000.WAV", "24F319055FDF2F7B"),
        ("marsh/20240501_053000T.WAV", "marsh"),
        ("marsh/6631D358.WAV", "marsh"),
        ("20240501_053000.WAV", ""),
        ("marsh/20240501/20240501_053000.WAV", "marsh"),
        ("marsh/2024/05/01/20240501_053000Z.WAV", "marsh"),
        ("marsh_01.05.2024/Data/20240501_053000.WAV", "marsh"),
        ("2024-05-01/20240501_053000.WAV", ""),
        ("2001/20240501_053000.WAV", "2001"),
        ("MARSH_20240501_053000+1000.wav", "MARSH"),
        ("MARSH_V1_20240501_053000Z.wav", "MARSH"),
        ("SwiftOne_20240501_053000(-0400).wav", "SwiftOne"),
        ("pond-2_2024-05-01_05-30-00.wav", "pond-2"),
        ("600100200.240501053000.wav", "600100200"),
        ("20240501T053000+1000_Rec_-20.1012+140.2034.wav", "-20.10+140.20"),
        ("S20240501T053000.000000+1000_E20240501T053005.000000+1000_-20.1000+140.2000.wav", "-20.10+140.20"),
    ],
)
def test_recorders_names_give_site_day_and_time(name, site):
    assert parse_soundscape_name(name) == (site, "20240501", 5)
    assert recorded_at(name) == pd.Timestamp("2024-05-01 05:30")


@pytest.mark.parametrize(
    "folder",
    ["May", "May2024", "2024-May", "01May2024", "240501", "05-01", "20240501_to_20240508", "week1", "Deployment_2"],
)
def test_a_folder_that_sorts_a_recorders_files_is_not_its_site(folder):
    assert parse_soundscape_name(f"Mayfield/{folder}/20240501_053000.WAV")[0] == "Mayfield"


def test_other_names_give_no_time():
    np.testing.assert_equal(parse_soundscape_name("7019_COR_20190904.ogg"), ("COR", "20190904", np.nan))
    np.testing.assert_equal(parse_soundscape_name("60123456.ogg"), ("", "", np.nan))
    assert all(
        recorded_at(name) is pd.NaT
        for name in ("7019_COR_20190904.ogg", "a_20240501_053000__15.wav", "a_20241399_053000.wav")
    )


@pytest.mark.parametrize(("in_table", "on_disk"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_composed_and_decomposed_names_are_one_file(tmp_path, in_table, on_disk):
    files = {
        "train.csv": f"primary_label,filename\na,a/{in_table}.wav\n",
        "train_soundscapes_labels.csv": f"filename,start,end,primary_label\n{in_table}.wav,0,5,a\n",
    }
    competition = read(tmp_path, files | {f"train_audio/a/{on_disk}.wav": "x", f"train_soundscapes/{on_disk}.wav": ""})
    assert (tmp_path / competition.recordings["path"][0]).read_text() == "x"
    assert competition.soundscapes[["file", "labelled"]].to_numpy().tolist() == [[f"{on_disk}.wav", True]]
    assert not unseen(competition.recordings, frozenset([in_table])).any()


def test_birdnets_non_event_folders_are_background(tmp_path):
    quiet = ["Background/1.wav", "NOISE/deep/2.wav", "Silence/3.wav", "other/4.wav"]
    competition = read(tmp_path, dict.fromkeys(["Jay/a.wav", "Noisy Miner/b.wav", "Jay/c.raw", *quiet], ""))
    assert competition.classes == ["Jay", "Noisy Miner"] and len(competition.recordings) == 2
    assert competition.backgrounds == [tmp_path / name for name in quiet]
    assert "Background, NOISE, Silence, other: these 4 recordings are background" in str(competition)
    findings = kitlib.audit(competition, kitlib.scan_files(competition))
    assert list(findings["subject"][findings["check"] == "file not in the table"]) == ["Jay/c.raw"]


def test_selections_become_windows(tmp_path):
    selections = [
        (0, 25, "nocall"),
        (1, 5.1, "blackbird"),  # a sliver does not label the next window
        (9, 11, "Larus canus_Common Gull"),
        (12, 12, "blabir"),
        (16, 17, "?"),
        (31, 32, "Noise"),  # says nothing of the rest of its window
        (44.97, 45.07, "Fox"),
        (50, 55, "Blackbird; Mo\u0308we"),
    ]
    competition = annotated(tmp_path, "".join("{}\t{}\t{}\n".format(*row) for row in selections))
    assert competition.whole_windows()[["start", "end", "labels"]].to_numpy().tolist() == [
        [0, 5, ("blabir",)],
        [5, 10, ("mewgul",)],
        [10, 15, ("mewgul", "blabir")],
        [20, 25, ()],
        [45, 50, ("Fox",)],
        [50, 55, ("blabir", "mewgul")],
    ]
    assert "label 6 windows, and 1 more hold a call with no name" in str(competition)
    assert list(competition.foreign_labels) == ["Fox"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("start,end,Species Code,Common Name\n0,5,mewgul,Blackbird\n", "line 2 names different species"),
        ("0\t5\tMöwe\n".encode("cp1252"), "line 1: .* is not UTF-8"),
    ],
)
def test_a_doubtful_species_is_refused(tmp_path, table, message):
    with pytest.raises(KitError, match=f"a.txt, {message}"):
        annotated(tmp_path, table)


def test_a_folder_per_species_trains_and_validates_on_its_annotated_soundscapes(tmp_path, demo):
    shutil.copytree(demo.folder / "train_audio", tmp_path, dirs_exist_ok=True)
    names = [f"train_soundscapes/{site}/20240501_053000" for site in ("dune", "marsh", "ridge")]
    competition = read(tmp_path, {f"{n}.WAV": "" for n in names} | {f"{n}.txt": "6\t7\t0123\n" for n in names})
    assert "train_soundscapes" not in competition.classes
    assert list(competition.soundscapes["group"]) == ["dune", "marsh", "ridge"]
    dataset = build_dataset(competition, kitlib.get_recipe("demo", soundscape_share=0.2), 0)
    assert [clip[1:] for clip in dataset.pools[1].clips] == [(5, 10)] * 2
    # The three recorders wrote one name, and are told apart all the same.
    assert unseen(competition.soundscapes, dataset.seen).sum() == 1
    assert not unseen(competition.soundscapes, frozenset(["20240501_053000"])).any()
    first, again = (with_folds(competition, 3, tmp_path / "folds.csv").soundscapes["fold"] for _ in range(2))
    assert sorted(first) == [0, 1, 2] and first.equals(again)
