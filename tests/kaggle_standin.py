"""A stand-in for Kaggle: a loopback server for the real CLI, and a session that runs what arrived."""

import importlib.metadata
import io
import json
import os
import shutil
import subprocess
import sysconfig
import threading
import venv
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import nbformat
import numpy as np
import onnx
import pytest

from kitlib.kaggle import datasets, kitlib_setup

USER = "tester"
# Set by kaggle_like.sh: sessions then use this interpreter, and the real wheels.
KAGGLE_PYTHON = os.environ.get("KITLIB_KAGGLE_PYTHON")
_ABSENT = ("onnx", "soxr", "av", "lazy_loader", "kaggle", "kitlib", "__editable__")
GPU_WHEEL = kitlib_setup.GPU_RUNTIME.replace("-", "_").split("==")
MOST_FILES = 500  # an output with more reaches later notebooks as one archive
LAYOUTS = {
    "old": lambda kind, name: name.rpartition("/")[2],
    "new": lambda kind, name: f"{kind}/{name}",
    "organisation": lambda kind, name: f"{kind}/{'organizations/' * (kind == 'datasets')}{name}",
}


class StandIn(ThreadingHTTPServer):
    """Keeps what arrives. `replies[method]` is a list of answers to give before the usual one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.blobs, self.replies = [], [], {}
        self.datasets, self.kernels, self.outputs = {}, {}, {}

    def answer(self, method, body):
        self.calls.append(method)
        if self.replies.get(method):
            return self.replies[method].pop(0)
        name = f"{body.get('ownerSlug')}/{body.get('datasetSlug') or body.get('slug')}"
        match method:
            case "GetDatasetStatus" | "GetDataset" if name not in self.datasets:
                return {"code": 403, "message": "Permission 'datasets.get' was denied"}
            case "GetDatasetStatus":
                refused = any(set(file) & set("&@'[]?*\\") for file in self.datasets[name].get("files", ()))
                return {"status": "FAILED" if refused else "READY"}
            case "GetDataset":
                return {"currentVersionNumber": self.datasets[name]["version"]}
            case "StartBlobUpload":
                self.blobs.append([body["name"], None])
                return {"token": str(len(self.blobs) - 1), "createUrl": f"{self.url}/{len(self.blobs) - 1}"}
            case "CreateDataset" | "CreateDatasetVersion":
                earlier = self.datasets.get(name, {"version": 0, "private": body.get("isPrivate")})
                files = unpacked(self.blobs[int(file["token"])] for file in body.get("body", body)["files"])
                self.datasets[name] = earlier | {"version": earlier["version"] + 1, "files": files}
                return {"status": "Ok", "url": self.url}
            case "SaveKernel":
                self.kernels[body["slug"]] = body
                return {"ref": body["slug"], "url": self.url, "versionNumber": 7}
            case "GetKernelSessionStatus":
                self.awaited = body.get("versionLabel")
                return {"status": "COMPLETE"}
        return {"code": 400, "message": f"The stand-in has no {method}"}


def unpacked(blobs):
    files = {}
    for name, content in blobs:
        if name.endswith(".zip"):
            archive = zipfile.ZipFile(io.BytesIO(content))
            files |= {f"{name[:-4]}/{item}": archive.read(item) for item in archive.namelist() if item[-1] != "/"}
        else:
            files[name] = content
    return {name.replace("+", ""): content for name, content in files.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.reply(self.server.answer(self.path.rpartition("/")[2], json.loads(self.body())))

    def do_PUT(self):
        self.server.blobs[int(self.path.rpartition("/")[2])][1] = self.body()
        self.reply({})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply(self, content):
        encoded = json.dumps(content).encode()
        self.send_response(content.get("code", 200))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """The stand-in, and an environment in which the CLI can reach nothing else."""
    for name in [name for name in os.environ if name.startswith("KAGGLE") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    with StandIn() as server:
        settings = {"KAGGLE_API_ENVIRONMENT": "LOCALHOST", "KAGGLE_USERNAME": USER, "KAGGLE_KEY": "dummy-key"}
        settings |= {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": ""}
        settings |= dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "TMPDIR"], str(tmp_path / "home"))
        settings["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def write_wheel(folder, name, version, tag, files=()):
    """A wheel of some of an installed package's files."""
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for file in files:
            wheel.write(file.locate(), file)
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{about}/RECORD", "")


def write_outside_model(folder, outputs):
    """A model of 800 samples, with logits and an embedding, whose weights lie beside it as external data."""
    rng, helper = np.random.default_rng(0), onnx.helper
    shapes = {"samples": [1, 800], "logits": [1, outputs], "embedding": [1, 16]}
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    sizes = {"first": (800, 16), "second": (16, outputs)}
    weights = [onnx.numpy_helper.from_array(rng.normal(size=size).astype("f4"), name) for name, size in sizes.items()]
    products = [(["samples", "first"], ["embedding"]), (["embedding", "second"], ["logits"])]
    graph = helper.make_graph([helper.make_node("MatMul", *own) for own in products], "g", ends[:1], ends[1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "outside.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "outside.onnx"


def use_wheels(folder, monkeypatch):
    """Make `folder` the only place where pip finds anything."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))


def repack_installed(folder):
    """The installed packages, as wheels for any Python under the versions that the kit asks for."""
    folder.mkdir()
    for name, version in datasets.packages().items():
        files = [file for file in importlib.metadata.files(name) if not file.parts[0].endswith(("..", ".dist-info"))]
        write_wheel(folder, name, version, "py3-none-any", [file for file in files if file.suffix != ".pyc"])
        if name == "onnxruntime":
            write_wheel(folder, *GPU_WHEEL, "py3-none-any", files if shutil.which("nvidia-smi") else [])
    return folder


def bare_python(folder, absent=_ABSENT):
    """An interpreter with this one's packages, less those whose names start with any of `absent`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(absent):
            (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


def kaggle_like_python(folder):
    """A `bare_python` with an onnx that does not import, as onnx 1.24 does not with protobuf 5.29."""
    python = bare_python(folder)
    write_wheel(folder, "onnx", "1.24.0", "py3-none-any")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(packages := sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    Path(packages, "onnx.py").write_text("raise RuntimeError('Detected mismatched Protobuf versions')")
    return python


class Session(NamedTuple):
    working: Path
    text: str
    imported: set[str]
    installed: set[str]


def run_session(server, kernel_id, root, python, competition, layout, index=None):
    """Mount what `kernel_id` attaches below `root`, in one of the `LAYOUTS`, and run its notebook there.

    `index` is a folder of wheels that stands for the internet.
    """
    kernel, inputs = server.kernels[kernel_id], root / "input"

    def place(kind, reference):
        return inputs / LAYOUTS[layout](kind, reference)

    for slug in kernel["competitionDataSources"]:
        shutil.copytree(competition, place("competitions", slug))
    for source in kernel.get("kernelDataSources", []):
        if len([path for path in server.outputs[source].rglob("*") if path.is_file()]) > MOST_FILES:
            shutil.make_archive(place("notebooks", source) / "_output_", "zip", server.outputs[source])
        else:
            shutil.copytree(server.outputs[source], place("notebooks", source))
    for source in kernel["datasetDataSources"]:
        for name, content in server.datasets[source]["files"].items():
            (place("datasets", source) / name).parent.mkdir(parents=True, exist_ok=True)
            (place("datasets", source) / name).write_bytes(content)
    for name in ("working", "scratch"):
        (root / name).mkdir()
    (root / "source.ipynb").write_text(kernel["text"])
    environment = {"KITLIB_KAGGLE_ROOT": root, "TMPDIR": root / "scratch", "HOME": root.parent / "home"}
    environment |= {"PYTHONPATH": Path(__file__).with_name("kaggle_watch"), "WATCH_LOG": root / "watch.log"}
    environment |= {"PATH": os.defpath, "OMP_NUM_THREADS": "1"}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": index} if index else {}

    # The superuser ignores permissions, so the inputs are compared too.
    before = {path: path.stat().st_mtime_ns for path in inputs.rglob("*")}
    subprocess.run(["chmod", "-R", "a-w", inputs], check=True)
    command = [python, "-m", "papermill", "--no-progress-bar", root / "source.ipynb", root / "executed.ipynb"]
    done = subprocess.run(command, cwd=root / "working", env=environment, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", inputs], check=True)
    # Kaggle gives later notebooks nothing of one that failed.
    assert done.returncode == 0, done.stderr[-5000:]
    assert before == {path: path.stat().st_mtime_ns for path in inputs.rglob("*")}
    imported = set((root / "watch.log").read_text().split())
    assert "network" not in imported

    outputs = [output for cell in nbformat.read(root / "executed.ipynb", 4).cells for output in cell.get("outputs", [])]
    installed = {path.name.partition("-")[0] for path in root.glob("scratch/kitlib-*/*.dist-info")}
    assert not list((root / "working").rglob("cache"))
    server.outputs[kernel_id] = root / "working"
    return Session(root / "working", "".join(output.get("text", "") for output in outputs), imported, installed)
