"""Raven selection tables and Audacity labels."""

import numpy as np
import pandas as pd
import pytest
import soundfile

import kitlib
from kitlib import KitError, export_detections
from kitlib.field.detections import class_thresholds, find_detections


@pytest.fixture
def table(tmp_path):
    rows = [
        ("north/a.wav", 0, 5, 0.9, 0.1),
        ("north/a.wav", 5, 10, 0.5, 0.7),
        ("north/a.wav", 10, 15, 0.2, 0.1),
        ("north/a.wav", 86_400, 86_402.00003125, 0.6, 0.1),
        ("north/a.flac", 0, 5, 0.1, 0.1),
        ("south/a.wav", 0, 2.5, 0.1, 0.8),
    ]
    rows = [(str(tmp_path / "audio" / file), *rest) for file, *rest in rows]
    return pd.DataFrame(rows, columns=["file", "start", "end", "0123", "NA"])


def read_raven(path):
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)


def test_both_formats_have_exact_times(table, tmp_path):
    written = export_detections(table, tmp_path / "out", names={"0123": "Grüner Frosch"})
    assert written["audacity"][0].read_text("utf-8").splitlines() == [
        "0.0\t5.0\tGrüner Frosch (0.90)",
        "5.0\t10.0\tGrüner Frosch (0.50)",
        "5.0\t10.0\tNA (0.70)",
        "86400.0\t86402.00003125\tGrüner Frosch (0.60)",
    ]
    assert read_raven(written["raven"][0]).iloc[-1].to_dict() == {
        "Selection": "4",
        "View": "Spectrogram 1",
        "Channel": "1",
        "Begin Time (s)": "86400.0",
        "End Time (s)": "86402.00003125",
        "Low Freq (Hz)": "0",
        "High Freq (Hz)": "16000",
        "Begin Path": table["file"][0],
        "File Offset (s)": "86400.0",
        "Species Code": "0123",
        "Common Name": "Grüner Frosch",
        "Confidence": "0.6",
    }


def test_files_of_one_name_stay_apart_and_nothing_goes_to_the_audio(table, tmp_path):
    written = export_detections(table, tmp_path / "out")
    assert [path.relative_to(tmp_path / "out").as_posix() for path in written["raven"]] == [
        f"{name}.selections.txt" for name in ("north/a.wav", "north/a.flac", "south/a.wav")
    ]
    assert [len(read_raven(path)) for path in written["raven"]] == list(written["detections"]) == [4, 0, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_earlier_export_is_replaced_only_when_asked(table, tmp_path):
    labels = export_detections(table[:1], tmp_path)["audacity"][0]
    with pytest.raises(KitError, match="a.wav.selections.txt exists"):
        export_detections(table[-1:], tmp_path)
    assert "0123" in labels.read_text()
    export_detections(table[-1:], tmp_path, overwrite=True)
    assert labels.read_text() == "0.0\t2.5\tNA (0.80)\n"


def test_merging_joins_only_adjoining_windows_of_a_class(table):
    merged = find_detections(table, merge=True).drop(columns="file").to_numpy().tolist()
    expected = [[0, 10, "0123", 0.9], [5, 10, "NA", 0.7], [86_400, 86_402.00003125, "0123", 0.6], [0, 2.5, "NA", 0.8]]
    assert merged == expected


def test_no_detection_gives_empty_tables(table, tmp_path):
    assert list(export_detections(table, tmp_path, 1, merge=True)["detections"]) == [0, 0, 0]


def test_thresholds_by_code_or_common_name(table, tmp_path):
    written = export_detections(table, tmp_path, {"frog": 0.8}, names={"0123": "Frog"})
    assert written["audacity"][0].read_text().splitlines() == ["0.0\t5.0\tFrog (0.90)", "5.0\t10.0\tNA (0.70)"]
    written = export_detections(table, tmp_path / "b", pd.Series({"0123": 1, "NA": 0.75}))
    assert list(written["detections"]) == [0, 0, 1]
    with pytest.raises(KitError, match="Unknown class '123'. Did you mean '0123'"):
        export_detections(table, tmp_path, {"123": 0.5})


@pytest.mark.parametrize(("rate", "highest"), [(11_025, "5512"), (48_000, "16000")])
def test_a_selection_ends_where_the_file_or_the_model_does(table, tmp_path, rate, highest):
    (tmp_path / "audio" / "north").mkdir(parents=True)
    soundfile.write(table["file"][0], np.zeros(100), rate)
    assert set(read_raven(export_detections(table, tmp_path / "out")["raven"][0])["High Freq (Hz)"]) == {highest}


def test_names_stay_text(table, tmp_path):
    written = export_detections(table[:1], tmp_path, names={"0123": "=A1\tx\ny"})
    assert list(read_raven(written["raven"][0])["Common Name"]) == ["'=A1 x y"]
    assert written["audacity"][0].read_text() == "0.0\t5.0\t=A1 x y (0.90)\n"


def test_bad_input(table, tmp_path):
    with pytest.raises(KitError, match="from 0 to 1, not 50"):
        export_detections(table, tmp_path, 50)
    with pytest.raises(KitError, match="table of kitlib.predict"):
        export_detections(table.drop(columns="end"), tmp_path)


def test_from_audio_to_labels(trained, demo, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(7 * 48_000 + 12_000), 48_000)
    table = kitlib.predict(trained / "bundle", tmp_path)
    written = export_detections(table, tmp_path / "out", 0, names=demo.taxonomy["common_name"])
    raven = read_raven(written["raven"][0])
    assert set(zip(raven["Begin Time (s)"], raven["End Time (s)"])) == {("0.0", "5.0"), ("5.0", "7.25")}
    assert len(raven) == 2 * len(demo.classes) and raven["Common Name"][0] == "Synthetic Frog"


def test_one_class_cannot_have_two_thresholds():
    with pytest.raises(KitError, match="'blackbird' has two thresholds"):
        class_thresholds({"blabir": 0.9, "blackbird": 0.2}, {"blabir": ["Blackbird"]}, 0.5)
