"""Sweeps and rounds, and the training notebook that they run."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from helpers import ROOT, run_notebook

import kitlib
from kitlib import KitError, cli, workspace
from kitlib.experiments import rounds as rounds_module
from kitlib.experiments import sweep as sweep_module
from kitlib.teachers.pseudo_labels import PseudoLabels

BRIEF = {"steps": 2, "batch_size": 2, "validation_clips": 2, "backgrounds": 2}
OWN_LOSS = """
def squared(logits, targets):
    return (logits.sigmoid() - targets).square().mean(1)


own_parts["loss"] = squared
"""


@pytest.fixture
def project(tmp_path):
    """A project whose 03_train has a loss of its own."""
    cli.init(tmp_path / "project")
    path = tmp_path / "project/notebooks/03_train.ipynb"
    notebook = nbformat.read(path, 4)
    next(cell for cell in notebook.cells if "own_parts = " in cell.source).source += OWN_LOSS
    nbformat.write(notebook, path)
    return tmp_path / "project"


def test_the_training_notebook_is_the_projects_from_anywhere(project, tmp_path, monkeypatch):
    def found(cwd, work=tmp_path / "work", noted=""):
        monkeypatch.chdir(cwd)
        return workspace.training_notebook("", work, noted).parents[1]

    assert found(project) == found(project / "notebooks") == found(project / "work") == project
    assert found(tmp_path, work=project / "work") == project
    assert found(tmp_path, noted=project) == found(ROOT, noted=project) == project
    assert found(tmp_path) == ROOT
    moved = project.rename(tmp_path / "moved")
    assert found(moved, noted=project) == moved
    with pytest.raises(KitError, match="no notebooks/03_train.ipynb in .*project. Set `notebook`"):
        found(tmp_path, noted=project)
    assert workspace.training_notebook("mine.ipynb", tmp_path, project) == Path("mine.ipynb")


def test_a_sweep_from_elsewhere_trains_with_the_projects_loss(project, demo, tmp_path):
    options = {"data_dir": demo.folder, "overrides": BRIEF, "variations": {"a": {}}}
    shown = run_notebook(project / "notebooks/08_sweep.ipynb", tmp_path / "elsewhere", **options)
    assert f"Training a with {project / 'notebooks/03_train.ipynb'}" in shown
    with pytest.raises(KitError, match="different run.*loss"):
        kitlib.train(demo, kitlib.get_recipe("demo", **BRIEF), tmp_path / "elsewhere/work/runs/a")


MEETING = """
import os
from faults import wait_until
from kitlib.base.parallel import usable_cores

seat = f"{name} {os.environ['CUDA_VISIBLE_DEVICES']} {usable_cores()}"
(work / f"{seat}.seat").touch()
wait_until(lambda: len(list(work.glob("*.seat"))) == 2)
"""


def test_a_sweep_trains_a_fold_on_each_gpu_at_once(project, demo, tmp_path, monkeypatch):
    path = project / "notebooks/03_train.ipynb"
    notebook = nbformat.read(path, 4)
    next(cell for cell in notebook.cells if "own_parts = " in cell.source).source += MEETING
    nbformat.write(notebook, path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    monkeypatch.setattr(sweep_module, "visible_gpus", lambda: ["12", "13"])
    monkeypatch.setattr(sweep_module, "usable_cores", lambda: 2)
    folds = {"a": {"fold": 0}, "b": {"fold": 1}}
    table = kitlib.sweep(path, folds, tmp_path, data_dir=str(demo.folder), recipe="demo", overrides=BRIEF)
    assert {path.stem for path in tmp_path.glob("*.seat")} == {"a 12 1", "b 13 1"}
    assert table[["state", "fold"]].to_numpy().tolist() == [["finished", 0], ["finished", 1]]
    assert sorted(pd.read_csv(tmp_path / "experiments.csv")["name"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("jobs", "shared_out"),
    [
        ({"a": {}, "b": {}, "c": {}}, True),
        ({"a": {"teacher": "first"}, "b": {"teacher": "first"}}, True),
        ({"a": {"weights": "work/runs/fold0"}, "b": {"weights": "work/runs/fold1"}}, True),  # a noisy student's round
        ({"a": {}}, False),
        ({"a": {}, "first": {}}, False),  # which is finished
        ({"a": {}, "b": {"teacher": "a"}}, False),
        ({"a": {}, "b": {"weights": "work/runs/a"}}, False),
        ({"a": {}, "b": {"weights": "work/runs/a/model.safetensors"}}, False),
        ({"a": {}, "b": {"processes": 2}}, False),
    ],
)
def test_only_enough_independent_runs_get_a_gpu_each(trained, monkeypatch, jobs, shared_out):
    monkeypatch.setattr(sweep_module, "visible_gpus", lambda: ["0", "1"])
    assert bool(sweep_module._gpus_to_share_out(ROOT / "notebooks/03_train.ipynb", jobs, trained)) == shared_out


def test_rounds_differ_and_train_with_the_projects_loss(project, demo, trained):
    work = shutil.copytree(trained / "runs", project / "work/runs").parent
    rounds = [{"predictor": "test_efficientnet", "cap": 0.1}, {"predictor": "test_efficientnet", "weights": "round1"}]
    rounds[1] |= {"most_files": 1, "seed": 3}
    options = {"data_dir": demo.folder, "teachers": "first", "overrides": BRIEF, "labelling": {"cap": 0.3}}
    run_notebook(project / "notebooks/09_noisy_student.ipynb", project, **options, rounds=rounds)
    first, second = (PseudoLabels.load(work / f"round{number}-labels", demo.classes) for number in (1, 2))
    assert first.targets.sum(axis=1).max() < 0.101 < second.targets.sum(axis=1).max() < 0.301
    assert first.windows["file"].nunique() > second.windows["file"].nunique() == 1
    log = pd.read_csv(work / "experiments.csv", index_col="name")
    assert list(log.loc["round2-0", ["parent", "teacher"]]) == ["round1-0", "round1-0"]
    recipe = kitlib.get_recipe("demo", **BRIEF, predictor="test_efficientnet", pseudo_share=0.35, pseudo_balance=1)
    recipe = recipe.replace(soundscape_share=0.0975)
    with pytest.raises(KitError, match=r"different run \([^;]*loss"):
        kitlib.train(demo, recipe, work / "runs/round1-0", pseudo_labels=work / "round1-labels")


def test_rounds_without_a_notebook_take_code_and_skip_what_is_finished(demo, trained, tmp_path):
    rows = []
    given = (demo, kitlib.get_recipe("demo", **BRIEF), kitlib.find_runs(trained), ["first"], tmp_path)
    kitlib.noisy_student(*given, rounds=1, refit=True, callback=rows.append)
    assert len(rows) == 2
    students = kitlib.noisy_student(*given, rounds=[{}, {"weights": "round1"}], refit=True, callback=rows.append)
    assert [run.name for run in students] == ["round1-0", "round1-all", "round2-0", "round2-all"]
    assert [run.info["parent"] for run in students[2:]] == ["round1-0", "round1-all"] and len(rows) == 4


def test_a_student_starts_from_its_teacher_if_that_has_its_network(demo, trained, tmp_path):
    given = (demo, kitlib.get_recipe("demo", **BRIEF), kitlib.find_runs(trained), ["first"], tmp_path)
    rounds = [{"dropout": 0.3}, {"weights": "", "pseudo_share": 0.5}, {"bands": 40, "soundscape_share": 0.5}]
    students = kitlib.noisy_student(*given, rounds=rounds, labelling={"most_files": 1})
    assert [run.info["parent"] for run in students] == ["first", None, None]
    names = ("pseudo_share", "pseudo_balance", "soundscape_share")
    shares = [[run.info["recipe"][name] for name in names] for run in students]
    assert shares == [[0.35, 1, 0.0975], [0.5, 0, 0.15], [0.35, 1, 0.5]]


def test_on_kaggle_a_failed_round_does_not_cost_the_earlier_ones(demo, trained, tmp_path, monkeypatch, capsys):
    given = (demo, kitlib.get_recipe("demo", **BRIEF), kitlib.find_runs(trained), ["first"], tmp_path)
    rounds = [{}, {"weights": "absent.pt"}]
    with pytest.raises(KitError, match="absent.pt"):
        kitlib.noisy_student(*given, rounds=rounds)
    monkeypatch.setattr(rounds_module.mounts, "on_kaggle", lambda: True)
    assert [run.name for run in kitlib.noisy_student(*given, rounds=rounds)] == ["round1-0"]
    assert "absent.pt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rounds", "cause"),
    [
        (0, "rounds must be a whole number"),
        ([], "a dictionary for each round"),
        ([{}, 2], "a dictionary for each round"),
        ([{}, {"fold": 1}], "Round 2 cannot set fold"),
        ([{}, {"mixpu": 0.5}], "Did you mean 'mixup'"),
        ([{}, {"recipe": "b00"}], "Did you mean 'b0'"),
    ],
)
def test_a_mistake_in_any_round_stops_before_the_first(demo, tmp_path, rounds, cause):
    with pytest.raises(KitError, match=cause):
        kitlib.noisy_student(demo, "demo", [], [], tmp_path, rounds=rounds, notebook=ROOT / "notebooks/03_train.ipynb")
