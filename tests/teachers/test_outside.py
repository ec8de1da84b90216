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
from kitlib.experiments.inputs import Teaching
from kitlib.inference.chunks import file_timelines
from kitlib.inference.network import Network
from kitlib.inference.postprocessing import PostProcessing, pool_windows
from kitlib.recipes import Recipe
from kitlib.teachers.class_maps import read_labels
from kitlib.teachers.teacher import TeacherOutputs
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


@pytest.mark.parametrize(("name", "threshold"), [("perch", 10), ("birdnet", 0)])
def test_one_entry_adds_a_model(work, name, threshold):
    run = run_of(work, name)
    assert dict(zip(run.spec.known_classes, run.spec.columns)) == {"lowowl": 0, "whithr": 1, "yelmon": 2, "triwre": 3}
    assert (run.spec.classes[-1], run.spec.relatives) == ("risfin", [[4]])
    assert (run.spec.threshold, run.spec.probabilities, run.spec.embedding) == (threshold, False, "embedding")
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
    assert kitlib.import_onnx(**entry, competition=named, folder=tmp_path / "run").spec.threshold == 10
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
    recipe = kitlib.get_recipe("probe", n_folds=3)
    probes = [kitlib.train(named, recipe, work / f"runs/part-{fold}", fold=fold, teacher="perch") for fold in (0, 1)]
    runs = [*probes, run_of(work, "perch")]
    assert probes[0].spec.classes == named.classes and probes[0].history["validation_auc"].iloc[-1] > 0.9
    table, crickets = kitlib.run_table(named, probes, work), named.recordings["primary_label"] == "47158son01"
    held = crickets & ~named.recordings["id"].isin(probes[0].seen)
    assert (
        kitlib.predict(probes[0].folder, named.recordings["path"][held]).iloc[:, 3:].idxmax(axis=1) == "47158son01"
    ).all()
    assert (table["AUC"] > 0.7).all() and list(table["scored on"].str[-15:-12]) == ["S02", "S03"]

    weights = {"part-0 +1 folds": 2, "perch": 1}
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


@pytest.fixture(scope="module")
def probe(named, work):
    return kitlib.train(named, kitlib.get_recipe("probe", n_folds=3), work / "runs/probe", teacher="birdnet")


def test_one_call_fits_a_probes_refit_and_the_folds_that_judge_it_on_every_file(named, work, probe):
    folds = [run_of(work, f"probe-fold{fold}") for fold in range(3)]
    assert probe.is_refit and [run.info["fold"] for run in folds] == [0, 1, 2] and "windows_weight" in str(probe)
    oof = kitlib.predict_oof(named, [probe, *folds], work)
    assert [list(member.runs) for member in oof.members] == [["probe"]]
    assert len(oof.files) == named.soundscapes["labelled"].sum() and kitlib.search(oof).report["score"] > 0.7
    assert kitlib.train(named, Recipe(**probe.info["recipe"]), probe.folder, teacher="birdnet").info == probe.info


@pytest.mark.parametrize(("explained", "members"), [(0.99, ["probe"]), (0.9, ["birdnet", "probe"])])
def test_a_model_is_not_blended_with_a_probe_that_holds_its_head(named, work, probe, explained, members):
    fold = run_of(work, "probe-fold0")
    assert fold.history["teacher_r2"].item() > 0.99  # its head is a linear layer
    fold.info["history"][0]["teacher_r2"] = explained
    oof = kitlib.predict_oof(named, [run_of(work, "birdnet"), probe, fold], work)
    assert [member.name for member in oof.members] == members


def test_a_probe_owes_nothing_to_the_labels_that_its_fold_holds_out(named, work, probe, tmp_path):
    fold = run_of(work, "probe-fold0")
    held_out = named.soundscapes["file"][~named.soundscapes["id"].isin(fold.seen)]
    labels = named.windows["labels"].copy()
    rows = named.windows["file"].isin(held_out)
    labels[rows] = labels[rows].to_numpy()[::-1]
    assert not labels.equals(named.windows["labels"])
    shuffled = dataclasses.replace(named, windows=named.windows.assign(labels=labels))
    again = kitlib.train(shuffled, Recipe(**fold.info["recipe"]), work / "runs/shuffled", fold=0, teacher="birdnet")
    assert again.spec.head == fold.spec.head


def test_a_probe_without_labelled_windows_keeps_its_teacher_and_learns_the_other_classes(named, work):
    unlabelled = dataclasses.replace(named, windows=named.windows[:0])
    run = kitlib.train(unlabelled, kitlib.get_recipe("probe", n_folds=3), work / "runs/focal", fold=0, teacher="perch")
    assert run.history[["teacher_weight", "windows_weight"]].to_numpy().tolist() == [[1, 0]]
    assert run.history["validation_auc"].item() > 0.9 and "falwar" in run.spec.classes


def test_a_probe_teaches_from_the_stored_embeddings(named, work, probe, monkeypatch):
    file = named.soundscapes[~named.soundscapes["labelled"]][:1]
    predicted = kitlib.predict(probe.folder, file["path"])[named.classes].to_numpy()
    monkeypatch.delattr(Network, "run_for")
    one_file = dataclasses.replace(named, soundscapes=file)
    labels = kitlib.pseudo_label(one_file, [probe], ["probe"], power=1, cap=99, work_dir=work)
    assert np.corrcoef(labels.targets.ravel(), predicted.ravel())[0, 1] > 0.9


def test_a_probe_of_ones_own_run_holds_out_fold_0_alone(demo, trained, tmp_path):
    run = kitlib.train(demo, "probe", tmp_path / "runs/probe", teacher=trained / "runs/first")
    assert [found.info["fold"] for found in kitlib.find_runs(tmp_path)] == [0]
    assert kitlib.run_table(demo, [run], tmp_path)["AUC"].item() > 0.8


def test_a_student_learns_its_teachers_embeddings_and_ships_without_it(named, work, trained, monkeypatch):
    distances, forward = [], Student.forward
    monkeypatch.setattr(Student, "forward", lambda *given: distances.append(forward(*given)) or distances[-1])
    student = kitlib.train(named, kitlib.get_recipe("demo", steps=60), work / "runs/student", teacher="perch")
    first, last = (np.mean([distance.item() for _, distance in part]) for part in (distances[:3], distances[-10:]))
    assert last < 0.6 * first and student.seen > run_of(work, "perch").seen
    assert (student.info["recipe"]["pseudo_share"], student.info["teachers"]) == (0.3, ["perch"])
    assert not student.spec.is_outside and set(kitlib.predict_oof(named, [student], work).files["site"]) == {"S02"}
    with pytest.raises(KitError, match="different run .*teacher"):
        kitlib.train(
            named, kitlib.get_recipe("demo", steps=60, pseudo_share=0.3), student.folder, teacher=trained / "runs/first"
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


def test_peak_centres_each_window_and_scales_it(demo, tmp_path):
    entry = tiny_model(tmp_path, lambda waves: 8 * peak(waves))
    run = kitlib.import_onnx(**entry, competition=demo, folder=tmp_path / "run", peak=0.25)
    sound = np.resize([0.5, -0.5], 160_000)
    soundfile.write(tmp_path / "a.wav", np.r_[sound, 0.3 + sound / 100, 0.3 + 0 * sound], 32_000, "FLOAT")
    np.testing.assert_allclose(kitlib.embed(run.folder, tmp_path / "a.wav")[0], [2, 2, 0], atol=0.2)
    with pytest.raises(KitError, match="peak"):
        kitlib.import_onnx(**entry, competition=demo, folder=tmp_path / "run", peak=-1)


@pytest.fixture(scope="module")
def chorus(demo, tmp_path_factory):
    """A softmax over 14,795 classes, with logits like Perch's, and a soundscape with four calls and then none."""
    folder = tmp_path_factory.mktemp("chorus")
    absent = torch.from_numpy(np.random.default_rng(0).normal(1, 2, 14_795)).float()
    absent[:5] = 1

    class Chorus(torch.nn.Module):
        def forward(self, waves):
            return absent + (peak(waves) > 0.4) * 8 * (torch.arange(len(absent)) < 4)

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Chorus(), (torch.ones(1, 160_000),), folder / "model.onnx", dynamo=False)
    sound = np.resize([0.5, -0.5], 160_000)
    soundfile.write(folder / "a.wav", np.r_[sound, sound / 10], 32_000)
    competition = dataclasses.replace(demo, soundscapes=demo.soundscapes[-1:].assign(path=str(folder / "a.wav")))
    columns = {name: index for index, name in enumerate(demo.classes[:5])}
    run = kitlib.import_onnx(folder / "model.onnx", demo, folder / "run", rate=32_000, window_s=5, class_map=columns)
    return competition, run


def test_four_species_at_once_are_all_found_by_a_large_softmax(chorus):
    competition, run = chorus
    found = kitlib.predict(run.folder, competition.soundscapes["path"])[competition.classes[:5]].to_numpy()
    np.testing.assert_allclose(found, [[0.88] * 4 + [0], [0] * 5], atol=0.01)


def test_four_species_at_once_are_not_taught_as_no_call(chorus):
    competition, run = chorus
    targets = torch.from_numpy(kitlib.pseudo_label(competition, [run], ["run"], power=1).targets).float()
    logits = torch.zeros_like(targets, requires_grad=True)
    softmax(logits, targets).sum().backward()
    assert targets[0].sum() > 0.99 and targets[1].sum() < 0.02
    assert (logits.grad < 0).nonzero().tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]


def test_a_distilled_student_gets_the_whole_label_of_each_of_four_species(chorus):
    competition, run = chorus
    teaching = Teaching.gather(competition, kitlib.get_recipe("demo"), 0, run.folder, None, None, [])
    np.testing.assert_allclose(teaching.pseudo.targets[0, :5], [0.88] * 4 + [0], atol=0.01)


def test_a_distilled_student_gets_a_timid_teachers_labels_lifted_and_balanced(demo, tmp_path):
    run = kitlib.import_onnx(
        **tiny_model(tmp_path, lambda waves: 0 * peak(waves)), competition=demo, folder=tmp_path / "run"
    )
    teaching = Teaching.gather(demo, kitlib.get_recipe("demo"), 0, run.folder, None, None, [])
    np.testing.assert_allclose(teaching.pseudo.targets[:, demo.classes.index("lowowl")], 0.0474**0.6, atol=0.002)
    assert (teaching.recipe.pseudo_share, teaching.recipe.pseudo_balance) == (0.3, 1)


def test_a_teachers_labels_do_not_outweigh_a_recordings_own():
    logits = np.full((1, 4), 5, np.float16)
    outputs = TeacherOutputs(5, {"a": np.ones((1, 2))}, {"a": logits}, np.ones(4, bool))
    np.testing.assert_allclose(outputs.targets_for("a", 0, 5)[1], 0.25, rtol=1e-5)
