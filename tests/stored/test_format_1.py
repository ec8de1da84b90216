"""What the first release stored opens, predicts what it did, resumes and blends. All of it is synthetic."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import kitlib
from kitlib.competition.origins import is_group
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.search import search
from kitlib.inference.blend import Blend
from kitlib.inference.bundle import pack
from kitlib.inference.run import Run, find_runs
from kitlib.recipes import Recipe
from kitlib.submit.offline import write_submission
from kitlib.teachers.pseudo_labels import PseudoLabels


@pytest.fixture
def stored(tmp_path):
    """The competition, its work folder, and what that release computed from them."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    return kitlib.read_competition(tmp_path / "data"), tmp_path / "work", expected


def test_the_bundle_and_the_blend_predict_what_they_did(stored):
    competition, work, expected = stored
    pack(Blend.load(work / "blend.json"), find_runs(work), work / "repacked")
    for bundle in (work / "bundle", work / "repacked"):
        predicted = kitlib.predict(bundle, competition.folder / "test_soundscapes")
        np.testing.assert_allclose(predicted[competition.classes], expected["predict"], atol=1e-4)
        submitted = write_submission(bundle, competition.folder, work / "submission.csv")
        np.testing.assert_allclose(submitted[competition.classes], expected["submission"], atol=1e-4)


def test_the_finished_run_is_skipped_and_the_stopped_one_resumes_and_blends(stored):
    competition, work, _ = stored
    finished, stopped = (Run.open(work / "runs" / name) for name in ("finished", "stopped"))
    assert kitlib.train(competition, Recipe(**finished.info["recipe"]), finished.folder).info == finished.info
    recipe = Recipe(**stopped.info["recipe"])
    resumed = kitlib.train(competition, recipe, stopped.folder, pseudo_labels=work / "pseudo_labels")
    assert (stopped.info["steps"], resumed.info["steps"], resumed.info["state"]) == (1, 4, "finished")
    assert resumed.info["train_seconds"] > stopped.info["train_seconds"] and all(
        map(is_group, resumed.seen ^ stopped.seen)
    )
    blend = search(predict_oof(competition, find_runs(work), work), method="removal")
    assert "finished" in [member.name for member in blend.members] and blend.report["score"] > 0.5


def test_a_run_with_a_dropped_setting_loads_and_is_logged(stored):
    competition, work, _ = stored
    run = Run.open(work / "runs/finished")
    assert (
        "crops" in (run.folder / "run.json").read_text() and kitlib.load_model(run.folder).classes == run.spec.classes
    )
    kitlib.log_experiments(work, [run])
    assert "finished" in (work / "experiments.csv").read_text()


def test_the_pseudo_labels_are_whole(stored):
    competition, work, expected = stored
    labels = PseudoLabels.load(work / "pseudo_labels", competition.classes)
    np.testing.assert_array_equal(labels.targets, expected["pseudo_labels"])
    assert labels.teachers == ["finished"] and labels.seen == Run.open(work / "runs/finished").seen
    assert list(labels.windows["end"]) == [5, 10, 15] * 2


def test_the_copy_that_gives_an_old_run_embeddings_is_gone_when_python_ends(stored, tmp_path):
    _, work, _ = stored
    code = "import sys; from kitlib.inference.run import Run; print(Run.open(sys.argv[1]).embedder.network().path)"
    command = [sys.executable, "-c", code, work / "runs/finished"]
    printed = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(tmp_path)}, text=True)
    folder = Path(printed.strip()).parent
    assert folder.parent == tmp_path
    assert not folder.exists()


def test_the_presence_model_predicts_what_it_did(stored):
    competition, work, expected = stored
    predicted = kitlib.PresenceModel.load(work / "presence").predict(competition.recordings["path"])
    np.testing.assert_allclose(predicted, expected["presence"], atol=1e-5)
