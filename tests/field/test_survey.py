"""`kitlib predict`, and scoring with a single run."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile

import kitlib
from kitlib import cli
from kitlib.field import predict
from kitlib.files.annotations import annotated_files
from kitlib.inference import bundle

DATED = "S4A01234_0+1_20240501_235955.wav"


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card").mkdir()
    for name in (DATED, "take.001"):
        soundfile.write(tmp_path / "card" / name, np.random.default_rng(0).normal(0, 0.1, 64_000), 8000, format="WAV")
    for name in ("broken.wac", "CONFIG.TXT"):
        (tmp_path / "card" / name).write_text("not audio")
    return tmp_path / "card"


def run(model, card, *options):
    cli.main(["predict", *map(str, [model, card, "--output", card.parent / "out", *options])])
    return pd.read_csv(card.parent / "out" / "detections.csv", dtype=str, keep_default_na=False)


def test_one_table_has_names_and_clock_times(trained, demo, card, capsys):
    thresholds = card.parent / "thresholds.csv"
    thresholds.write_text("Class;Threshold\nSynthetic Frog;0,0\n")
    table = run(trained / "bundle", card, "--threshold", 1, "--thresholds", thresholds)
    species = ["0123", "Synthetic Frog", demo.taxonomy["scientific_name"]["0123"]]
    assert table.drop(columns="probability").to_numpy().tolist() == [
        [str(card / DATED), "0.0", "5.0", "2024-05-01 23:59:55", *species],
        [str(card / DATED), "5.0", "8.0", "2024-05-02 00:00:00", *species],
        [str(card / "take.001"), "0.0", "5.0", "", *species],
        [str(card / "take.001"), "5.0", "8.0", "", *species],
    ]
    expected = kitlib.predict(trained / "bundle", card)["0123"]
    np.testing.assert_allclose(table["probability"].astype(float), expected, atol=1e-4)
    assert list(pd.read_csv(card.parent / "out" / "skipped.csv")["file"]) == [str(card / "broken.wac")]
    assert "4 detections in 2 files" in capsys.readouterr().out
    # The kit reads all three of its own tables.
    tables = annotated_files(card.parent)[card / DATED]
    assert [list(calls["end"]) for calls in tables.values()] == [[5, 8]] * 3


def test_it_goes_on_after_a_kill_and_keeps_edits(trained, card, monkeypatch):
    scored, dying = [], {"take.001"}

    class Scorer(bundle.Scorer):
        def __call__(self, path):
            if path.name in dying:
                raise KeyboardInterrupt
            scored.append(path.name)
            return super().__call__(path)

    monkeypatch.setattr(predict, "Scorer", Scorer)
    (card / "broken.wac").unlink()
    with pytest.raises(KeyboardInterrupt):
        run(trained / "bundle", card, "--threshold", 0)
    dying.clear()
    table = run(trained / "bundle", card, "--threshold", 0)
    assert table["file"].nunique() == 2 and table.equals(run(trained / "bundle", card, "--threshold", 0))
    with pytest.raises(SystemExit, match="may hold your edits"):
        run(trained / "bundle", card, "--threshold", 1)
    assert run(trained / "bundle", card, "--threshold", 1, "--overwrite").empty
    assert scored == [DATED, "take.001"]
    run(trained / "runs" / "first", card, "--overwrite")
    assert len(scored) == 4


def test_files_share_their_tables_and_get_the_same_exports_for_it(trained, card, monkeypatch):
    """A table for each file would take longer than reading its stored scores."""
    for number in range(20):
        shutil.copy(card / DATED, card / f"{number}.wav")
    written = []
    to_csv = pd.DataFrame.to_csv
    monkeypatch.setattr(pd.DataFrame, "to_csv", lambda table, **options: written.append(1) or to_csv(table, **options))
    table = run(trained / "bundle", card, "--threshold", 0, "--merge")
    assert len(written) == 3
    assert len(list(predict.score_files(bundle.Bundle.open(trained / "bundle"), [*card.glob("*.wav")], None, {}))) == 1
    monkeypatch.setattr(predict, "_TABLE_ROWS", 3)
    assert run(trained / "bundle", card, "--threshold", 0, "--merge").equals(table)  # it refuses to change an export


def test_the_command_starts_without_torch():
    subprocess.run([sys.executable, "-c", "import sys, kitlib.cli; sys.exit('torch' in sys.modules)"], check=True)


def test_a_wrong_threshold_stops_it_before_any_scoring(trained, card):
    (thresholds := card.parent / "thresholds.csv").write_text("class,threshold\nSynthetic Frogg,0.2\n")
    with pytest.raises(SystemExit, match="thresholds.csv: .*Did you mean 'Synthetic Frog'"):
        run(trained / "bundle", card, "--thresholds", thresholds)
    assert not (card.parent / "out").exists()


def test_a_single_run_finds_the_class_of_its_recordings(trained, demo):
    recordings = demo.recordings.groupby("primary_label").head(2)
    table = kitlib.predict(trained / "runs" / "first", recordings["path"])
    best = table.drop(columns=["start", "end"]).groupby("file", sort=False).max().idxmax(axis=1)
    assert (best.to_numpy() == recordings["primary_label"]).mean() > 0.6
    assert table.attrs["names"]["0123"] == "Synthetic Frog"


def test_silent_files_are_reported(trained, demo, tmp_path, capsys):
    shutil.copy(demo.folder / "sample_submission.csv", tmp_path)
    (test := tmp_path / "test_soundscapes").mkdir()
    for name, level in {"sound": 0.1, "zeros": 0, "nans": np.nan}.items():
        soundfile.write(test / f"{name}.wav", np.random.default_rng(0).normal(0, 1, 32_000) * level, 32_000, "FLOAT")
    kitlib.write_submission(trained / "bundle", tmp_path, tmp_path.with_name(f"{tmp_path.name}.csv"))
    kitlib.predict(trained / "bundle", test)
    reported = capsys.readouterr().err
    assert [reported.count(f"{name}.wav is silent") for name in ("sound", "zeros", "nans")] == [0, 2, 2]
