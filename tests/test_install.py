"""Installed outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
from helpers import commit_all, copy_checkout
from kaggle_standin import bare_python

from kitlib import cli

PIP_INSTALL = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, in which someone has staged a dataset and left a token."""
    folder = copy_checkout(tmp_path_factory.mktemp("source"))
    for name in ("datasets/kitlib-bundle/network.onnx", "submission/kaggle.json"):
        (folder / name).write_text("not for the wheel")
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that both are tested."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_quickstart_runs_from_an_installed_wheel(source, wheel, demo, tmp_path):
    python = bare_python(tmp_path / "env", absent=("kitlib", "__editable__"))
    run(python, *PIP_INSTALL, wheel, cwd=tmp_path)
    run(python.with_name("kitlib"), "init", "season", cwd=tmp_path)
    assert files_in(tmp_path / "season") == {
        *(f"notebooks/{path.name}" for path in source.glob("notebooks/*.ipynb")),
        *(f"datasets/kitlib-{name}/dataset-metadata.json" for name in ("bundle", "library", "wheels")),
        "submission/inference.ipynb",
        "submission/kernel-metadata.json",
    }
    parameters = ["-p", "data_dir", demo.folder, "-y", "overrides: {steps: 10}"]
    run(python, "-m", "papermill", "notebooks/00_quickstart.ipynb", "done.ipynb", *parameters, cwd=tmp_path / "season")
    assert list(pd.read_csv(tmp_path / "season" / "work" / "submission.csv").columns) == ["row_id", *demo.classes]


def test_a_git_url_installs_what_the_wheel_holds(source, wheel, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info"))
    commit_all(repository)
    run(sys.executable, *PIP_INSTALL, "--target", "site", f"git+{repository.as_uri()}", cwd=tmp_path)
    packed = {name.removeprefix("kitlib/") for name in zipfile.ZipFile(wheel).namelist() if name.startswith("kitlib/")}
    assert files_in(tmp_path / "site" / "kitlib") == packed >= files_in(source / "kitlib")
    assert not [name for name in packed if name.endswith((".onnx", "kaggle.json"))]
    assert (tmp_path / "site" / "bin" / "kitlib").exists()


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "03_train.ipynb").write_text("my own")
    cli.main(["init", str(tmp_path)])
    assert (tmp_path / "notebooks" / "03_train.ipynb").read_text() == "my own"
    assert (tmp_path / "submission" / "inference.ipynb").exists()
