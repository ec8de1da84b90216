"""The guards between a workspace and Kaggle. test_kaggle_chain.py goes the whole way."""

import dataclasses
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import nbformat
import onnxruntime
import pytest
from helpers import ROOT, run_notebook
from kaggle_standin import GPU_WHEEL, LAYOUTS, USER, kaggle, use_wheels, write_outside_model, write_wheel  # noqa: F401

from kitlib import Blend, KitError, Run, cli, get_recipe, workspace
from kitlib.files import hub, mounts
from kitlib.files.notebooks import defaults, parameter_cells, read_notebook, tagged
from kitlib.kaggle import contents, datasets, kitlib_setup, publishing
from kitlib.kaggle.inputs import Inputs
from kitlib.kaggle.kernels import INFERENCE, Kernel, describe, save_runtime, stage_submission
from kitlib.kaggle.staging import stage

TRAIN = "notebooks/03_train.ipynb"
SWEEP = "notebooks/08_sweep.ipynb"
ROUNDS = "notebooks/09_noisy_student.ipynb"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture(params=LAYOUTS)
def mount(request, tmp_path, monkeypatch):
    """Attaches an input with some files, in each layout."""
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    (tmp_path / "working").mkdir()
    return lambda kind, name, *files: touch(tmp_path / "input" / LAYOUTS[request.param](kind, name), *files)


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    """A workspace with wheels from an index of empty ones, for several Pythons and systems."""
    folder, index = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("index")
    cli.init(folder)
    for name, version in [*datasets.packages().items(), GPU_WHEEL]:
        for python in ("cp310", "cp312", "cp313"):
            for system in ("manylinux_2_28_x86_64", "win_amd64"):
                write_wheel(index, name, version, f"{python}-{python}-{system}")
    with pytest.MonkeyPatch.context() as patch:
        use_wheels(index, patch)
        datasets.runtime(folder, USER)
        datasets.gpu_wheels(folder, USER)
    return folder


@pytest.fixture
def project(laid_out, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(laid_out, tmp_path / "project"))
    use_wheels(tmp_path / "nothing", monkeypatch)
    return Path.cwd()


def staged(kernel):
    """The metadata and the parameters of a staged notebook."""
    metadata = json.loads((kernel.folder / "kernel-metadata.json").read_text())
    return metadata, defaults(read_notebook(kernel.folder / metadata["code_file"]))


def test_the_competition_is_found_in_either_layout(mount, demo, tmp_path):
    mount("datasets", "me/noise", "a.wav")
    with pytest.raises(KitError, match="one attached competition, not 0.*noise"):
        workspace.open_workspace("", "")
    folder = mount("competitions", "birdclef-2026", "readme.txt")
    for table in demo.folder.glob("*.csv"):
        shutil.copy(table, folder)
    competition, work = workspace.open_workspace("", "")
    assert (competition.folder, competition.classes, work) == (folder, demo.classes, tmp_path / "working")
    mount("competitions", "birdclef-2025", "sample_submission.csv")
    with pytest.raises(KitError, match="one attached competition, not 2"):
        workspace.open_workspace("", "")
    assert workspace.open_workspace("birdclef-2026", "")[0].folder == folder


def test_attached_results_are_found_and_never_guessed(mount, tmp_path):
    work, data = tmp_path / "working", mount("competitions", "birdclef-2026", "sample_submission.csv")
    first = mount("notebooks", "me/first", "blend.json", "presence/presence.json", "bundle/bundle.json")
    assert workspace.run_folders([], work) == [work, first]
    assert workspace.run_folders(["me/first/runs"], work) == [first / "runs"]
    assert workspace.earlier_result("presence", work) == first / "presence"
    assert workspace.earlier_result("pseudo_labels", work) == work / "pseudo_labels"
    assert workspace.submission_inputs("", "") == (first / "bundle", data)
    second = mount("datasets", "you/second", "blend.json", "bundle.json")
    with pytest.raises(KitError, match="one attached blend.json, not 2"):
        workspace.earlier_result("blend.json", work)
    assert workspace.earlier_result("blend.json", touch(work, "blend.json")) == work / "blend.json"
    with pytest.raises(KitError, match="one attached bundle, not 2"):
        workspace.submission_inputs("", "")
    assert workspace.submission_inputs("you/second", "")[0] == second
    with pytest.raises(KitError, match="'me/absent'.*Attach it"):
        workspace.input_path("me/absent/weights.safetensors")


def test_training_stops_before_the_session_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    monkeypatch.setenv("KITLIB_SESSION_START", str(time.time() - 10 * 3600))
    assert workspace.minutes_left() == float("inf")
    (tmp_path / "working").mkdir()
    assert workspace.minutes_left() == pytest.approx(90, abs=1)


@pytest.mark.parametrize("has_working", [False, True])
def test_colab_is_not_kaggle(demo, tmp_path, monkeypatch, has_working):
    """It mounts datasets in /kaggle/input, and notebooks that came from Kaggle often make /kaggle/working."""
    root = touch(tmp_path / "kaggle", "input/theirs/folds.csv", "input/theirs/bundle.json")
    monkeypatch.chdir(tmp_path)
    if has_working:
        (root / "working").mkdir()
        monkeypatch.setattr(mounts, "root", lambda: root)
    else:
        monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(root))
    work = workspace.open_workspace(demo.folder, "")[1]
    assert work == tmp_path / "work" and workspace.run_folders([], work) == [work]
    assert workspace.submission_inputs("", demo.folder)[0] == work / "bundle"
    assert not workspace.folds_table(work).exists() and workspace.minutes_left() == float("inf")
    assert mounts.scratch(root / "working/cache") == root / "working/cache"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert mounts.on_kaggle() == has_working


def set_up_cell(path):
    return next(
        cell.source for cell in read_notebook(path).cells if cell.cell_type == "code" and "import kitlib" in cell.source
    )


def test_every_notebook_finds_the_library_in_one_way():
    (source,) = {set_up_cell(path) for path in ROOT.glob("notebooks/*.ipynb")}
    assert "kitlib_setup.py" in source
    assert {defaults(read_notebook(path))["library"] for path in ROOT.glob("notebooks/*.ipynb")} == {""}


@pytest.mark.parametrize(
    ("notebook", "library", "remedy"),
    [
        (TRAIN, "", "attach kitlib's zip"),
        (TRAIN, "file:///absent", "internet on"),
        (INFERENCE, "", "Attach the output"),
    ],
)
def test_the_first_cell_says_what_to_do_without_the_library(tmp_path, monkeypatch, notebook, library, remedy):
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(touch(tmp_path, "input/birdclef-2026/train.csv")))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(AssertionError, match=remedy):
        exec(set_up_cell(ROOT / notebook), {"library": library})


def test_wheels_are_for_both_of_kaggles_pythons(laid_out):
    assert {path.name for path in laid_out.glob("datasets/kitlib-wheels/*.whl")} == {
        f"{name}-{version}-{python}-{python}-manylinux_2_28_x86_64.whl"
        for name, version in datasets.packages().items()
        for python in ("cp312", "cp313")
    }


def test_a_missing_or_unusable_wheel_is_named(tmp_path, monkeypatch):
    use_wheels(tmp_path / "nothing", monkeypatch)
    with pytest.raises(RuntimeError, match="needs absent-runtime. Turn the internet on.*kitlib-wheels"):
        kitlib_setup.install(["absent-runtime"], str(tmp_path / "target"), None)
    write_wheel(tmp_path, "absent_runtime", "1.0", "cp310-cp310-manylinux_2_28_x86_64")
    with pytest.raises(RuntimeError, match="cannot give absent-runtime to Python 3"):
        kitlib_setup.install(["absent-runtime"], str(tmp_path / "target"), tmp_path)


def test_an_offline_session_passes_on_the_wheels_of_an_attached_output(mount, tmp_path):
    mount("notebooks", "me/first", "kitlib-wheels/soxr-1.0-py3-none-any.whl")
    save_runtime(tmp_path / "working")
    assert [path.name for path in tmp_path.glob("working/kitlib-wheels/*.whl")] == ["soxr-1.0-py3-none-any.whl"]


def test_the_quickstarts_blend_gives_way_to_a_later_one(mount, tmp_path):
    first = mount("notebooks", "me/first", "blend.json", "kitlib-library/kitlib.whl")
    assert workspace.earlier_result("blend.json", tmp_path / "working") == first / "blend.json"
    later = mount("notebooks", "me/later", "blend.json")
    assert workspace.earlier_result("blend.json", tmp_path / "working") == later / "blend.json"


@pytest.mark.parametrize(
    ("folder", "user", "file", "cause"),
    [
        ("wheels", USER, "torch-2.11+cpu.whl", "file names with"),
        ("wheels", USER, "noise/night/wind&rain.wav", "file names with.*wind&rain"),
        ("short", USER, "a", "6 to 50"),
        ("wheels", "me@example.invalid", "a", "user name"),
        ("deep/" * 50 + "wheels", USER, "a", "as long as"),
    ],
)
def test_a_dataset_that_kaggle_would_spoil_is_refused(tmp_path, folder, user, file, cause):
    with pytest.raises(KitError, match=cause):
        datasets.build(tmp_path / folder, user, {file: touch(tmp_path, file) / file})


def test_names_that_kaggle_refuses_are_the_users_own_again_there(mount, kaggle, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(publishing, "POLL_S", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = ["plain.wav", "wind&rain/a.wav", "night/20260101+1000.wav", "night/202601011000.wav", "Cooper's Hawk.wav"]
    inputs = Inputs(tmp_path / "staged", USER, [], [])
    reference = inputs.translate("noise_dir", str(touch(tmp_path / "mine", *names)))
    publishing._upload(inputs.uploads[0])
    for name, content in kaggle.datasets[reference]["files"].items():
        (mount("datasets", reference, name) / name).write_bytes(content)
    there = workspace.input_path(reference) / "noise/mine"
    assert {path.relative_to(there).as_posix(): path.read_text() for path in there.rglob("*.wav")} == dict(
        zip(names, names)
    )


def test_the_submission_is_private_offline_and_on_the_cpu(project, trained, monkeypatch):
    path = project / "submission" / "kernel-metadata.json"
    edited = {"enable_gpu": True, "machine_shape": "NvidiaTeslaT4", "is_private": False, "id_no": 5, "title": "x" * 60}
    own = {"docker_image_pinning_type": "original", "dataset_sources": ["old/kitlib-bundle", "me/extra"]}
    path.write_text(json.dumps(edited | own))
    monkeypatch.chdir(project / "notebooks")
    stage_submission(trained / "bundle", USER, project / "work")
    assert json.loads(path.read_text()) == {
        "id": f"{USER}/kitlib-submission",
        "title": "kitlib-submission",
        "code_file": "inference.ipynb",
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": False,
        "enable_tpu": False,
        "enable_internet": False,
        "docker_image_pinning_type": "original",
        "dataset_sources": [*(f"{USER}/kitlib-{name}" for name in ("bundle", "library", "wheels")), "me/extra"],
        "competition_sources": ["birdclef-2026"],
    }


def test_only_the_intended_files_travel(project, trained, tmp_path):
    bundle = touch(shutil.copytree(trained / "bundle", tmp_path / "bundle"), "probe.npz", "kaggle.json")
    folder = stage_submission(bundle, USER, project / "work").datasets[0].folder
    packed = {path.name for path in (trained / "bundle").iterdir()}
    assert {path.name for path in folder.iterdir()} == packed | {"dataset-metadata.json"}
    assert {path.suffix for path in folder.iterdir()} == {".json", ".onnx"}
    library = zipfile.ZipFile(project / "datasets" / "kitlib-library" / "kitlib.whl").namelist()
    assert {Path(name).suffix for name in library} == {".py", ".pyi", ".ipynb", ".npz"}
    touch(folder, "kaggle.json")
    with pytest.raises(KitError, match="would be uploaded with it: kaggle.json"):
        stage_submission(bundle, USER, project / "work")
    assert (folder / "kaggle.json").exists()


def test_without_a_user_the_bundle_is_only_packed(project, demo, trained):
    before = {path: path.stat().st_mtime_ns for path in project.glob("*/**/*")}
    work = shutil.copytree(trained, project.parent / "work", ignore=shutil.ignore_patterns("bundle"))
    said = run_notebook("notebooks/07_package.ipynb", project, data_dir=demo.folder, work_dir=work, publish="false")
    assert "largest logit difference" in said and (work / "bundle" / "bundle.json").exists()
    assert before == {path: path.stat().st_mtime_ns for path in project.glob("*/**/*")}


def test_a_push_that_the_server_would_refuse_is_refused_here(project):
    notebook = read_notebook(INFERENCE)

    def check(slug="kitlib-submission"):
        nbformat.write(notebook, INFERENCE)
        return describe(INFERENCE, USER, slug, gpu=False, internet=False, fields={})

    notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="x" * 2_000_000)]  # the CLI drops these
    assert check("a" * 50)
    for slug in ("a" * 51, "My_Kernel"):
        with pytest.raises(KitError, match="cannot be a Kaggle slug"):
            check(slug)
    del notebook.metadata["kernelspec"]
    with pytest.raises(KitError, match="no kernelspec"):
        check()
    notebook.cells[0].source = "é" * 200_000  # 0.4 MB on disk, and 1.2 MB as the CLI escapes it
    with pytest.raises(KitError, match="fewer than 1,000,000"):
        check()


def test_local_weights_travel_without_their_training_audio(project, trained, demo):
    given = {"weights": str(trained / "runs" / "first"), "data_dir": str(demo.folder), "noise_dir": "you/rain/night"}
    kernel = stage(TRAIN, given | {"run_dirs": ["me/earlier"], "name": "b0 'x' " * 12}, USER)
    (metadata, parameters), weights = staged(kernel), kernel.datasets[-1]
    assert {path.name for path in weights.folder.glob("start/first/*")} == {
        "run.json",
        "seen.json",
        "model.safetensors",
    }
    competition = f"birdclef-2026@{mounts.tables_digest(demo.folder)}"
    assert [parameters[name] for name in given] == [f"{weights.id}/start/first", competition, "you/rain/night"]
    assert metadata["dataset_sources"][3:] == [weights.id, "you/rain"]
    assert (metadata["kernel_sources"], metadata["competition_sources"]) == (["me/earlier"], ["birdclef-2026"])
    assert metadata["machine_shape"] == "NvidiaTeslaT4" and len(metadata["title"]) <= 50


def test_a_runs_weights_file_takes_along_what_the_run_saw(trained, tmp_path):
    inputs, run = Inputs(tmp_path, USER, [], []), trained / "runs" / "first"
    assert inputs.translate("weights", str(run / "model.safetensors")) == f"{inputs.uploads[0].id}/start/first"
    assert Run.open(inputs.uploads[0].folder / "start/first").seen == Run.open(run).seen != set()
    stopped = touch(tmp_path / "stopped", "run.json", "checkpoint.safetensors")
    with pytest.raises(KitError, match="Give `weights` the run's folder"):
        inputs.translate("weights", str(stopped / "checkpoint.safetensors"))


def test_what_cannot_work_on_kaggle_is_refused_here(project, demo):
    for parameters, cause in [
        ({"noise_dir": str(demo.folder / "train_audio")}, "must not be uploaded"),
        ({"noise_dir": "/no/such/folder"}, "neither a path here nor"),
        ({"run_dirs": ["notebooks"]}, "on this machine only"),
        ({"weights": "notebooks"}, "has no run.json"),
        ({"work_dir": "elsewhere"}, "Leave work_dir empty"),
        ({"extra_dirs": [str(demo.folder / "train_audio")]}, "must not be uploaded"),
        ({"library": "file:///elsewhere"}, "Leave `library` empty"),
        ({"teacher": "absent"}, "'absent' is not in"),
        ({"max_minutes": "ten"}, "must be a number"),
        ({"flod": 1}, "Did you mean 'fold'"),
        ({"overrides": "steps=5"}, "must be a dictionary"),
        ({"overrides": {"stesp": 5}}, "Did you mean 'steps'"),
    ]:
        with pytest.raises(KitError, match=cause):
            stage(TRAIN, {"recipe": "demo"} | parameters, USER)
    with pytest.raises(KitError, match="Did you mean 'fold'"):
        stage("notebooks/08_sweep.ipynb", {"recipe": "demo", "variations": {"a": {"flod": 1}}}, USER)
    with pytest.raises(KitError, match="would replace the output"):
        stage(TRAIN, {"recipe": "demo"}, USER, slug="part-1", after=[f"{USER}/part-1"])


def test_a_notebook_that_only_looks_at_a_recipe_gets_no_gpu(project):
    kernel = stage("notebooks/01_eda.ipynb", {}, USER)
    assert staged(kernel)[0]["enable_gpu"] is False and len(kernel.datasets) == 2
    kernel = stage("notebooks/10_check.ipynb", {}, USER)
    assert staged(kernel)[0]["enable_gpu"] is True and len(kernel.datasets) == 2


def test_a_notebook_with_a_gpu_gets_the_runtime_for_outside_models(project, mount, tmp_path, monkeypatch):
    def gpu_wheels(**options):
        kernel = stage(TRAIN, {"recipe": "probe", "teacher": "perch"}, USER, after=["me/imported"], **options)
        return [name for name in staged(kernel)[0]["dataset_sources"] if "gpu-wheels" in name]

    def installed(has_gpu, is_online=False):
        names = []

        def install(given, target, wheels):
            if not wheels and not is_online:
                raise RuntimeError("Turn the internet on")
            names.extend(given)

        with monkeypatch.context() as patch:
            patch.setattr(shutil, "which", lambda _: has_gpu)
            patch.setattr(kitlib_setup, "install", install)
            patch.setattr(sys, "path", sys.path[:])
            patch.setattr(os, "environ", dict(os.environ))
            patch.setattr(tempfile, "tempdir", str(tmp_path))
            kitlib_setup.set_up(project / "datasets/kitlib-library")
        return [name for name in names if name.startswith("onnxruntime")]

    (dataset,) = gpu_wheels()
    assert not gpu_wheels(gpu=False)
    assert len(list(project.glob(f"datasets/{Path(dataset).name}/onnxruntime_gpu-*manylinux*.whl"))) == 2
    mount("datasets", f"{USER}/kitlib-wheels", "kitlib.json")
    assert installed(has_gpu=True) == ["onnxruntime"]
    assert installed(has_gpu=True, is_online=True) == [kitlib_setup.GPU_RUNTIME]  # beside the quickstart's output
    mount("datasets", dataset, "kitlib.json")
    assert installed(has_gpu=True) == [kitlib_setup.GPU_RUNTIME]
    assert installed(has_gpu=False) == ["onnxruntime"]


def test_staging_works_with_onnxruntime_gpu_in_place_of_onnxruntime(project, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name.replace("onnxruntime", "absent")))
    wheels = stage("notebooks/01_eda.ipynb", {}, USER).datasets[1].folder
    assert len(list(wheels.glob(f"onnxruntime-{onnxruntime.__version__}-*"))) == 2


@pytest.fixture
def backbones(monkeypatch):
    """Gives the names of the pretrained weights that travel with a kernel. None is downloaded."""
    monkeypatch.setattr(contents, "pretrained_files", lambda name, scratch: {name: touch(scratch, name) / name})
    return lambda kernel: {path.name for dataset in kernel.datasets for path in dataset.folder.glob("cache/hub/*")}


def test_each_run_of_a_sweep_and_each_round_takes_its_pretrained_weights(project, backbones):
    variations = {"a": {}, "b": {"predictor": "resnet18"}, "c": {"recipe": "cnn14"}}
    variations["d"] = {"predictor": "resnet34", "weights": "me/earlier"}
    wanted = {"tf_efficientnet_b0.ns_jft_in1k", "resnet18", "cnn14"}
    assert backbones(stage(SWEEP, {"recipe": "b0", "variations": variations}, USER)) == wanted
    rounds = [*variations.values(), {"weights": "round4", "power": 1.5}]
    rounds.append({"weights": str(touch(project, "mine.pt") / "mine.pt")})
    given = {"recipe": "b0", "rounds": str(rounds)}
    kernel = stage(ROUNDS, given, USER, after=["me/search"])
    metadata, parameters = staged(kernel)
    assert backbones(kernel) == wanted and parameters["rounds"][:5] == rounds[:5]
    assert parameters["rounds"][5]["weights"].removesuffix("/weights.pt") in metadata["dataset_sources"]
    assert not backbones(stage(ROUNDS, given, USER, after=["me/search"], internet=True))
    with pytest.raises(KitError, match="Unknown parameter or setting 'pwoer'"):
        stage(ROUNDS, {"rounds": [{}, {"pwoer": 2}]}, USER, after=["me/search"])


@pytest.mark.parametrize("notebook", [SWEEP, ROUNDS])
def test_the_projects_training_notebook_travels_with_what_it_names(project, notebook, capsys, monkeypatch):
    mine = read_notebook(TRAIN)
    parameter_cells(mine)[0].source += f"\nweights = {str(touch(project, 'mine.pt') / 'mine.pt')!r}"
    mine.cells.append(nbformat.v4.new_code_cell("my_loss = 1", outputs=[nbformat.v4.new_output("stream", text="song")]))
    mine.metadata.kernelspec.name = "my-environment"
    nbformat.write(mine, TRAIN)
    monkeypatch.chdir(shutil.copytree(project, project.with_name("another")))
    kernel = stage(project / notebook, {"recipe": "demo"}, USER, after=["me/search"])
    metadata, parameters = staged(kernel)
    (dataset,) = [dataset for dataset in kernel.datasets if parameters["notebook"] == f"{dataset.id}/03_train.ipynb"]
    sent = nbformat.read(dataset.folder / "03_train.ipynb", 4)
    assert (sent.cells[-1].source, sent.cells[-1].outputs) == ("my_loss = 1", [])
    assert sent.metadata.kernelspec.name == "python3" and str(project / TRAIN) in capsys.readouterr().out
    assert defaults(sent)["weights"].removesuffix("/weights.pt") in metadata["dataset_sources"]
    assert tagged(read_notebook(kernel.folder / "notebook.ipynb"), "project")[0].source.startswith('project = ""')


def test_the_labels_that_a_run_needs_travel(project):
    touch(project / "work", "pseudo_labels/pseudo.json", "pseudo_labels/labels.npz", "presence/strong_labels.csv")
    parameters = staged(stage(TRAIN, {"recipe": "demo", "overrides": {"pseudo_share": 0.2}}, USER))[1]
    assert "kitlib-pseudo-labels" in parameters["pseudo_labels"] and not parameters["strong_labels"]
    variations = {"plain": {}, "student": {"pseudo_share": 0.2}}
    sent = staged(stage(SWEEP, {"recipe": "demo", "variations": variations}, USER))[1]["variations"]
    assert sent == {"plain": {}, "student": {"pseudo_share": 0.2, "pseudo_labels": parameters["pseudo_labels"]}}


def test_the_quickstart_takes_only_the_weights_that_its_time_can_use(project, demo, backbones):
    on_gpu, on_cpu, resnet = get_recipe("gpu").predictor, get_recipe("cpu").predictor, "resnet18.a1_in1k"
    for given, gpu, members, wanted in [
        ({}, None, 1, {on_gpu}),
        ({"max_minutes": 600}, False, 1, {on_cpu}),  # 2026 has 35,000 recordings
        ({"data_dir": str(demo.folder)}, None, 3, {on_gpu, resnet}),
    ]:
        kernel = stage("notebooks/00_quickstart.ipynb", given, USER, gpu=gpu)
        assert backbones(kernel) == wanted
        assert len(staged(kernel)[1]["variations"]) == members
    undeclared = read_notebook("notebooks/00_quickstart.ipynb")
    del undeclared.metadata["kitlib"]
    nbformat.write(undeclared, "mine.ipynb")
    assert len(staged(stage("mine.ipynb", {}, USER))[1]["variations"]) == 3


def test_an_edited_copy_of_the_competition_stops_the_run_there(mount, demo, tmp_path):
    mine, there = touch(tmp_path, "mine/readme.txt") / "mine", mount("competitions", "birdclef-2026", "readme.txt")
    for table in demo.folder.glob("*.csv"):
        shutil.copy(table, mine)
        shutil.copy(table, there)
    inputs = Inputs(tmp_path, USER, [], [])
    assert workspace.open_workspace(inputs.translate("data_dir", str(mine)), "")[0].folder == there
    (mine / "train.csv").write_text("".join((mine / "train.csv").read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(KitError, match="tables differ from Kaggle's.*`corrections`"):
        workspace.open_workspace(inputs.translate("data_dir", str(mine)), "")


def test_teachers_and_the_split_travel_from_the_work_folder(project, trained):
    def sent(notebook, parameters, **options):
        given = {"work_dir": str(trained), "run_dirs": []} | parameters
        kernel = stage(notebook, given, USER, internet=True, **options)
        assert str(trained) not in (kernel.folder / "notebook.ipynb").read_text()
        inputs = [dataset for dataset in kernel.datasets[2:] if "gpu-wheels" not in dataset.id]
        files = [path.relative_to(own.folder) for own in inputs for path in own.folder.rglob("*.*")]
        return {str(path) for path in files} - {"kitlib.json", "dataset-metadata.json"}, staged(kernel)[1]

    second = {f"runs/second/{name}" for name in ("run.json", "seen.json", "model.onnx", "model.safetensors")}
    assert sent(TRAIN, {"teacher": "second"})[0] == second | {"folds.csv"}
    assert sent("notebooks/04_pseudo_label.ipynb", {"teachers": [str(trained / "runs/second")]})[0] == second
    files, parameters = sent(TRAIN, {"teacher": "blend", "run_dirs": ["me/part-1"]})
    shipped = {f"runs/{run}/model.onnx" for member in Blend.load(trained / "blend.json").members for run in member.runs}
    assert files > shipped | {"blend.json"} and "kitlib-teachers" in parameters["run_dirs"][1]
    assert sent("notebooks/09_noisy_student.ipynb", {})[0] == files | {"03_train.ipynb"}
    assert sent("notebooks/09_noisy_student.ipynb", {}, after=["me/search"])[0] == {"folds.csv", "03_train.ipynb"}


def test_a_blend_takes_along_the_candidates_that_remain(trained, tmp_path):
    work = shutil.copytree(trained / "runs", tmp_path / "runs").parent
    blend = Blend.load(trained / "blend.json")
    dataclasses.replace(blend, members=blend.members[:1], stages=blend.stages[:1]).save(work / "blend.json")
    (chosen,) = blend.members[0].runs
    (other,) = {"first", "second"} - {chosen}
    assert {f"runs/{chosen}/model.onnx", f"runs/{other}/model.onnx"} < set(contents.teacher_files("blend", work))
    shutil.rmtree(work / "runs" / other)
    assert f"runs/{chosen}/model.onnx" in contents.teacher_files("blend", work)


def test_an_outside_model_comes_from_a_file_a_hub_or_kaggle(project, mount, monkeypatch):
    monkeypatch.setattr(hub, "download", lambda address: write_outside_model(project / "hub", 3))
    labels = "google/birds/tensorFlow2/perch_v2/1/assets/labels.csv"
    outside = {
        "local": {
            "model": str(write_outside_model(project / "mine", 3)),
            "labels": labels,
            "seen": str(touch(project / "x", "a.ogg")),
        },
        "hub": {"model": "hf://some/one/outside.onnx", "labels": "you/labels/birds.txt"},
    }
    kernel = stage("notebooks/04_pseudo_label.ipynb", {"outside": outside}, USER)
    (metadata, parameters), (model,) = staged(kernel), kernel.datasets[2:]
    assert [entry["model"] for entry in parameters["outside"].values()] == [f"{model.id}/model.onnx"] * 2
    onnxruntime.InferenceSession((model.folder / "model.onnx").read_bytes())  # it needs no other file
    assert metadata["model_sources"] == ["google/birds/tensorFlow2/perch_v2/1"]
    assert metadata["dataset_sources"][3:] == ["you/labels"] and parameters["outside"]["local"]["seen"] == ["a"]
    mount("models", "google/birds", "tensorflow2/perch_v2/1/assets/labels.csv")
    assert workspace.input_path(parameters["outside"]["local"]["labels"]).is_file()


def test_the_command_keeps_types_and_gives_each_run_a_kernel(project):
    for fold in ("1", "all"):
        given = {"recipe": "demo", "name": "007", "fold": fold, "overrides": '{"margins": true}', "run_dirs": "me/old"}
        cli.main(["stage", TRAIN, "--user", USER, *(word for pair in given.items() for word in ("-p", *pair))])
    found = [defaults(read_notebook(path)) for path in project.glob("work/staged/*/notebook.ipynb")]
    assert {parameters["fold"] for parameters in found} == {1, "all"}
    assert [found[0][name] for name in ("name", "overrides", "run_dirs")] == ["007", {"margins": True}, ["me/old"]]
    with pytest.raises(SystemExit, match="absent.ipynb cannot be read"):
        cli.main(["stage", "absent.ipynb", "--user", USER])


def test_a_plain_notebook_gets_the_setup_cell_and_a_kernelspec(project):
    cell = nbformat.v4.new_code_cell("import kitlib", outputs=[nbformat.v4.new_output("stream", text="a secret")])
    del cell["id"]
    Path("Mine.ipynb").write_text(json.dumps({"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": [cell]}))
    text = (stage("Mine.ipynb", {}, USER).folder / "notebook.ipynb").read_text()
    assert text.index("kitlib_setup.py") < text.index("import kitlib") and "kernelspec" in text and "secret" not in text


@pytest.fixture
def small(project, monkeypatch):
    """A submission with one small dataset."""
    monkeypatch.setattr(publishing, "POLL_S", 0)
    dataset = datasets.build(project / "datasets" / "small-one", USER, {"a.txt": touch(project, "a.txt") / "a.txt"})
    kernel_id = describe(project / INFERENCE, USER, "kitlib-submission", False, False, {})
    return Kernel(project / "submission", kernel_id, [dataset], "birdclef-2026")


@pytest.mark.parametrize(
    ("method", "reply", "cause"),
    [
        ("CreateDataset", {"status": "Error", "error": "Quota is used up"}, "Quota is used up"),
        ("SaveKernel", {"error": "Too many sessions"}, "Too many sessions"),
        ("SaveKernel", {"versionNumber": 1, "invalidDatasetSources": ["me/typo"]}, "me/typo"),
        ("GetKernelSessionStatus", {"status": "ERROR"}, "do not submit"),
    ],
)
def test_publishing_does_not_trust_the_exit_code(small, kaggle, capsys, method, reply, cause):  # noqa: F811
    kaggle.replies[method] = [reply]
    with pytest.raises(KitError, match=cause):
        publishing.publish(
            small if method == "CreateDataset" else Kernel(small.folder, small.id, [], small.competition)
        )
    assert kaggle.calls[-1] == method and "competitions submit" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "before_ready",
    [
        [("READY", 3), ("READY", 3), ("BLOBS_RECEIVED", 4)],
        [("READY", 3), ("READY", 4), ("BLOBS_RECEIVED", 4)],  # the number changed between the CLI's two questions
        [("BLOBS_RECEIVED", 2), ("READY", 3), ("READY", 3), ("READY", 4)],  # an earlier upload was still going on
        [("FAILED", 3), ("FAILED", 3), ("BLOBS_RECEIVED", 4)],
    ],
)
def test_the_push_waits_for_the_new_version(small, kaggle, before_ready):  # noqa: F811
    kaggle.datasets[small.datasets[0].id] = {"version": 3}
    kaggle.replies["GetDatasetStatus"] = [{"status": status} for status, _ in before_ready]
    kaggle.replies["GetDataset"] = [{"currentVersionNumber": version} for _, version in before_ready]
    publishing.publish(small)
    assert kaggle.calls[: kaggle.calls.index("SaveKernel")].count("GetDatasetStatus") == len(before_ready) + 1
    assert kaggle.awaited == "v7"


@pytest.mark.parametrize(
    ("method", "code", "cause", "calls"),
    [("GetDatasetStatus", 401, "credentials", 3), ("GetKernelSessionStatus", 403, "(?s)keeps failing.*was denied", 2)],
)
def test_an_error_ends_the_wait(small, kaggle, monkeypatch, method, code, cause, calls):  # noqa: F811
    monkeypatch.setattr(publishing, "MOST_ERRORS", 2)
    monkeypatch.setattr(publishing, "PATIENCE_S", 60)
    # The dataset is unknown to the kit and to `datasets create`; then the credentials expire.
    kaggle.replies[method] = [{"code": 403, "message": "Denied"}] * 2 + [{"code": code, "message": "No"}] * 99
    with pytest.raises(KitError, match=cause):
        publishing.publish(small)
    assert kaggle.calls.count(method) == calls


def test_only_a_competitions_own_folder_becomes_its_slug(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("mine", "work"):
        (tmp_path / folder).mkdir()
    (tmp_path / "mine" / "train.csv").write_text("primary_label,filename\na,a/1.ogg\n")
    inputs = Inputs(tmp_path, "you", [], [])
    with pytest.raises(KitError, match="on this machine only"):
        inputs.translate("data_dir", "mine")
    with pytest.raises(KitError, match="neither a path here"):
        inputs.translate("weights", "work/runs/frist")
    assert inputs.translate("edition", {"test_dir": "test_audio"}) == {"test_dir": "test_audio"}


def test_the_printed_commands_replace_a_dataset_that_exists(small, kaggle):  # noqa: F811
    kaggle.datasets[small.datasets[0].id] = {"version": 3, "files": {"old.txt": b""}}
    commands = str(small).partition("kaggle competitions submit")[0]
    subprocess.run(commands, shell=True, check=True, capture_output=True)
    assert "a.txt" in kaggle.datasets[small.datasets[0].id]["files"] and small.id in kaggle.kernels
