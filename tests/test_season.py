"""A season in small, through the notebooks, on synthetic audio."""

import shutil

import nbformat
import numpy as np
import pandas as pd
import soundfile
from helpers import run_notebook

import kitlib
from kitlib.competition.demo import call
from kitlib.kaggle import datasets

STEP = """def postprocess(table):
    import numpy as np

    table["lowowl"] *= np.where(table["hour"] < 6, 1, 0.5)
    return table
"""


def test_from_the_first_run_to_the_staged_submission(demo, tmp_path, monkeypatch):
    work, data = tmp_path / "work", shutil.copytree(demo.folder, tmp_path / "data")
    (tmp_path / "more/Synthetic Owl").mkdir(parents=True)
    soundfile.write(tmp_path / "more/Synthetic Owl/XC1.wav", call("lowowl", np.random.default_rng(0)), 32_000)
    (tmp_path / "fixes.csv").write_text("filename,drop\nSYN011.ogg,yes\n")
    (tmp_path / "step.py").write_text(STEP)
    folders = {"data_dir": data, "work_dir": work}
    inputs = {"extra_dirs": [str(tmp_path / "more")], "corrections": tmp_path / "fixes.csv"}

    run_notebook("notebooks/03_train.ipynb", tmp_path, **folders, **inputs, name="first", overrides={"steps": 40})
    competition = kitlib.read_competition(data)
    kitlib.train(competition, kitlib.get_recipe("demo", steps=10, taxa=["Amphibia"]), work / "runs/frogs")
    run_notebook(
        "notebooks/09_noisy_student.ipynb", tmp_path, **folders, **inputs, teachers=["first"], overrides={"steps": 10}
    )
    runs = {run.name: run for run in kitlib.find_runs(work)}
    assert "XC1" in runs["round2-0"].seen and "SYN011" not in runs["round2-0"].seen
    assert [runs[f"round{number}-0"].info["pseudo_labels"] for number in (1, 2)] == ["round1-labels", "round2-labels"]

    weights = {"first": 3, "round2": 1, "frogs": 2}
    shown = run_notebook(
        "notebooks/05_ensemble.ipynb",
        tmp_path,
        **folders,
        weights=weights,
        rule={"prior": 0, "combine": "logit"},
        postprocess_file=tmp_path / "step.py",
    )
    assert "on 3 held-out synthetic soundscapes (S02)" in shown and "That is with your postprocess" in shown
    run_notebook("notebooks/07_package.ipynb", tmp_path, **folders)
    blend = kitlib.Blend.load(work / "blend.json")
    assert dict(blend.table()["weight"]) == weights and "np.where" not in (work / "bundle/bundle.json").read_text()
    experiments = pd.read_csv(work / "experiments.csv", index_col="name")
    assert experiments.loc["round2-0", "teacher"] == "round1-0" and experiments["local_score"].notna().sum() == 5

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "runtime", lambda *_: [])  # the wheels, which the Kaggle tests cover
    staged = kitlib.kaggle.stage_submission(work / "bundle", "me", work, blend.postprocess).folder / "inference.ipynb"
    assert STEP.strip() in [cell.source for cell in nbformat.read(staged, 4).cells]
    predictions, truth = kitlib.out_of_fold(data, work)
    for file in set(predictions["file"]):
        shutil.copy(data / "train_soundscapes" / file, data / "test_soundscapes")
    run_notebook(staged, tmp_path, data_dir=data, bundle_dir=work / "bundle")
    submitted, namespace = pd.read_csv(tmp_path / "submission.csv"), {}
    exec(STEP, namespace)
    local = kitlib.write_submission(work / "bundle", data, tmp_path / "local.csv", postprocess=namespace["postprocess"])
    pd.testing.assert_frame_equal(submitted, local, check_dtype=False)
    assert list(submitted["row_id"]) == list(predictions["row_id"]) == list(truth["row_id"])
    np.testing.assert_allclose(
        submitted[demo.classes], namespace["postprocess"](predictions.copy())[demo.classes], rtol=1e-4
    )
    assert (
        truth[demo.classes].sum().sum()
        == demo.windows["labels"][demo.windows["file"].str.contains("S02")].map(len).sum()
    )
    assert not kitlib.out_of_fold(data, work, "frogs").predictions["0123"].equals(predictions["0123"])
