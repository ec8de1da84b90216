"""The shell commands of the README and the guides, as they are written and in their order, on the synthetic demo.

A real shell runs them. To be quick, it hands `papermill` and `kitlib` to this process, where each recipe is tiny.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import imitations
import pandas as pd
import papermill.cli
import pytest
import yaml
from helpers import ROOT
from kaggle_standin import use_wheels, write_wheel
from papermill.engines import Engine, papermill_engines

from kitlib import cli, recipes
from kitlib.kaggle import datasets, kitlib_setup

HAND_OVER = f"""#!{sys.executable} -S
import json, os, sys
print("call", json.dumps([os.path.basename(sys.argv[0]), sys.argv[1:], os.getenv("KAGGLE_USERNAME", "")]), flush=True)
input()
"""
TINY = recipes.get_recipe("demo", steps=4, batch_size=4, validation_clips=8, backgrounds=2, hop=1024, bands=33)


class InThisProcess(Engine):
    @classmethod
    def execute_managed_notebook(cls, manager, kernel_name, **_):
        names = {"In": []}
        for cell in manager.nb.cells:
            if cell.cell_type == "code":
                names["In"].append(cell.source)
                exec(cell.source, names)


@pytest.fixture
def home(demo, tmp_path, monkeypatch):
    """The folders that the pages name, and a fresh checkout as the working directory."""
    shutil.copytree(demo.folder, tmp_path / "birdclef-2026")
    checkout = tmp_path / "checkout"
    cli.init(checkout)
    (checkout / "work").rmdir()
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copyfile(ROOT / name, checkout / name)
    for name in ("recordings/a.ogg", "noise/b.ogg", "checkout/recorder1/c.ogg", "checkout/odd one.WAV"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(demo.recordings["path"][0], tmp_path / name)
    programs = checkout / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("papermill", "kitlib", "kaggle"):
        (programs / name).write_text(HAND_OVER)
        (programs / name).chmod(0o755)
    (programs / "activate").write_text(f"PATH={shlex.quote(str(programs))}:$PATH")
    (checkout / ".venv/installed").touch()

    (tmp_path / "index").mkdir()
    gpu_version = kitlib_setup.GPU_RUNTIME.partition("==")[2]
    for name, version in (datasets.packages() | {"onnxruntime_gpu": gpu_version}).items():
        write_wheel(tmp_path / "index", name, version, "py3-none-any")
    use_wheels(tmp_path / "index", monkeypatch)
    for name in ("demo", "cpu", "b0", "gpu"):
        monkeypatch.setitem(recipes.RECIPES, name, TINY)
    monkeypatch.setitem(papermill_engines._engines, None, InThisProcess)
    monkeypatch.setattr("kitlib.kaggle.publish", print)  # tests/kaggle sends what is staged
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(checkout)
    return tmp_path


@pytest.fixture
def follow(home, monkeypatch, capsys):
    def follow(*pages, first=""):
        """Run the pages' commands in one shell. A `kaggle` command must be one that the kit has printed."""
        texts = [(ROOT / page).read_text(encoding="utf-8") for page in pages]
        blocks = [block for text in texts for block in re.findall(r"```sh\n(.*?)```", text, re.S)]
        command = ["bash", "-ec", "\n".join([first, *blocks])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        printed = ""
        with subprocess.Popen(command, env={"HOME": home, "PATH": "/usr/bin:/bin"}, **pipes) as shell:
            for line in (line for line in shell.stdout if line.startswith("call ")):
                program, arguments, user = json.loads(line.removeprefix("call "))
                monkeypatch.setenv("KAGGLE_USERNAME", user)
                if program == "papermill":
                    papermill.cli.papermill.main(arguments, standalone_mode=False)
                elif program == "kitlib":
                    cli.main(arguments)
                else:
                    assert shlex.join([program, *arguments]) in printed.splitlines()
                printed += capsys.readouterr().out
                print(file=shell.stdin, flush=True)
        assert shell.returncode == 0
        return printed

    return follow


def test_the_readme_and_then_kaggle(follow, demo):
    printed = follow("README.md", "docs/files.md", "docs/kaggle.md")
    for work in ("work/demo", "work"):
        assert list(pd.read_csv(f"{work}/submission.csv").columns) == ["row_id", *demo.classes]
    assert Path("detections/detections.csv").exists() and "kaggle kernels output YOU/packed" in printed
    assert Path("datasets/kitlib-bundle/bundle.json").read_text() == Path("work/bundle/bundle.json").read_text()


def test_the_inference_notebook_finds_what_make_demo_left(follow):
    printed = follow(first="make demo; .venv/bin/papermill submission/inference.ipynb work/inference.ipynb")
    assert Path("submission.csv").read_text() == Path("work/demo/submission.csv").read_text()
    assert "No scientific_name" not in printed and not Path("work/demo-data").exists()


def test_the_demo_names_a_missing_competition_in_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"\Akitlib: .*absent.* in .*work/absent/00_quickstart.ipynb\)\Z"):
        cli.main(["demo", "--data", "absent"])


def test_the_tutorial(follow):
    assert "This is a dry run" in follow("docs/tutorial.md")
    assert sorted(path.name for path in Path("work/tutorial/runs").glob("*/")) == ["first", "second"]
    assert Path("work/tutorial/submission.csv").exists() and Path("work/tutorial/detections/detections.csv").exists()


def test_a_season_and_then_outside_models(follow, home):
    taxonomy = pd.read_csv(home / "birdclef-2026/taxonomy.csv", dtype=str)
    taxonomy["scientific_name"] = taxonomy["primary_label"].map(imitations.NAMES)
    taxonomy.to_csv(home / "birdclef-2026/taxonomy.csv", index=False)
    outside = {"perch": imitations.perch(home / "perch"), "birdnet": imitations.birdnet(home / "birdnet")}
    Path("models.yaml").write_text(yaml.safe_dump({"outside": outside}))
    printed = follow("docs/season.md", "docs/outside-models.md", first="source .venv/bin/activate")
    assert "kaggle competitions submit" in printed
    assert "perch" in [member["name"] for member in json.loads(Path("work/blend.json").read_text())["members"]]


def test_the_settings_page_has_every_setting_with_the_values_of_cpu_and_gpu():
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    tables = page[page.index("## Front end") : page.index("## Other parameters")].replace("`", "")
    rows = [line.split(" | ")[:3] for line in tables.splitlines() if re.match(r"\| [a-z]", line)]
    for column, name in enumerate(["cpu", "gpu"], 1):
        shown = {}
        for row in rows:
            shown |= zip(row[0].removeprefix("| ").split(", "), yaml.safe_load(f"[{row[column]}]"))
        values = recipes.get_recipe(name).to_json()
        assert shown == values | {"median": values["median"] == "on"}  # YAML reads `on` as true


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, file, anchor)
