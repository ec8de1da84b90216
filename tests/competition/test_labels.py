"""What becomes a label, and what does not: tables of calls, detections, folders' names, downloads and corrections."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile

import kitlib
from kitlib import KitError
from kitlib.competition.corrections import with_corrections
from kitlib.competition.downloads import read_extra_folder
from kitlib.competition.labels import parse_labels
from kitlib.competition.species import ClassFinder
from kitlib.competition.split import with_folds
from kitlib.files.annotations import annotated_files, call_spans
from kitlib.files.audio import audio_in

NAMES = {"blabir": ["Blackbird", "Turdus merula"], "mewgul": ["Möwe", "Larus canus"], "0123": ["Toad", "Bufo bufo"]}
TAXONOMY = "primary_label,common_name,scientific_name\n" + "".join(f"{c},{','.join(n)}\n" for c, n in NAMES.items())
RAVEN = "Selection\tBegin Time (s)\tEnd Time (s)"
BOTH = ["a.wav 0 blabir", "b.wav 5 mewgul"]


def write(folder, files):
    """A number stands for that many seconds of audio, unlike that of any other file."""
    for seed, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            soundfile.write(folder / name, np.full(4000 * content, seed / 100), 4000, format="WAV")
    return folder


def read(folder, tables, **settings):
    write(folder / "train_soundscapes", {"a.wav": 20, "b.wav": 20} | tables)
    return kitlib.read_competition(write(folder, {"taxonomy.csv": TAXONOMY}), **settings)


def labelled(competition):
    rows = competition.windows[["file", "start", "labels"]].to_numpy()
    return [" ".join([file, f"{start:g}", *labels]) for file, start, labels in rows]


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("BLABIR", ["blabir"]),
        ("turdus-merula", ["blabir"]),
        ("Mo\u0308we", ["mewgul"]),
        ("Turdus merula azorensis", ["blabir"]),
        ("Turdus_merula_ssp._azorensis", ["blabir"]),
        ("Turdus merula_Amsel", ["blabir"]),
        ("blabir_song_0123", ["blabir"]),
        ("Toad,-Möwe,Blackbird", ["0123", "blabir"]),
        *[(text, []) for text in ("", "123", "012.3", "-Toad", "Toad?", "not_blabir", "Blackbird nest")],
        *[(text, []) for text in ("-Turdus merula_Blackbird", "Turdus merula x torquatus", "Turdus torquatus")],
    ],
)
def test_a_name_finds_its_class(text, classes):
    assert ClassFinder(NAMES).within(text) == classes


def test_a_shared_name_is_neither_class_and_a_word_of_another_name_is_none():
    finder = ClassFinder({"son1": ["Cicada"], "son2": ["Cicada"], "blabir": ["Blackbird"]})
    assert finder.fitting("cicada") == ["son1", "son2"] and finder.find("cicada") == ""
    assert parse_labels(["SON1 son2", "Rusty Blackbird"], finder) == [("son1", "son2"), ("Rusty", "Blackbird")]


DETECTIONS = {
    "out/renamed.csv": "file,start,end,time,class,probability\n/card/a.wav,0,5,,blabir,0.9\n",
    "a.Table.1.selections.txt": f"{RAVEN}\tSpecies Code\tConfidence\n1\t0\t5\tblabir\t1.0\n",
    "a.txt": "0.0\t5.0\tBlackbird (0.93)\n",
    "a.labels.txt": "0,0\t5,0\tBlackbird 93%\n",
    "a.BirdNET.results.txt": "0\t3\tTurdus merula, Blackbird\t0.9000\n",
    "a.csv": "start;end;label;Model score\n0;5;blabir;-1,5\n",
    "a.mine.csv": "start,end,label,p\n0,5,blabir,0.7\n",
    "a.theirs.csv": "start,end,label,prediction\n0,5,blabir,0.7\n",
    "id.csv": "IN FILE,OFFSET,DURATION,AUTO ID*,MANUAL ID\na.wav,0,3,blabir,\n",
}


@pytest.mark.parametrize("name", DETECTIONS)
def test_detections_are_labels_only_if_the_user_says_so(tmp_path, name):
    tables = {name: DETECTIONS[name], "b.txt": "6\t7\tMöwe\n"}
    competition = read(tmp_path, tables)
    assert labelled(competition) == BOTH[1:]
    assert any(name in note and "detections_are_labels: true" in note for note in competition.notes)
    assert labelled(read(tmp_path, tables, detections_are_labels=True)) == BOTH
    assert call_spans(annotated_files(tmp_path)[tmp_path / "train_soundscapes/a.wav"].values())  # for noise_dir


def test_the_kits_own_exports_change_no_label(tmp_path):
    before = read(tmp_path, {"b.txt": "6\t7\tMöwe\n"})
    table = before.windows[["start", "end"]].assign(file=before.soundscapes["path"][1], blabir=1.0, mewgul=0.6)
    kitlib.export_detections(table, tmp_path / "train_soundscapes")
    table.to_csv(tmp_path / "train_soundscapes/probabilities.csv", index=False)
    pd.testing.assert_frame_equal(kitlib.read_competition(tmp_path).windows, before.windows)


def test_rows_that_a_person_added_count_where_the_model_names_nothing_else(tmp_path):
    rows = ["0\t5\tblabir\t0.9", "5\t10\tblabir\t0.8", "6\t7\tmewgul\t", "10\t15\tToad\t0.7", "11\t12\tToad\t"]
    table = f"{RAVEN}\tSpecies\tConfidence\n" + "".join(f"1\t{row}\n" for row in [*rows, "16\t17\tmewgul\tsure"])
    competition = read(tmp_path, {"a.selections.txt": table})
    assert labelled(competition) == ["a.wav 10 0123", "a.wav 15 mewgul"]
    assert "1 more hold a call with no name, or one that only a model named" in str(competition)


@pytest.mark.parametrize(
    "table",
    [
        f"{RAVEN}\tBegin File\tFile Offset\tSpecies\n1\t1\t2\ta.wav\t1\tblabir\n2\t26\t27\tb.wav\t6\tmewgul\n",
        "Begin.Time..s.,End.Time..s.,Begin.File,File.Offset..s.,Species\n1,2,a.wav,1,blabir\n26,27,b.wav,6,mewgul\n",
        "IN FILE,OFFSET,DURATION,TOP1MATCH,TOP1DIST\na.wav,0,3,Blackbird,0.9\nb.wav,6,3,Möwe,0.8\n",
        "IN FILE,OFFSET,DURATION,TOP1MATCH,MANUAL ID\na.wav,0,3,Toad,Blackbird\nb.wav,6,3,Toad,Möwe\n",
        "FileName,StartTime,Duration (s),species_name\na.flac,1,2,Turdus merula\nb,6,2,Larus canus\n",
        "sound.files,onset_s,offset_s,label\na.wav,1,2,blabir_song\nb.wav,6,7,mewgul_call\n",
    ],
)
def test_a_table_of_several_files_is_read_under_any_name(tmp_path, table):
    assert labelled(read(tmp_path, {"spring.csv": table})) == BOTH


@pytest.mark.parametrize(
    ("table", "windows"),
    [
        ("TIME,VALUE,DURATION,LABEL\n6,12,7,blabir\n", ["a.wav 5 blabir", "a.wav 10 blabir"]),
        (
            "start,end,species,secondary_labels\n0,5,blabir,['mewgul']\n5,9,Toad,[]\n",
            ["a.wav 0 blabir mewgul", "a.wav 5 0123"],
        ),
        ("0\t5\tBlackbird; Fox\n5\t9\tBlackbird; ?\n11\t12\tToad?\n", ["a.wav 0 Fox blabir"]),
    ],
)
def test_a_row_is_used_whole(tmp_path, table, windows):
    assert labelled(read(tmp_path, {"a.txt": table})) == windows


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("1\t12\t1.5\tblabir\n", "line 1: label .* is not one label"),
        ("1\t12\t1.5\n", "line 1: label '1.5' is not one label"),
        ("time,duration (ms),label\n1,7000,blabir\n", "no end or duration in seconds"),
        ("start,end,label\n1,2,blabir\n1500,2500,blabir\n", "line 3: a call starts at 1500 s, but a.wav ends at 20 s"),
        (f"{RAVEN}\tBegin File\tSpecies\n1\t1\t2\ta.wav\tToad\n2\t12\t13\tb.wav\tToad\n", "Add its measurement File"),
        (f"{RAVEN}\tFile Offset (s)\tSpecies\n1\t26\t27\t6\tToad\n", "line 2: file_offset '6' lies in a later file"),
    ],
)
def test_times_that_could_be_misread_are_refused(tmp_path, table, message):
    with pytest.raises(KitError, match=f"a.txt.*{message}"):
        read(tmp_path, {"a.txt": table})


@pytest.mark.parametrize(
    ("name", "table", "note"),
    [
        ("a_labels.txt", "1\t2\tblabir\n", "match no recording: a_labels.txt"),
        ("all.csv", "file,start,end,label\nc.wav,1,2,blabir\n", "match no recording: all.csv (c.wav)"),
        ("all.csv", "file,from,to,label\na.wav,1,2,blabir\n", "cannot be read as lists of calls: all.csv"),
        ("a.csv", "start,end,Vogel\n1,2,blabir\n", "no column such as Species: a.csv"),
        ("a.csv", "start,end,label\n19.9,30,blabir\n", "2 labelled windows lie past the end of their audio"),
        ("../train_soundscapes_labels.csv", "filename,start,end,primary_label\na.wav,20,25,blabir\n", "past the end"),
        ("../train_soundscapes_labels.csv", "filename,start,end,primary_label\n", "names of 2 files give no site"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, name, table, note):
    competition = read(tmp_path, {name: table})
    assert note in str(competition) and competition.whole_windows().empty


def test_a_noise_folder_names_the_table_that_masks_nothing(tmp_path, capsys):
    annotated_files(write(tmp_path, {"a.wav": 5, "a_labels.txt": "1\t2\n"}))
    assert "match no recording: a_labels.txt" in capsys.readouterr().out


def test_birdnets_folders_and_system_folders(tmp_path):
    folders = ["Robin", "Wren", "robin,Jay", "Robin, Wren", "Wren,-Robin", "Warbler, Yellow", "-Robin", "Wren/-Wren"]
    bins = [
        "#recycle",
        "$RECYCLE.BIN",
        "Wren/@eaDir",
        "@Recycle",
        "#snapshot",
        "System Volume Information",
        "lost+found",
    ]
    competition = kitlib.read_competition(write(tmp_path, {f"{name}/a.wav": 1 for name in folders + bins}))
    assert competition.classes == ["Jay", "Robin", "Warbler, Yellow", "Wren"]
    assert competition.recordings[["filename", "primary_label", "secondary_labels"]].to_numpy().tolist() == [
        ["Robin/a.wav", "Robin", ()],
        ["Robin, Wren/a.wav", "Robin", ("Wren",)],
        ["Warbler, Yellow/a.wav", "Warbler, Yellow", ()],
        ["Wren/a.wav", "Wren", ()],
        ["Wren,-Robin/a.wav", "Wren", ()],
        ["robin,Jay/a.wav", "Robin", ("Jay",)],
    ]
    assert "-Robin, Wren/-Wren: these 2 recordings are negative" in str(competition) and not competition.backgrounds
    assert len(audio_in(tmp_path)) == len(folders)


def test_downloads_find_their_class_name_and_recordist(tmp_path):
    expected = {
        "-Turdus merula_Blackbird/XC1 - Blackbird - Turdus merula.wav": ["-Turdus merula_Blackbird", "", (), ""],
        "Blackbird/-Blackbird/a.wav": ["Blackbird/-Blackbird", "", (), ""],
        "Blackbird,Möwe/b.wav": ["Blackbird,Möwe", "blabir", ("mewgul",), ""],
        "Noise/Turdus-merula-2.wav": ["Turdus-merula", "", (), ""],
        "Turdus-merula-820001.wav": ["Turdus-merula", "blabir", (), "Ana"],
        "Turdus-iliacus-820002.wav": ["Turdus-iliacus", "", (), ""],
        "XC3 - Amsel - Turdus merula azorensis.wav": ["Turdus merula azorensis", "blabir", (), ""],
        "audio/Larus canus heinei/820003.wav": ["audio/Larus canus heinei", "mewgul", (), "Bo"],
    }
    metadata = {
        "list.csv": "Recording_ID,Genus,Recordist\n820001,Turdus,Ana\n",
        "metadata/gull/page1.json": json.dumps({"recordings": [{"id": "820003", "rec": "Bo"}]}),
        "settings.json": "[1]",
    }
    folder = write(tmp_path / "more", dict.fromkeys([*expected, "#recycle/Blackbird/c.wav"], 1) | metadata)
    rows = read_extra_folder(folder, read(tmp_path / "data", {})).set_index("path")
    found = rows[["name", "primary_label", "secondary_labels", "author"]]
    assert {path: list(row) for path, row in found.iterrows()} == {str(folder / k): v for k, v in expected.items()}


FOCAL = ["Jay/2024/dawn.wav", "Jay/XC1.wav", "Jay/dawn.wav", "Wren/2024/dawn.wav", "Wren/XC1.wav", "Wren/dusk.wav"]


@pytest.fixture
def correct(tmp_path):
    split = with_folds(kitlib.read_competition(write(tmp_path / "birds", dict.fromkeys(FOCAL, 4))), 2)
    return lambda text: with_corrections(split, write(tmp_path, {"fixes.csv": text}) / "fixes.csv").recordings


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("Jay/2024/dawn.wav", [0]),
        (".\\wren\\2024\\DAWN.WAV", [3]),
        ("birds/Jay/dawn", [2]),
        ("{}/birds/Jay/2024/dawn.wav", [0]),
        ("D:\\birds\\Wren\\2024\\dawn.wav", [3]),
        ("dusk", [5]),
        ("Wren/XC1.wav", [4]),
        ("XC1.mp3", [1, 4]),
    ],
)
def test_a_correction_changes_the_file_that_it_names(correct, tmp_path, name, dropped):
    kept = correct(f"filename,drop,labelled_as,probability,Notes\n{name.format(tmp_path)},yes,Jay,0.9,wind\n")
    assert list(kept["filename"]) == list(np.delete(FOCAL, dropped))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,drop\ndawn.wav,yes", "line 2: filename 'dawn.wav' is ambiguous"),
        ("filename,drop\n2024/dawn.wav,yes", "is ambiguous"),
        ("filename,drop\nJay/dusk.wav,yes", "is not one of the training recordings"),
        ("filename,drop\nnothing,yes", "is not one of the training recordings"),
        ("filename,label,drop\ndusk,Jay,", "'label'. Did you mean 'primary_label'"),
        ("filename,cut_start\ndusk,12", "line 2: the cut starts at 12 s, but its recording ends at 4 s"),
    ],
)
def test_a_correction_that_could_miss_is_refused(correct, text, message):
    with pytest.raises(KitError, match=f"fixes.csv.*{message}"):
        correct(text)
