"""The notebooks, through papermill."""

import dataclasses
import shutil

import nbformat
import pandas as pd
import pytest
import torch
from helpers import ROOT, run_notebook
from papermill import PapermillExecutionError

import kitlib
from kitlib.files.notebooks import defaults, read_notebook
from kitlib.inference.run import Run, find_runs

NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), ROOT / "submission/inference.ipynb"])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_committed_clean(path):
    notebook = nbformat.read(path, 4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    assert "data_dir = " in parameters.source and notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_the_quickstarts_hour_buys_unlike_members_and_ships_their_refits(demo, tmp_path):
    variations = defaults(read_notebook(ROOT / "notebooks/00_quickstart.ipynb"))["variations"]
    brief = {"steps": 2, "batch_size": 2}
    plan = kitlib.Quickstart(demo, tmp_path, overrides=brief, variations=variations, max_minutes=60)
    assert "- fine: 19.3 min. Recipe demo, n_fft=512, hop=320," in str(plan) and "fmax" not in str(plan)
    held_out = plan.train()
    refits = plan.refit(held_out)
    assert [run.name for run in held_out] == [f"quickstart-{name}-19.3min-0" for name in variations]
    assert [run.info["parent"] for run in refits] == [run.name for run in held_out]
    assert set(demo.recordings["id"]) <= refits[1].seen
    oof = kitlib.predict_oof(demo, held_out + refits, tmp_path)
    blend = kitlib.search(oof)
    for member in blend.members:
        assert (*member.scored_by, *member.runs) == (f"{member.name}-0", f"{member.name}-all")
    assert "Chance gives 0.500.\nWARNING" in kitlib.against_chance(blend, oof)  # two steps learn nothing


@pytest.mark.parametrize(("has_gpu", "recipe", "minutes"), [(True, "gpu", 57.9), (False, "cpu", 9.4)])
def test_the_quickstart_fits_its_defaults_to_the_machine(demo, tmp_path, monkeypatch, has_gpu, recipe, minutes):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    real = dataclasses.replace(demo, folder=tmp_path, recordings=demo.recordings.sample(35_000, replace=True))
    variations = defaults(read_notebook(ROOT / "notebooks/00_quickstart.ipynb"))["variations"]
    plan = kitlib.Quickstart(real, tmp_path, variations=variations)
    assert plan.members == {"plain": kitlib.get_recipe(recipe)} and plan.member_minutes == minutes


def test_the_blends_plot_keeps_its_labels_apart(trained):
    blend = kitlib.Blend.load(trained / "blend.json")
    members = [dataclasses.replace(blend.members[0], name=f"a-long-name-of-a-member-{row}") for row in range(12)]
    report = blend.report | {"tuning_scores": [0.9] * 12, "minutes": [1.0] * 12}
    figure = kitlib.plots.score_against_time(dataclasses.replace(blend, members=members, report=report))
    figure.draw_without_rendering()
    left, right = figure.axes
    boxes = [label.get_window_extent() for label in [*left.get_yticklabels(), *left.texts, *right.texts]]
    assert len(boxes) == 36 and {box.count_overlaps(boxes) for box in boxes} == {1}


def test_pseudo_labels_a_sweep_of_students_and_the_search(demo, trained, tmp_path):
    folders = {"data_dir": demo.folder, "work_dir": shutil.copytree(trained / "runs", tmp_path / "work/runs").parent}
    shown = run_notebook("notebooks/04_pseudo_label.ipynb", tmp_path, **folders, teachers=["first", "second"])
    assert "can still judge a student: S02" in shown
    options = {"variations": {"student": {"pseudo_share": 0.3, "seed": 1}}, "overrides": {"steps": 5}}
    run_notebook("notebooks/08_sweep.ipynb", tmp_path, **folders, **options)
    student = Run.open(tmp_path / "work/runs/student")
    assert (student.info["seed"], student.info["steps"], student.info["recipe"]["pseudo_share"]) == (1, 5, 0.3)

    written = student.onnx_path.stat().st_mtime_ns
    options["variations"]["first"] = {}
    with pytest.raises(PapermillExecutionError, match="(?s)1 of 2 runs failed.*first: .*is a different run"):
        run_notebook("notebooks/08_sweep.ipynb", tmp_path, **folders, **options)
    assert student.onnx_path.stat().st_mtime_ns == written

    shown = run_notebook(
        "notebooks/05_ensemble.ipynb", tmp_path, **folders, pair=["first", "student"], paper_table=True
    )
    assert "ensemble: removal, max pooling" in shown and "We cannot tell" in shown and "Out-of-fold macro AUC" in shown


def test_the_papers_four_networks_train_export_and_predict(demo, tmp_path):
    small = shutil.copytree(demo.folder, tmp_path / "data", ignore=shutil.ignore_patterns("*Train_*", "*_labels.csv"))
    pd.read_csv(small / "train.csv", dtype=str)[:3].to_csv(small / "train.csv", index=False)
    shutil.copy(demo.recordings["path"][0], small / "test_soundscapes" / "test.ogg")
    folders, names = {"data_dir": small, "work_dir": tmp_path / "work"}, ["cnn14", "resnet", "resnet38", "vanilla"]
    overrides = {"steps": 1, "batch_size": 2, "excerpt_s": 2, "pretrained": False}
    variations = {name: {"recipe": name, "fold": "all"} for name in names}
    run_notebook("notebooks/08_sweep.ipynb", tmp_path, **folders, variations=variations, overrides=overrides)
    assert [run.info["recipe"]["predictor"] for run in find_runs(tmp_path / "work")] == names
    run_notebook("notebooks/05_ensemble.ipynb", tmp_path, **folders, time_limit_minutes=10_000)
    run_notebook("notebooks/07_package.ipynb", tmp_path, **folders, bundle_dir=tmp_path / "bundle")
    shown = run_notebook("submission/inference.ipynb", tmp_path, data_dir=small, bundle_dir=tmp_path / "bundle")
    assert "with 4 of 4 members" in shown
    submitted = pd.read_csv(tmp_path / "submission.csv", index_col="row_id")
    assert list(submitted.index) == ["test_5", "test_10"] and (submitted["0123"] > 0).all()


def test_the_way_through_on_real_2021_audio(real_data, tmp_path):
    folders = {"data_dir": real_data / "mini-2021", "work_dir": tmp_path / "work"}
    options = {"recipe": "demo", "overrides": {"steps": 30}, "noise_dir": real_data / "noise", "fold": 2}  # two files
    run_notebook("notebooks/03_train.ipynb", tmp_path, **folders, **options)
    assert "Out-of-fold row-wise F1" in run_notebook("notebooks/05_ensemble.ipynb", tmp_path, **folders)
    run_notebook("notebooks/07_package.ipynb", tmp_path, **folders, bundle_dir=tmp_path / "bundle")
    shutil.copytree(real_data / "mini-2021/train_soundscapes", tmp_path / "test/test_soundscapes")
    shutil.copy(real_data / "mini-2021/sample_submission.csv", tmp_path / "test")
    run_notebook("submission/inference.ipynb", tmp_path, data_dir=tmp_path / "test", bundle_dir=tmp_path / "bundle")
    submitted = pd.read_csv(tmp_path / "submission.csv")
    assert list(submitted.columns) == ["row_id", "birds"]
    labelled = pd.read_csv(real_data / "mini-2021/train_soundscape_labels.csv")["row_id"]
    assert set(submitted["row_id"]) ^ set(labelled) == {"10_BLKFR_470", "7_ORANGE_305"}  # audio past the last label
    assert set(submitted["birds"].str.split().sum()) <= {
        "nocall",
        *kitlib.read_competition(real_data / "mini-2021").classes,
    }


def test_quickstart_on_a_folder_per_species(demo, tmp_path):
    options = {"data_dir": demo.folder / "train_audio", "recipe": "demo", "overrides": {"steps": 20}}
    assert "held-out focal recordings" in run_notebook("notebooks/00_quickstart.ipynb", tmp_path, **options)
    assert list(kitlib.predict(tmp_path / "work/bundle", demo.recordings["path"][0]).columns[3:]) == demo.classes
