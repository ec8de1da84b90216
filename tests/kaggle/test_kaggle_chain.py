"""From a fresh workspace to submission.csv, through the real kaggle CLI and on imitated mounts."""

import functools
import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import nbformat
import numpy as np
import pandas as pd
import pytest
import soundfile
import timm
from helpers import run_notebook, with_own_model, with_test_files
from kaggle_standin import (
    KAGGLE_PYTHON,
    MOST_FILES,
    USER,
    kaggle,  # noqa: F401
    kaggle_like_python,
    repack_installed,
    run_session,
    use_wheels,
    write_outside_model,
)
from safetensors.torch import save_file

from kitlib import cli
from kitlib.files.storage import fingerprint
from kitlib.inference.run import Run
from kitlib.kaggle import datasets
from kitlib.submit.offline import write_submission

BACKBONE = "test_efficientnet.r160_in1k"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A workspace with its wheels downloaded, and a hub cache that has random weights for a tiny backbone."""
    cli.init(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    if not KAGGLE_PYTHON:
        use_wheels(repack_installed(tmp_path / "index"), monkeypatch)
    datasets.runtime(tmp_path / "project", USER)
    datasets.gpu_wheels(tmp_path / "project", USER)
    model, revision = tmp_path / "hub" / f"models--timm--{BACKBONE}", "0" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (model / folder).mkdir(parents=True)
    (model / "refs" / "main").write_text(revision)
    save_file(timm.create_model(BACKBONE).state_dict(), model / "snapshots" / revision / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(model.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "project"


@pytest.fixture
def hidden(demo, tmp_path):
    return with_test_files(demo, tmp_path / "hidden")


@pytest.fixture
def session(kaggle, hidden, tmp_path):  # noqa: F811
    python = KAGGLE_PYTHON or kaggle_like_python(tmp_path / "image")
    return functools.partial(run_session, kaggle, python=python, competition=hidden)


@pytest.fixture
def on_kaggle(project, kaggle, session, tmp_path, capsys):  # noqa: F811
    def on_kaggle(notebook, slug, layout, *options, **parameters):
        """Stage, type the printed commands (for datasets that are new), and run what arrived."""
        capsys.readouterr()
        pairs = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
        cli.main(["stage", f"notebooks/{notebook}.ipynb", "--slug", slug, *pairs, *options])
        for command in re.findall(r"^kaggle (?:datasets create|kernels push).*", capsys.readouterr().out, re.M):
            if f"{USER}/{command.rpartition('/')[2]}" not in kaggle.datasets:
                subprocess.run(command, shell=True, check=True, capture_output=True)
        return session(f"{USER}/{slug}", tmp_path / slug, layout=layout)

    return on_kaggle


def test_the_whole_chain(demo, project, kaggle, hidden, session, on_kaggle, tmp_path):  # noqa: F811
    # A sweep, whose child kernel needs the library, its notebook, local noise and pretrained weights.
    (project / "hum" / "night").mkdir(parents=True)
    soundfile.write(project / "hum" / "night" / "a&b.wav", np.random.default_rng(0).normal(0, 0.1, 320_000), 32_000)
    (project / "hum" / "kaggle.json").write_text("a secret")
    variations = {"first": {"predictor": BACKBONE, "pretrained": True, "steps": 8}}
    variations = {"broken": {"fold": 99}} | variations
    first = on_kaggle("08_sweep", "sweep-1", "organisation", recipe="demo", variations=variations, noise_dir="hum")
    assert re.search(r"1 of 2 runs failed.*\n- broken: fold must be", first.text)
    assert Run.open(first.working / "runs" / "first").info["state"] == "finished"
    assert "a&b" in Run.open(first.working / "runs" / "first").seen
    assert {"onnxruntime", "onnx", "soxr"} <= first.installed and "safetensors" not in first.installed

    # A run that has time for one step, and its continuation, with our own model, split, correction and recording.
    with_own_model("notebooks/03_train.ipynb")
    split = pd.read_csv(first.working / "folds.csv")
    dropped, kept, moved = list(
        demo.recordings[demo.recordings["id"].isin(Run.open(first.working / "runs/first").seen)].itertuples()
    )[-3:]
    split.loc[split["filename"] == moved.filename, "fold"] = 0
    split.to_csv(project / "work" / "folds.csv", index=False)
    (project / "fixes.csv").write_text(f"filename,drop\n{dropped.filename},yes\n")
    (project / kept.primary_label).mkdir()
    shutil.copyfile(project / "hum/night/a&b.wav", project / kept.primary_label / "XC9 - Bird's name.wav")
    settings = {"recipe": "demo", "name": "second", "overrides": {"steps": 20}, "data_dir": demo.folder}
    settings |= {"corrections": "fixes.csv", "extra_dirs": kept.primary_label}
    begun = on_kaggle("03_train", "part-1", "old", max_minutes=0.01, **settings)
    assert Run.open(begun.working / "runs" / "second").info["state"] == "stopped"
    resumed = on_kaggle("03_train", "part-2", "old", "--after", f"{USER}/part-1", **settings)
    assert Run.open(resumed.working / "runs" / "second").info["steps"] == 20
    seen = Run.open(resumed.working / "runs" / "second").seen
    assert {"XC9 - Bird's name", kept.id, dropped.id, moved.id} & seen == {"XC9 - Bird's name", kept.id}
    assert re.search(r"(\d+)% \|", resumed.text)[1] == "5"  # its progress bar starts after that step

    after = [word for slug in ("sweep-1", "part-1", "part-2") for word in ("--after", f"{USER}/{slug}")]
    step = "def postprocess(table, members):\n    return table.assign(**{table.columns[-1]: len(members) / 8})\n"
    (project / "last.py").write_text(step)
    weights = {"first": 1, "second": 1}
    searched = on_kaggle("05_ensemble", "search", "new", *after, postprocess_file="last.py", weights=weights)
    assert len(list(searched.working.rglob("*"))) < 10  # however many files were scored
    packed = on_kaggle("07_package", "packed", "old", *after, "--after", f"{USER}/search")
    assert [kernel["enableGpu"] for kernel in kaggle.kernels.values()] == [True, True, True, False, False]

    # Back home with the downloaded outputs.
    run_dirs = [str(first.working), str(resumed.working)]
    work = shutil.copytree(searched.working, project / "work", dirs_exist_ok=True)
    said = run_notebook(
        "notebooks/07_package.ipynb", project, data_dir=demo.folder, run_dirs=run_dirs, kaggle_user=USER, publish="true"
    )
    assert f"kaggle competitions submit birdclef-2026 -k {USER}/kitlib-submission -v 7 -f submission.csv" in said
    assert "CreateCodeSubmission" not in kaggle.calls
    assert (work / "bundle" / "bundle.json").read_text() == (packed.working / "bundle" / "bundle.json").read_text()

    arrived = {re.sub(r".*/kitlib-(\w+).*", r"\1", name): dataset for name, dataset in kaggle.datasets.items()}
    assert all(dataset["private"] for dataset in arrived.values()) and arrived["library"]["version"] == 2
    assert set(arrived["library"]["files"]) == {"kitlib.json", "kitlib.whl", "kitlib_setup.py"}
    assert set(arrived["noise"]["files"]) == {"kitlib.json", f"renamed/{fingerprint('noise/hum/night/a&b.wav')}"}
    networks = json.loads(arrived["bundle"]["files"]["bundle.json"])["networks"]
    assert set(arrived["bundle"]["files"]) == {"bundle.json", *(file for member in networks for file, _ in member)}
    assert [spec["kind"] for member in networks for _, spec in member] == ["mel", "waveform"]
    assert not any(b"self.layers(" in content for content in arrived["bundle"]["files"].values())
    for kernel in kaggle.kernels.values():
        assert kernel["isPrivate"] and kernel["enableInternet"] is False and str(tmp_path) not in kernel["text"]
    assert kaggle.kernels[f"{USER}/kitlib-submission"]["enableGpu"] is False

    own_step = runpy.run_path("last.py")["postprocess"]
    expected = write_submission(work / "bundle", hidden, tmp_path / "expected.csv", postprocess=own_step)
    assert len(expected) == 24 and expected[demo.classes[:-1]].nunique().min() > 1
    assert set(expected[demo.classes[-1]]) == {0.25}
    files = []
    for layout in ("old", "new"):
        scored = session(f"{USER}/kitlib-submission", tmp_path / layout, layout=layout)
        assert scored.imported == {"onnxruntime"} and "onnxruntime" in scored.installed
        assert [path.name for path in scored.working.iterdir()] == ["submission.csv"]
        files.append(scored.working / "submission.csv")
    assert files[0].read_bytes() == files[1].read_bytes()
    pd.testing.assert_frame_equal(pd.read_csv(files[0]), pd.read_csv(tmp_path / "expected.csv"), atol=1e-5)


def test_unlike_rounds_train_with_the_projects_notebook(project, trained, on_kaggle):
    notebook = nbformat.read("notebooks/03_train.ipynb", 4)
    own_parts = next(cell for cell in notebook.cells if "own_parts = " in cell.source)
    own_parts.source += "\nown_parts['callback'] = lambda row: (work / f'{name}.txt').touch()"
    nbformat.write(notebook, "notebooks/03_train.ipynb")
    rounds = [{"predictor": BACKBONE, "pretrained": True, "most_files": 1}]
    rounds.append(rounds[0] | {"weights": "round1", "power": 1.5})
    options = {"recipe": "demo", "overrides": {"steps": 2, "batch_size": 2}, "work_dir": trained, "rounds": rounds}
    working = on_kaggle("09_noisy_student", "students", "new", **options).working
    assert sorted(path.stem for path in working.glob("*.txt")) == ["round1-0", "round2-0"]
    assert Run.open(working / "runs/round2-0").info["parent"] == "round1-0"


@pytest.mark.skipif(not KAGGLE_PYTHON, reason="slow: make kaggle-check runs it")
def test_the_other_notebooks(demo, project, on_kaggle):
    """Each runs, and leaves few files."""
    Path("labels.txt").write_text("\n".join(demo.classes))
    model = {"model": str(write_outside_model(project / "mine", len(demo.classes))), "labels": "labels.txt"}
    outside = {"theirs": model | {"rate": 160, "window_s": 5}}
    sessions = [on_kaggle("04_pseudo_label", "labels", "new", outside=outside)]
    shutil.copytree(sessions[0].working / "runs", project / "work" / "runs")
    brief = {"recipe": "demo", "overrides": {"steps": 4}}
    sessions += [
        on_kaggle("03_train", "probe-0", "old", recipe="probe", teacher="theirs", overrides={"backgrounds": 8}),
        on_kaggle("09_noisy_student", "students", "new", teachers="theirs", rounds=1, **brief),
        on_kaggle("00_quickstart", "quickstart", "new", **brief),
        on_kaggle("06_review", "review", "new", "--after", f"{USER}/quickstart"),
        on_kaggle("01_eda", "explore", "new"),
        on_kaggle("02_presence", "presence", "new"),
    ]
    assert [path.name for path in sessions[2].working.glob("runs/*/")] == ["round1-0"]
    assert max(len(list(session.working.rglob("*"))) for session in sessions) < MOST_FILES / 5
