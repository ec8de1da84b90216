"""Outside models: as members, as teachers, and under probes."""

import dataclasses
import shutil
import warnings
from pathlib import Path

import huggingface_hub
import imitations
import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

import kitlib
from kitlib import KitError, workspace
from kitlib.competition.demo import call
from kitlib.experiments.examples import build_dataset
from kitlib.inference.chunks import file_timelines
from kitlib.inference.network import Network
from kitlib.inference.postprocessing import PostProcessing, pool_windows
from kitlib.teachers.class_maps import read_labels
from kitlib.training.losses import ignoring_unknown, softmax
from kitlib.training.student import Student

pytestmark = pytest.mark.usefixtures("without_gpu")


@pytest.fixture(scope="module")
def named(demo):
    return imitations.with_scientific_names(demo)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {"perch": imitations.perch(folder / "perch"), "birdnet": imitations.birdnet(folder / "birdnet")}


@pytest.fixture(scope="module")
def work(named, entries, tmp_path_factory):
    """A work folder with both models as runs."""
    work = tmp_path_factory.mktemp("work")
    for name, entry in entries.items():
        kitlib.import_onnx(**entry, competition=named, folder=work / "runs" / name)
    return work


def run_of(work, name):
    return kitlib.Run.open(work / "runs" / name)


def owl_at(path, start_s, length_s):
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.01, round(length_s * 32_000))
    sound = call("lowowl", rng)[:9600]
    samples[round(start_s * 32_000) :][: len(sound)] += 0.5 * sound
    soundfile.write(path, samples, 32_000)
    return path


@pytest.mark.parametrize(
    ("name", "is_softmax", "embedding"), [("perch", True, "embedding"), ("birdnet", False, "embedding")]
)
def test_one_entry_adds_a_model(work, name, is_softmax, embedding):
    run = run_of(work, name)
    assert dict(zip(run.spec.known_classes, run.spec.columns)) == {"lowowl": 0, "whithr": 1, "yelmon": 2, "triwre": 3}
    assert (run.spec.classes[-1], run.spec.relatives) == ("risfin", [[4]])
    assert (run.spec.softmax, run.spec.probabilities, run.spec.embedding) == (is_softmax, False, embedding)
    assert "stand in for: risfin" in str(run) and "Unmatched: 0123, 47158son01, falwar" in str(run)


def test_labels_may_be_codes_and_must_fit_the_model(demo, entries, tmp_path):
    (tmp_path / "codes.txt").write_text("\n".join(["x", "LOWOWL", *"abcdefghijklmnopqr"]))
    entry = entries["birdnet"] | {"labels": tmp_path / "codes.txt", "competition": demo, "folder": tmp_path / "run"}
    assert kitlib.import_onnx(**entry).spec.columns == [1]
    (tmp_path / "codes.txt").write_text("lowowl\n")
    with pytest.raises(KitError, match="codes.txt has 1 labels, but the model's scores have 20 columns"):
        kitlib.import_onnx(**entry)


def test_a_label_file_is_never_shifted_or_taken_out_of_order(tmp_path):
    (path := tmp_path / "labels.csv").write_text("index;Scientific name\n1;Strix aluco\n0;Turdus merula\n")
    assert ["Turdus merula" in names for names in read_labels(path, 2)] == [True, False]
    path.write_text("Pica pica\nStrix aluco\nTurdus merula\n")
    with pytest.raises(KitError, match="has 3 labels"):
        read_labels(path, 2)


def test_a_model_comes_from_a_hub_repository_with_its_external_data(named, entries, tmp_path, monkeypatch):
    def download(repository, allow_patterns, local_dir):
        assert repository == "owner/perch"
        local_dir.mkdir(parents=True, exist_ok=True)
        for path in Path(entries["perch"]["model"]).parent.glob(allow_patterns):
            shutil.copy(path, local_dir)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HOME", str(tmp_path))
    entry = entries["perch"] | {"model": workspace.input_path("hf://owner/perch/model.onnx")}
    assert kitlib.import_onnx(**entry, competition=named, folder=tmp_path / "run").spec.softmax
    with pytest.raises(KitError, match="has no file absent.onnx"):
        workspace.input_path("hf://owner/perch/absent.onnx")


@pytest.mark.parametrize(
    ("start_s", "length_s", "row"), [(4.6, 15, 0), (5.1, 15, 1), (9.6, 15, 1), (4.0, 4.4, 0), (10.2, 11, 2)]
)
def test_each_row_is_scored_on_all_of_its_own_audio(work, tmp_path, start_s, length_s, row):
    owl = kitlib.predict(work / "runs/birdnet", owl_at(tmp_path / "a.wav", start_s, length_s))["lowowl"]
    assert owl[row] > 0.02 and (owl.drop(row) < owl[row] / 10).all()


def test_pseudo_labels_of_a_softmax_and_of_a_timid_teacher_name_the_call(named, work, tmp_path):
    soundscapes = named.soundscapes[-1:].assign(path=str(owl_at(tmp_path / "a.wav", 1, 5)))
    competition = dataclasses.replace(named, soundscapes=soundscapes)
    for name, least in {"perch": 0.4, "birdnet": 0.15}.items():
        labels = kitlib.pseudo_label(competition, [run_of(work, name)], [name])
        owl = labels.targets[0, named.classes.index("lowowl")]
        assert owl > least and owl > 0.7 * labels.targets.sum() and labels.taught == sorted(imitations.KNOWN)


def test_a_class_that_the_teacher_lacks_is_unknown_to_the_student(named, work):
    labels = kitlib.pseudo_label(named, [run_of(work, "birdnet")], ["birdnet"], work_dir=work)
    targets = build_dataset(named, kitlib.get_recipe("demo", pseudo_share=0.5), 0, pseudo=labels).pools[-1].targets
    assert (np.isnan(targets) == ~np.isin(named.classes, imitations.KNOWN)).all()
    logits = torch.zeros(1, len(named.classes), requires_grad=True)
    ignoring_unknown(softmax, logits, torch.from_numpy(targets[:1])).sum().backward()
    assert ((logits.grad[0] != 0).numpy() == np.isin(named.classes, imitations.KNOWN)).all()


def test_one_file_under_two_class_maps_is_two_members(demo, entries, tmp_path):
    entry = {key: value for key, value in entries["birdnet"].items() if key != "labels"} | {"competition": demo}
    runs = [kitlib.import_onnx(**entry, class_map={name: 0}, folder=tmp_path / name) for name in ("lowowl", "falwar")]
    oof = kitlib.predict_oof(demo, runs, tmp_path)
    kitlib.pack(kitlib.Blend.of(demo, oof.members, kitlib.search(oof).rule), runs, tmp_path / "bundle")
    predicted = kitlib.predict(tmp_path / "bundle", owl_at(tmp_path / "a.wav", 1, 5))
    assert predicted["lowowl"].item() == predicted["falwar"].item() > 0


def test_focal_recordings_do_not_score_an_outside_model_unless_it_declares_them_new(
    named, entries, work, trained, tmp_path
):
    unlabelled = dataclasses.replace(named, windows=named.windows[:0])
    outside, own = run_of(work, "birdnet"), run_of(trained, "first")
    assert kitlib.search(kitlib.predict_oof(unlabelled, [outside], work)).report["score"] is None
    blend = kitlib.search(kitlib.predict_oof(unlabelled, [outside, own], work))
    assert list(blend.table()["scored by"].items()) == [("first", "first"), ("birdnet", "nothing")]
    assert blend.report["score"] == kitlib.search(kitlib.predict_oof(unlabelled, [own], work)).report["score"]
    declared = kitlib.import_onnx(**entries["birdnet"], competition=named, folder=tmp_path / "run", seen=[])
    assert len(kitlib.predict_oof(unlabelled, [declared], work).files) == len(named.recordings)


@pytest.mark.parametrize("name", ["perch", "first"])
def test_embeddings_are_computed_once_and_go_on_after_a_kill(demo, work, trained, tmp_path, monkeypatch, name):
    folder = shutil.copytree((work if name == "perch" else trained) / "runs" / name, tmp_path / "runs" / name)
    paths, passes, run_for = list(demo.recordings["path"][:3]), [], Network.run_for
    part = kitlib.embed(folder, paths[:2])
    monkeypatch.setattr(Network, "run_for", lambda *arguments: passes.append(1) or run_for(*arguments))
    table = kitlib.embed(folder, paths)
    assert len(passes) == 2 and table[:4].equals(part) and table.shape == (6, 3 + {"perch": 24, "first": 96}[name])
    assert table[["start", "end"]][:2].to_numpy().tolist() == [[0, 5], [5, 8]]


def test_scoring_stores_the_embeddings_too_and_the_store_can_be_attached_elsewhere(named, work, tmp_path, monkeypatch):
    folder = shutil.copytree(work / "runs/birdnet", tmp_path / "working/runs/birdnet")
    kitlib.pseudo_label(named, [run_of(work, "birdnet")], ["birdnet"], work_dir=tmp_path / "input/earlier")
    copy = shutil.copy(named.soundscapes["path"].iloc[-1], tmp_path / "renamed.ogg")
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    monkeypatch.delattr(Network, "run_for")
    assert kitlib.embed(folder, copy).shape == (12, 3 + 20)


def test_overlap_moves_no_call_of_a_model_with_one_window_a_row():
    logits = np.array([[0], [0], [8], [0]], np.float32)
    timeline = kitlib.Timeline(np.arange(3.75, 20, 5), logits, np.ones((4, 1)), logits, np.array([np.inf]))
    assert (pool_windows(timeline, 4, 5, PostProcessing(overlap=True)).windows == logits).all()


def test_probes_learn_all_classes_and_share_one_pass_with_their_model(named, work, tmp_path, monkeypatch):
    probes = [
        kitlib.train(
            named,
            kitlib.get_recipe("probe", n_folds=3, steps=200, learning_rate=0.03, weight_decay=0.1),
            work / f"runs/probe-{fold}",
            fold=fold,
            teacher="perch",
        )
        for fold in (0, 1)
    ]
    runs = [*probes, run_of(work, "perch")]
    assert probes[0].spec.classes == named.classes and probes[0].history["validation_auc"].iloc[-1] > 0.9
    table, crickets = kitlib.run_table(named, probes, work), named.recordings["primary_label"] == "47158son01"
    held = crickets & ~named.recordings["id"].isin(probes[0].seen)
    assert (
        kitlib.predict(probes[0].folder, named.recordings["path"][held]).iloc[:, 3:].idxmax(axis=1) == "47158son01"
    ).all()
    assert (table["AUC"] > 0.7).all() and list(table["scored on"].str[-15:-12]) == ["S02", "S03"]

    weights = {"probe-0 +1 folds": 2, "perch": 1}
    blend = kitlib.search(kitlib.predict_oof(named, runs, work, members=list(weights)), weights=weights)
    assert blend.report["minutes"][0] == blend.report["minutes"][1]
    kitlib.pack(blend, runs, tmp_path / "bundle")
    assert len(list((tmp_path / "bundle").glob("*.onnx"))) == 1
    calls, session_run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: calls.append(1) or session_run(*given))
    path = named.soundscapes["path"][0]
    assert len(kitlib.predict(tmp_path / "bundle", path)) == len(calls) == 12

    embeddings = torch.tensor(kitlib.embed(work / "runs/perch", path).iloc[:, 3:].to_numpy())
    expected = kitlib.load_model(probes[0].folder)(embeddings).sigmoid()
    np.testing.assert_allclose(kitlib.predict(probes[0].folder, path)[named.classes], expected.detach(), atol=0.01)
    with pytest.raises(KitError, match="A probe needs a teacher"):
        kitlib.train(named, "probe", tmp_path / "none")


def test_a_student_learns_its_teachers_embeddings_and_ships_without_it(named, work, trained, monkeypatch):
    distances, forward = [], Student.forward
    monkeypatch.setattr(Student, "forward", lambda *given: distances.append(forward(*given)) or distances[-1])
    student = kitlib.train(named, kitlib.get_recipe("demo", steps=60), work / "runs/student", teacher="perch")
    first, last = (np.mean([distance.item() for _, distance in part]) for part in (distances[:3], distances[-10:]))
    assert last < 0.6 * first and student.seen > run_of(work, "perch").seen
    assert (student.info["recipe"]["pseudo_share"], student.info["teachers"]) == (0.2, ["perch"])
    assert not student.spec.is_outside and set(kitlib.predict_oof(named, [student], work).files["site"]) == {"S02"}
    with pytest.raises(KitError, match="different run .*teacher"):
        kitlib.train(
            named, kitlib.get_recipe("demo", steps=60, pseudo_share=0.2), student.folder, teacher=trained / "runs/first"
        )


def tiny_model(folder, level, precision=torch.float32, inputs=torch.float32):
    """An entry whose scores, for one class and a stranger, are a linear layer on `level(waves)`, (1, 1)."""

    class Tiny(torch.nn.Linear):
        def forward(self, waves):
            return super().forward(level(waves).repeat(1, 3).to(precision)).to(inputs)

    module = Tiny(3, 2).to(precision)
    module.weight.data[:], module.bias.data[:] = 0.25, -3
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.ones(1, 160_000, dtype=inputs),), folder / "tiny.onnx", dynamo=False)
    return {"model": folder / "tiny.onnx", "class_map": {"lowowl": 0}, "rate": 32_000, "window_s": 5}


def peak(waves):
    return waves.abs().amax(1, keepdim=True)


@pytest.mark.parametrize("inputs", [torch.float16, torch.float32])
def test_a_float16_model_scores_and_embeds(demo, tmp_path, inputs):
    entry = tiny_model(tmp_path, lambda waves: 8 * peak(waves), torch.float16, inputs)
    run = kitlib.import_onnx(**entry, competition=demo, folder=tmp_path / "run")
    soundfile.write(tmp_path / "a.wav", np.resize([0.5, -0.5], 160_000), 32_000)
    assert kitlib.predict(run.folder, tmp_path / "a.wav")["lowowl"].item() == pytest.approx(0.5, abs=1e-3)
    assert kitlib.embed(run.folder, tmp_path / "a.wav").iloc[0, 3:].tolist() == [4, 4, 4]


@pytest.mark.parametrize("softmax", [False, True])
def test_a_window_that_gives_nan_has_no_call_and_a_finite_embedding(demo, tmp_path, softmax):
    entry = tiny_model(tmp_path, lambda waves: 8 * peak(waves) / peak(waves / 2))
    run = kitlib.import_onnx(**entry, competition=demo, folder=tmp_path / "run", softmax=softmax)
    sound = np.resize([0.5, -0.5], 160_000)
    soundfile.write(tmp_path / "gap.wav", np.r_[sound, 0 * sound, sound], 32_000)
    soundfile.write(tmp_path / "silent.wav", 0 * sound, 32_000)
    paths = [tmp_path / "gap.wav", tmp_path / "silent.wav"]
    owl = kitlib.predict(run.folder, paths)["lowowl"]
    assert (owl[[0, 2]] > 0.4).all() and (owl[[1, 3]] < 1e-5).all()
    assert kitlib.embed(run.folder, paths)[0].tolist() == [16, 0, 16, 0]


def test_a_network_that_gives_nothing_finite_on_sound_is_reported(demo, tmp_path):
    entry = tiny_model(tmp_path, lambda waves: (0.4 - peak(waves)).sqrt())  # finite for silence and the trial's noise
    run = kitlib.import_onnx(**entry, competition=demo, folder=tmp_path / "run")
    soundfile.write(tmp_path / "a.wav", np.r_[np.resize([0.5, -0.5], 160_000), np.zeros(160_000)], 32_000)
    with pytest.raises(KitError, match="a.wav: model.onnx gave scores that are not finite"):
        file_timelines([run.network()], tmp_path / "a.wav", 5)
