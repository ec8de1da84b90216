"""From Kaggle's browser to submission.csv, on imitated mounts: two notebooks, with no CLI and no kitlib installed."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
from helpers import ROOT, commit_all, copy_checkout, with_test_files
from kaggle_standin import MOST_FILES, kaggle_like_python, repack_installed, run_session, unpacked

import kitlib
from kitlib.files.notebooks import parameter_cells, read_notebook


@pytest.fixture(scope="module")
def site(demo, tmp_path_factory):
    """Kaggle as a browser sees it, with a copy of the repository and an index that stands for the internet."""
    folder = tmp_path_factory.mktemp("site")
    return SimpleNamespace(
        kernels={},
        datasets={},
        outputs={},
        repository=copy_checkout(folder / "kitlib-main"),
        index=repack_installed(folder / "index"),
        python=kaggle_like_python(folder / "image"),
        visible=demo.folder,
        hidden=with_test_files(demo, folder / "hidden"),
    )


def save_version(site, path, root, layout, datasets=(), outputs=(), internet=False, **parameters):
    """Import a notebook, type in some parameters, attach the competition and other inputs, and run all."""
    notebook = read_notebook(path)
    parameter_cells(notebook)[0].source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    site.kernels[f"me/{root.name}"] = {
        "text": nbformat.writes(notebook),
        "competitionDataSources": ["birdclef-2026"],
        "datasetDataSources": datasets,
        "kernelDataSources": outputs,
    }
    index = site.index if internet else None
    competition = site.visible if internet else site.hidden  # only the offline notebook is submitted
    return run_session(site, f"me/{root.name}", root, site.python, competition, layout, index)


def assert_equals_the_checkouts(site, scored, output, postprocess=None):
    expected = scored.working.with_name("expected.csv")
    table = kitlib.write_submission(output.working / "bundle", site.hidden, expected, postprocess=postprocess)
    assert len(table) == 24 and table.nunique().median() > 12
    assert (scored.working / "submission.csv").read_bytes() == expected.read_bytes()
    assert scored.imported == {"onnxruntime"} and "onnxruntime" in scored.installed
    assert len(list(output.working.rglob("*"))) < MOST_FILES / 5


def test_from_the_zip_through_the_quickstart(site, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "download", "zip", site.repository.parent, site.repository.name))
    site.datasets["me/any-name"] = {"files": unpacked([(archive.name, archive.read_bytes())])}
    options = {"datasets": ["me/any-name"], "internet": True, "overrides": {"steps": 40}, "max_minutes": 14}
    first = save_version(site, ROOT / "notebooks/00_quickstart.ipynb", tmp_path / "first", "new", **options)
    assert kitlib.Blend.load(first.working / "blend.json").report["score"] > 0.9
    assert "Chance gives 0.500." in first.text and "WARNING" not in first.text and "Import that" in first.text
    assert "<audio" in (tmp_path / "first/executed.ipynb").read_text()

    scored = save_version(site, ROOT / "submission/inference.ipynb", tmp_path / "scored", "new", outputs=["me/first"])
    assert_equals_the_checkouts(site, scored, first)


def test_from_a_git_url_through_the_packaging_notebook(site, demo, trained, tmp_path):
    step = tmp_path / "step.py"
    step.write_text("def postprocess(table):\n    return table.assign(lowowl=0.25)\n")
    work = shutil.copytree(trained / "runs", tmp_path / "work/runs").parent
    oof = kitlib.predict_oof(demo, kitlib.find_runs(trained), trained)
    kitlib.search(oof, postprocess=step.read_text()).save(work / "blend.json")
    site.outputs["me/search"] = work
    url = commit_all(shutil.copytree(site.repository, tmp_path / "repository")).as_uri()
    options = {"outputs": ["me/search"], "internet": True, "library": url}
    packed = save_version(site, ROOT / "notebooks/07_package.ipynb", tmp_path / "packed", "old", **options)

    scored = save_version(site, packed.working / "inference.ipynb", tmp_path / "scored", "old", outputs=["me/packed"])
    assert_equals_the_checkouts(site, scored, packed, runpy.run_path(str(step))["postprocess"])
    assert set(pd.read_csv(scored.working / "submission.csv")["lowowl"]) == {0.25}
