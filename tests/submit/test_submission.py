"""submission.csv is valid, and on time."""

import dataclasses
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from faults import FaultyScorer

import kitlib
from kitlib import KitError
from kitlib.competition.editions import EDITIONS
from kitlib.competition.submission import Form
from kitlib.inference.blend import Blend
from kitlib.inference.bundle import Bundle, pack
from kitlib.inference.postprocessing import PostProcessing, Scores, Stage
from kitlib.inference.run import find_runs
from kitlib.submit import deadline
from kitlib.submit import offline as submit
from kitlib.submit.offline import write_submission
from kitlib.submit.own_step import TimedStep, window_table


@pytest.fixture
def data(demo, tmp_path):
    """A competition folder with nothing but the sample and an empty test folder."""
    (tmp_path / "data" / "test_soundscapes").mkdir(parents=True)
    shutil.copy(demo.folder / "sample_submission.csv", tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture(scope="module")
def bundle(trained, tmp_path_factory):
    """Blended by logits, so that the submission holds `predict`'s probabilities."""
    folder, blend = tmp_path_factory.mktemp("bundle"), Blend.load(trained / "blend.json")
    pack(dataclasses.replace(blend, rule=PostProcessing(smoothing=0.2), calibration=[1, 0]), find_runs(trained), folder)
    return folder


def form(year, files, sample=()):
    return Form(EDITIONS[year], list("ab"), list("ab"), files, sample)


def test_rows_in_each_editions_form():
    values = np.array([[1, 1], [0, 0]])
    file = Path("7019_COR_20190904.ogg")
    assert (
        form(2021, [file]).table({file: values}).to_csv(index=False)
        == "row_id,birds\n7019_COR_5,a b\n7019_COR_10,nocall\n"
    )
    file = Path("soundscape_1.ogg")
    assert form(2022, [file]).table({file: values}).to_csv(index=False).split() == [
        *("row_id,target", "soundscape_1_a_5,True", "soundscape_1_b_5,True"),
        *("soundscape_1_a_10,False", "soundscape_1_b_10,False"),
    ]
    swapped = Form(EDITIONS[2026], ["a", "b"], ["b", "a"], [file]).table({file: np.array([[0.25, 0.5]])})
    assert swapped.to_csv(index=False) == "row_id,b,a\nsoundscape_1_5,0.5,0.25\n"


@pytest.mark.parametrize("year", [2022, 2023, 2025, 2026])
def test_row_ids_and_header_match_the_real_samples(real_data, year):
    competition = kitlib.read_competition(real_data / f"editions/birdclef-{year}")
    sample = pd.read_csv(competition.folder / "sample_submission.csv")
    file = Path(sample["row_id"].iloc[0].removesuffix("_5").removesuffix("_akiapo") + ".ogg")
    layout = (competition.folder, competition.edition, competition.classes, competition.scored_classes)
    table = Form.of_folder(*layout, [file]).table({})
    assert list(table.columns) == list(sample.columns) and set(sample["row_id"]) <= set(table["row_id"])
    assert Form.of_folder(*layout, []).row_id == Form.of_folder(*layout, [file]).row_id
    assert len(table) == {2022: 252, 2023: 120}.get(year, 12)


@pytest.mark.parametrize("seed", range(12))
def test_every_file_has_its_rows_whatever_was_scored(seed):
    rng, year = np.random.default_rng(seed), [2022, 2024, 2026][seed % 3]
    files, nominal = [Path(f"s_{number}.ogg") for number in range(rng.integers(1, 9))], {2024: 48}.get(year, 12)
    scored = {file: rng.random((rng.integers(1, nominal), 2)) for file in files[1:] if rng.random() < 0.6}
    scored[files[0]] = rng.random((nominal, 2))
    table = form(year, files).table(scored)
    assert table["row_id"].is_unique and len(table) == len(files) * nominal * (1 + (year == 2022))
    assert table.notna().all().all() and table["row_id"].iloc[-1].endswith(f"_{5 * nominal}")


def test_a_full_sample_decides_the_rows():
    sample = ["2_B_5", "1_A_15", "1_A_10", "1_A_5"]
    files = [Path("1_A_2020.ogg"), Path("2_B_2020.ogg")]
    table = form(2021, files, sample).table({files[0]: np.array([[1, 0], [0, 1]])})
    assert table.to_numpy().tolist() == [["2_B_5", "nocall"], ["1_A_15", "nocall"], ["1_A_10", "b"], ["1_A_5", "a"]]


def test_bad_files_a_hung_decoder_and_a_dead_worker_cost_only_their_file(
    demo, bundle, data, tmp_path, monkeypatch, capsys
):
    test = data / "test_soundscapes"
    for name, source in zip(["good1", "good2", "hang", "crash"], demo.soundscapes["path"]):
        shutil.copy(source, test / f"{name}.ogg")
    (test / "corrupt.ogg").write_bytes(b"OggS" + bytes(999))
    (test / "empty.ogg").touch()
    soundfile.write(test / "short.ogg", np.zeros(1000), 32000)
    monkeypatch.setattr(submit, "Scorer", FaultyScorer)
    monkeypatch.setattr(submit, "usable_cores", lambda: 2)
    monkeypatch.setattr(deadline, "_HUNG_FACTOR", 1)
    monkeypatch.setattr(deadline, "_HUNG_AT_LEAST_S", 5)
    write_submission(bundle, data, tmp_path / "out.csv")

    table, alarms = pd.read_csv(tmp_path / "out.csv", index_col="row_id"), capsys.readouterr().err
    assert table.shape == (7 * 12, 8) and list(table.columns) == demo.classes
    expected = kitlib.predict(bundle, [test / f"{name}.ogg" for name in ("good1", "good2", "short")])[demo.classes]
    np.testing.assert_allclose(table.filter(like="good", axis=0), expected[:24], rtol=1e-4)
    for name, cause in {
        "corrupt": "not readable",
        "empty": "",
        "hang": "no result after",
        "crash": "its worker died",
    }.items():
        assert f"{name}.ogg: {cause}" in alarms
        np.testing.assert_allclose(table.filter(like=name, axis=0), np.tile(expected.median(), (12, 1)), rtol=1e-4)


def test_a_valid_file_exists_before_any_network_runs(demo, bundle, data, tmp_path, monkeypatch):
    shutil.copy(demo.soundscapes["path"][0], data / "test_soundscapes")
    monkeypatch.setattr(submit, "Workers", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        write_submission(bundle, data, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").dropna().shape == (12, 9)


def test_running_out_of_time_is_loud_and_leaves_a_valid_file(demo, bundle, data, tmp_path, capsys):
    shutil.copy(demo.soundscapes["path"][0], data / "test_soundscapes")
    assert write_submission(bundle, data, tmp_path / "out.csv", time_limit_minutes=0.01).dropna().shape == (12, 9)
    assert "OUT OF TIME, or of workers: 1 of 1 files" in capsys.readouterr().err


class SimulatedWorkers:
    """Four workers on a clock of their own. A member takes `seconds(now)` for a file."""

    count = 4

    def __init__(self, seconds):
        self.now, self.seconds, self.busy = 0.0, seconds, []

    def offer(self, file, members):
        if len(self.busy) == self.count:
            return False
        each = self.seconds(self.now)
        scores = [
            Scores(np.full((12, 2), float(member)), np.zeros((4, 2)), np.array([12]), 60, each)
            for member in range(members)
        ]
        self.busy.append((self.now + members * each, file, scores))
        return True

    def collect(self, wait_s, patience_s):
        self.now += wait_s
        done, self.busy = (
            [job for job in self.busy if job[0] <= self.now],
            [job for job in self.busy if job[0] > self.now],
        )
        return [job[1:] for job in done]


@pytest.mark.parametrize(
    ("seconds", "members", "complete"),
    [
        (lambda now: 3.3, 8, True),
        (lambda now: 6.6, 5, True),  # half speed
        (lambda now: 33, 1, True),  # a tenth
        (lambda now: 3.3 if now < 2000 else 33, 1, True),  # slows down on the way
        (lambda now: 4.7 if now < 70 or 2000 < now < 2120 else 3.6, 8, True),  # two slow spells, at 80% of the limit
        (lambda now: 330, 1, False),
        (lambda now: 9 if now == 0 else 3.3, 8, True),  # only the first files are slow
    ],
)
def test_members_are_dropped_to_end_inside_the_limit(seconds, members, complete):
    workers, files = SimulatedWorkers(seconds), [Path(f"s_{number}.ogg") for number in range(600)]
    *_, (scored, _) = deadline.score_in_time(files, 8, workers, 5400, clock=lambda: workers.now)
    assert workers.now <= 5400 and min(map(len, scored.values())) == members and (len(scored) == 600) == complete
    blend = Blend(EDITIONS[2026], list("ab"), list("ab"), [], [Stage([1] * count) for count in range(1, 9)])
    table = form(2026, files).table(submit.answers(blend, scored))
    assert len(table) == 7200  # and every file has the same members:
    np.testing.assert_allclose(table[["a", "b"]], 1 / (1 + np.exp(-(members - 1) / 2)))


def test_the_dry_run_projects_and_writes_the_samples_rows(demo, bundle, data, tmp_path, capsys):
    table = write_submission(bundle, demo.folder, tmp_path / "out.csv")
    assert list(table["row_id"]) == list(pd.read_csv(data / "sample_submission.csv")["row_id"])
    assert "training soundscapes" in (said := capsys.readouterr().out) and "members will fit" in said
    huge = shutil.copytree(bundle, tmp_path / "huge")
    stored = json.loads((huge / "bundle.json").read_text())
    stored["blend"]["edition"]["test_files"] = 10**9
    (huge / "bundle.json").write_text(json.dumps(stored))
    with pytest.raises(KitError, match="Not even the first member will fit"):
        write_submission(huge, data, tmp_path / "out.csv")


def test_what_must_fail_loudly(bundle, data, tmp_path):
    output = tmp_path / "out.csv"
    (data / "test_soundscapes" / "bad.ogg").write_text("no")
    with pytest.raises(KitError, match="No test file could be read.*bad.ogg"):
        write_submission(bundle, data, output)
    with pytest.raises(KitError, match="not a competition folder"):
        write_submission(bundle, tmp_path / "elsewhere", output)
    with pytest.raises(KitError, match="inside the data folder"):
        write_submission(bundle, data, data / "sample_submission.csv")
    with pytest.raises(KitError, match="not a bundle"):
        write_submission(data, data, output)
    (data / "sample_submission.csv").write_text("row_id,0123,other\nx_5,0,0\n")
    with pytest.raises(KitError, match="made for other classes.*other"):
        write_submission(bundle, data, output)
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    network = next(copy.glob("*.onnx"))
    network.write_bytes(network.read_bytes()[:-1] + b"?")
    with pytest.raises(KitError, match=f"{network.name} are damaged"):
        write_submission(copy, data, output)
    network.unlink()
    with pytest.raises(KitError, match=f"{network.name} are missing"):
        write_submission(copy, data, output)
    assert not output.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"network-', '"../network-', "leads outside"),
        ('"format": 1', '"format": 2', "newer kitlib"),
        ('"stages"', '"x"', "not describe"),
    ],
)
def test_an_edited_bundle_is_refused(bundle, tmp_path, old, new, message):
    path = shutil.copytree(bundle, tmp_path / "bundle") / "bundle.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(KitError, match=message):
        Bundle.open(path.parent)


def test_packing_checks_each_export_and_keeps_the_users_files(trained, tmp_path):
    runs, blend = shutil.copytree(trained / "runs", tmp_path / "runs"), Blend.load(trained / "blend.json")
    assert (pack(blend, find_runs(runs), tmp_path / "bundle").iloc[:, -1] < 1e-3).all()
    (tmp_path / "bundle" / "notes.txt").write_text("mine")
    pack(blend, find_runs(runs), tmp_path / "bundle")
    assert {path.suffix for path in (tmp_path / "bundle").iterdir()} == {".onnx", ".json", ".txt"}
    for probe in runs.glob("*/probe.npz"):
        stored = dict(np.load(probe))
        np.savez(probe, samples=stored["samples"], logits=stored["logits"] + 0.1)
    with pytest.raises(KitError, match="does not give PyTorch's logits"):
        pack(blend, find_runs(runs), tmp_path / "bundle")
    assert (tmp_path / "bundle" / "bundle.json").exists()
    with pytest.raises(KitError, match="has changed since"):
        pack(blend, [], tmp_path / "bundle")


def test_the_offline_run_imports_nothing_for_training_and_sends_nothing():
    script = """
import os, sys, kitlib.submit.offline, kitlib.workspace
print(os.environ["ORT_DISABLE_TELEMETRY"], *{"torch", "timm", "kaggle", "sklearn", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True).strip() == "1"


def test_a_worker_that_cannot_be_replaced_leaves_the_others_working(demo, bundle, data, tmp_path, monkeypatch, capsys):
    for name in ("a-crash", "b", "c", "d"):
        shutil.copy(demo.recordings["path"][0], data / f"test_soundscapes/{name}.ogg")
    monkeypatch.setenv("DEAD_STARTS", str(tmp_path / "crashed"))
    monkeypatch.setattr(submit, "Scorer", FaultyScorer)
    monkeypatch.setattr(submit, "usable_cores", lambda: 2)
    write_submission(bundle, data, tmp_path / "out.csv")
    assert "Scored 3 of 4 files" in capsys.readouterr().out and "failed start" in (tmp_path / "crashed").read_text()


def test_a_long_file_among_short_ones_is_not_taken_for_hung(bundle, data, tmp_path, monkeypatch, capsys):
    for name, seconds in {"a": 1, "b-slow": 600}.items():
        soundfile.write(data / f"test_soundscapes/{name}.flac", np.zeros(8000 * seconds), 8000)
    monkeypatch.setattr(submit, "Scorer", FaultyScorer)
    monkeypatch.setattr(submit, "usable_cores", lambda: 1)
    monkeypatch.setattr(deadline, "_HUNG_FACTOR", 0)
    monkeypatch.setattr(deadline, "_HUNG_AT_LEAST_S", 0.5)
    write_submission(bundle, data, tmp_path / "out.csv")
    assert "Scored 2 of 2 files" in capsys.readouterr().out


def test_the_dry_run_tries_ones_own_step_and_the_hidden_run_survives_it(demo, bundle, data, tmp_path, capsys):
    with pytest.raises(KitError, match="postprocess failed: KeyError"):
        write_submission(bundle, data, tmp_path / "out.csv", postprocess=lambda table: table["season"])
    shutil.copy(demo.recordings["path"][0], data / "test_soundscapes")
    table = write_submission(bundle, data, tmp_path / "out.csv", postprocess=lambda table: table["season"])
    assert table["0123"][0] > 0.3 and "The submission is without it" in capsys.readouterr().err


def spin(table):
    while True:
        pass


UNUSABLE = {
    "must return a table, not str": lambda table: "done",
    "must return numbers.*0123": lambda table: table.assign(**{"0123": "high"}),
    "has text or other values": lambda table: table.assign(**{"0123": 1j}),
    "once each: 0123": lambda table: pd.concat([table, table["0123"]], axis=1),
    "once each: row_id": lambda table: table.set_index("row_id"),
    "every row": lambda table: table.assign(row_id=[[row] for row in table["row_id"]]),
    "not finite": lambda table: table.assign(**{"0123": pd.array([None] * len(table), "Float64")}),
    "SystemExit": lambda table: sys.exit(),
    "GeneratorExit": lambda table: (row for row in ()).throw(GeneratorExit),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_whatever_is_unusable_is_named(message):
    table = window_table(np.zeros((2, 2)), ["a.ogg"], [2], EDITIONS[2026], ["0123", "b"])
    with pytest.raises(KitError, match=message):
        TimedStep(UNUSABLE[message], table, ["0123", "b"], {}).values(60)


def test_a_step_without_end_is_stopped():
    step = TimedStep(spin, pd.DataFrame(), [], {})
    with pytest.raises(KitError, match="did not end"):
        step.values(0.1)
    step.join(60)
    assert not step.is_alive()


def test_a_step_that_hangs_stops_the_dry_run_and_is_left_out_of_the_hidden_one(
    demo, bundle, data, tmp_path, capsys, monkeypatch
):
    values = TimedStep.values
    monkeypatch.setattr(TimedStep, "values", lambda step, seconds: values(step, 0.1))
    release = threading.Event()
    with pytest.raises(KitError, match="did not end"):
        write_submission(bundle, data, tmp_path / "out.csv", postprocess=lambda table: release.wait())
    shutil.copy(demo.recordings["path"][0], data / "test_soundscapes")
    table = write_submission(bundle, data, tmp_path / "out.csv", postprocess=lambda table: release.wait())
    release.set()
    assert table["0123"][0] > 0.3 and "did not end" in capsys.readouterr().err


def test_the_dry_run_times_the_step_at_the_hidden_size(bundle, data, tmp_path, capsys):
    sizes = []

    def step(table):
        sizes.append(len(table))
        return table

    write_submission(bundle, data, tmp_path / "out.csv", postprocess=step)
    assert sizes[-1] == 600 * 12 and "s for 600 files" in capsys.readouterr().out


@pytest.mark.parametrize(("kept_s", "members"), [(0, 8), (2000, 6), (9000, 1)])
def test_time_for_the_step_costs_members_and_never_files(kept_s, members):
    workers = SimulatedWorkers(lambda now: 3.3)
    files = [Path(f"s_{number}.ogg") for number in range(600)]
    *_, (scored, _) = deadline.score_in_time(files, 8, workers, 5400, lambda: workers.now, lambda: kept_s)
    assert len(scored) == 600 and min(map(len, scored.values())) == members
    assert members == 1 or workers.now + kept_s <= 5400


@pytest.mark.parametrize(
    ("paths", "files", "row_ids", "sites"),
    [
        (
            ["/d/train_soundscapes/marsh/20240502_053000.WAV", "/d/train_soundscapes/wood/20240502_053000.WAV"],
            ["marsh/20240502_053000.WAV", "wood/20240502_053000.WAV"],
            ["marsh/20240502_053000_5", "wood/20240502_053000_5"],
            ["marsh", "wood"],
        ),
        (["/d/test_soundscapes/fen/20240502_053000.WAV"], ["fen/20240502_053000.WAV"], ["20240502_053000_5"], ["fen"]),
        (["/d/owl/a.wav", "/d/wren/a.wav"], ["owl/a.wav", "wren/a.wav"], ["owl/a_5", "wren/a_5"], ["", ""]),
        (["/d/owl/a.wav", "/d/owl/a.mp3"], ["a.wav", "a.mp3"], ["a.wav_5", "a.mp3_5"], ["", ""]),
    ],
)
def test_the_table_keeps_a_recorders_folder(paths, files, row_ids, sites):
    table = window_table(np.zeros((len(paths), 1)), paths, [1] * len(paths), EDITIONS[2026], ["a"])
    assert table[["file", "row_id", "site"]].T.to_numpy().tolist() == [files, row_ids, sites]


def test_a_packed_bundle_follows_a_sample_that_changed_or_stops(demo, bundle, data, tmp_path):
    def sample(*rows):
        pd.DataFrame(0, pd.Index(rows, name="row_id"), demo.classes).to_csv(data / "sample_submission.csv")

    output = tmp_path / "out.csv"
    sample("s_1_3", "s_1_6", "s_1_9")
    with pytest.raises(KitError, match="3 s windows, but window_s is 5"):
        write_submission(bundle, data, output)
    samples = np.random.default_rng(0).normal(0, 0.002, 20 * 32000)
    samples[10 * 32000 : 15 * 32000] += soundfile.read(demo.recordings["path"][0])[0][: 5 * 32000]
    soundfile.write(data / "test_soundscapes/s_2.wav", samples, 32000)
    sample("s_1_0", "s_1_5", "s_1_10")
    assert write_submission(bundle, data, output).set_index("row_id")["0123"].idxmax() == "s_2_10"
    output.unlink()
    sample(*(f"other_1_{start}" for start in range(0, 20, 5)))
    with pytest.raises(KitError, match="match few or none of the test files"):
        write_submission(bundle, data, output)
    sample(*(f"s_2_{index}" for index in range(10)))
    with pytest.raises(KitError, match="10 windows to a file, but the test files have 4"):
        write_submission(bundle, data, output)
    assert not output.exists()


def test_the_hidden_run_keeps_the_time_that_its_step_took(demo, bundle, data, tmp_path, monkeypatch):
    kept = []

    def rehearse(*arguments, real=submit._rehearse):
        trial = real(*arguments)
        trial.join()
        assert trial.seconds > 0
        trial.seconds = 100
        return trial

    def score_in_time(*arguments, kept_s):
        kept.append(kept_s())
        return deadline.score_in_time(*arguments, kept_s=kept_s)

    monkeypatch.setattr(submit, "_rehearse", rehearse)
    monkeypatch.setattr(submit, "score_in_time", score_in_time)
    shutil.copy(demo.recordings["path"][0], data / "test_soundscapes")
    write_submission(bundle, data, tmp_path / "out.csv", postprocess=lambda table: table)
    assert kept == [150]
