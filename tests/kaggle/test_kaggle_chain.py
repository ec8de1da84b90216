"""From a fresh workspace to submission.csv, through the real kaggle CLI and on imitated mounts."""

import functools
import json
import re
import shutil
import subprocess

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import soundfile
import timm
from helpers import run_notebook
from kaggle_standin import (
    KAGGLE_PYTHON,
    USER,
    kaggle,  # noqa: F401
    kaggle_like_python,
    repack_installed,
    run_session,
    use_wheels,
)
from safetensors.torch import save_file

from kitlib import cli
from kitlib.files.storage import fingerprint
from kitlib.inference.run import Run
from kitlib.inference.submit import write_submission
from kitlib.kaggle import datasets

BACKBONE = "test_efficientnet.r160_in1k"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A workspace with its wheels downloaded, and a hub cache that has random weights for a tiny backbone."""
    cli.init(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    if not KAGGLE_PYTHON:
        use_wheels(repack_installed(tmp_path / "index"), monkeypatch)
    datasets.runtime(tmp_path / "project", USER)
    model, revision = tmp_path / "hub" / f"models--timm--{BACKBONE}", "0" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (model / folder).mkdir(parents=True)
    (model / "refs" / "main").write_text(revision)
    save_file(timm.create_model(BACKBONE).state_dict(), model / "snapshots" / revision / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(model.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "project"


def test_the_whole_chain(demo, project, kaggle, tmp_path, capsys):  # noqa: F811
    python = KAGGLE_PYTHON or kaggle_like_python(tmp_path / "image")
    hidden = shutil.copytree(demo.folder, tmp_path / "hidden")
    for number, path in enumerate(demo.soundscapes["path"][:2]):
        shutil.copyfile(path, hidden / "test_soundscapes" / f"BC2026_Test_000{number}_S01_20260201_050000.ogg")
    session = functools.partial(run_session, kaggle, python=python, competition=hidden)

    def on_kaggle(notebook, slug, layout, *options, **parameters):
        """Stage, type the printed commands (for datasets that are new), and run what arrived."""
        capsys.readouterr()
        pairs = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
        cli.main(["stage", f"notebooks/{notebook}.ipynb", "--slug", slug, *pairs, *options])
        for command in re.findall(r"^kaggle (?:datasets create|kernels push).*", capsys.readouterr().out, re.M):
            if f"{USER}/{command.rpartition('/')[2]}" not in kaggle.datasets:
                subprocess.run(command, shell=True, check=True, capture_output=True)
        return session(f"{USER}/{slug}", tmp_path / slug, layout=layout)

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

    # A run that has time for one step, and its continuation.
    settings = {"recipe": "demo", "name": "second", "overrides": {"steps": 20}}
    begun = on_kaggle("03_train", "part-1", "old", max_minutes=0.01, **settings)
    assert Run.open(begun.working / "runs" / "second").info["state"] == "stopped"
    resumed = on_kaggle("03_train", "part-2", "old", "--after", f"{USER}/part-1", **settings)
    assert Run.open(resumed.working / "runs" / "second").info["steps"] == 20
    assert re.search(r"(\d+)% \|", resumed.text)[1] == "5"  # its progress bar starts after that step

    after = [word for slug in ("sweep-1", "part-1", "part-2") for word in ("--after", f"{USER}/{slug}")]
    searched = on_kaggle("05_ensemble", "search", "new", *after)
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
    assert set(arrived["noise"]["files"]) == {"kitlib.json", f"renamed/{fingerprint('noise/night/a&b.wav')}"}
    networks = json.loads(arrived["bundle"]["files"]["bundle.json"])["networks"]
    assert set(arrived["bundle"]["files"]) == {"bundle.json"}.union(*networks)
    for kernel in kaggle.kernels.values():
        assert kernel["isPrivate"] and kernel["enableInternet"] is False and str(tmp_path) not in kernel["text"]
    assert kaggle.kernels[f"{USER}/kitlib-submission"]["enableGpu"] is False

    expected = write_submission(work / "bundle", hidden, tmp_path / "expected.csv")
    assert len(expected) == 24 and expected[demo.classes].nunique().min() > 1
    files = []
    for layout in ("old", "new"):
        scored = session(f"{USER}/kitlib-submission", tmp_path / layout, layout=layout)
        assert scored.imported == {"onnxruntime"} and "onnxruntime" in scored.installed
        assert [path.name for path in scored.working.iterdir()] == ["submission.csv"]
        files.append(scored.working / "submission.csv")
    assert files[0].read_bytes() == files[1].read_bytes()
    pd.testing.assert_frame_equal(pd.read_csv(files[0]), pd.read_csv(tmp_path / "expected.csv"), atol=1e-5)
