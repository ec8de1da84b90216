"""An edition that the kit has never seen, described by the `edition` parameter alone."""

import dataclasses
import json
import re
import shutil

import nbformat
import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import ROOT, run_notebook
from kaggle_standin import USER, repack_installed, use_wheels

import kitlib
from kitlib import KitError, cli
from kitlib.competition.demo import call
from kitlib.competition.editions import COLUMNS
from kitlib.competition.metrics import METRICS
from kitlib.competition.submission import Form
from kitlib.files import mounts
from kitlib.kaggle.inputs import Inputs

TEST_FILE = "BC2027_Test_0007_S09_20270301_050000"
EDITION = {
    "train_table": "recordings.csv",
    "taxonomy_table": "species.csv",
    "labels_table": "annotations.csv",
    "sample_table": "example.csv",
    "audio_dir": "focal",
    "soundscape_dir": "field",
    "test_dir": "hidden",
    "columns": {
        "species": "primary_label",
        "Also Heard": "secondary_labels",
        "recordist": "author",
        "clip": "filename",
        "taxon": "class_name",
        "from": "start",
        "to": "end",
        "ID": "row_id",
    },
}
METRIC = """def metric(truth, scores):
    heard = truth.any(axis=1)
    return 100 * truth[heard, scores[heard].argmax(axis=1)].mean()"""


def imagine_2027(demo, folder, audio=False):
    """The demo under the names of `EDITION`, with a sample of 3 s windows that are named by their start."""
    folder.mkdir(parents=True)
    theirs = {ours: name for name, ours in EDITION["columns"].items()}
    for setting in ("train_table", "taxonomy_table", "labels_table"):
        table = pd.read_csv(demo.folder / getattr(demo.edition, setting), dtype=str)
        table.rename(columns=theirs).to_csv(folder / EDITION[setting], index=False)
    ids = [f"BC2027_Test_0001_S01_20270201_050000_{start}" for start in (0, 3, 6)]
    pd.DataFrame({"ID": ids} | dict.fromkeys(demo.classes, 0)).to_csv(folder / "example.csv", index=False)
    for setting in ("audio_dir", "soundscape_dir", "test_dir") if audio else ():
        shutil.copytree(demo.folder / getattr(demo.edition, setting), folder / EDITION[setting])
    return folder


@pytest.fixture
def tables(demo, tmp_path):
    return imagine_2027(demo, tmp_path / "data")


def with_columns(**changes):
    """`EDITION` with more renamed columns, and without those that are None."""
    columns = EDITION["columns"] | changes
    return EDITION | {"columns": {name: ours for name, ours in columns.items() if ours is not None}}


def test_from_the_first_notebook_to_the_staged_submission(demo, tmp_path, monkeypatch):
    project = tmp_path / "project"
    cli.init(project)
    monkeypatch.chdir(project)
    use_wheels(repack_installed(tmp_path / "index"), monkeypatch)
    notebook = nbformat.read(project / "notebooks/05_ensemble.ipynb", 4)
    next(cell for cell in notebook.cells if "metric" in cell.metadata.get("tags", [])).source = METRIC
    nbformat.write(notebook, project / "notebooks/05_ensemble.ipynb")

    def run(notebook, **parameters):
        return run_notebook(project / f"notebooks/{notebook}.ipynb", project, edition=EDITION, **parameters)

    data = imagine_2027(demo, tmp_path / "kaggle/input/competitions/birdclef-2027", audio=True)
    work = tmp_path / "kaggle/working"
    work.mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(work.parent))
    shown = run("01_eda", recipe="demo")
    assert "(2027 layout): 8 classes, 80 recordings, 12 soundscapes (9 labelled)" in shown
    assert "Rows are named {file}_{start}, and hold windows of 3 s." in shown and "Not used" not in shown
    run("03_train", recipe="demo", overrides={"steps": 80})
    shown = run("05_ensemble")
    assert 80 < float(re.search(r"Out-of-fold metric ([\d.]+) on \d held-out soundscapes", shown)[1]) <= 100
    assert "own metric" in shown
    run("07_package", kaggle_user=USER)
    assert len(kitlib.out_of_fold().truth) % 12 == 0  # a row per label row
    staged = json.loads((project / "submission/kernel-metadata.json").read_text())
    assert staged["competition_sources"] == ["birdclef-2027"]
    assert not any("argmax" in path.read_text() for path in (work / "blend.json", work / "bundle/bundle.json"))

    # The hidden run, under the older layout of mounts. An owl calls from 33.5 s, and a finch from 9.5 s.
    rng = np.random.default_rng(1)
    samples = rng.normal(0, 0.02, 60 * 32_000)
    for species, start_s in {"lowowl": 33.5, "risfin": 9.5}.items():
        sound = call(species, rng)
        samples[round(start_s * 32_000) :][: len(sound)] += 0.2 * sound
    hidden = tmp_path / "scoring"
    shutil.copytree(data, hidden / "input/birdclef-2027", ignore=shutil.ignore_patterns("*.ogg"))
    soundfile.write(hidden / f"input/birdclef-2027/hidden/{TEST_FILE}.wav", samples, 32_000)
    shutil.copytree(project / "datasets/kitlib-bundle", hidden / "input/kitlib-bundle")
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(hidden))
    run_notebook(project / "submission/inference.ipynb", hidden / "working")
    submitted = pd.read_csv(hidden / "working/submission.csv")
    assert list(submitted.columns) == ["ID", *demo.classes]
    assert list(submitted["ID"]) == [f"{TEST_FILE}_{start}" for start in range(0, 60, 3)]
    loudest = submitted.set_index("ID").idxmax()
    assert (loudest["lowowl"], loudest["risfin"]) == (f"{TEST_FILE}_33", f"{TEST_FILE}_9")


def test_renamed_tables_read_as_the_usual_ones(demo, tables):
    competition = kitlib.read_competition(tables, **EDITION)
    assert competition.recordings.drop(columns="path").equals(demo.recordings.drop(columns="path"))
    assert competition.windows.equals(demo.windows) and competition.taxonomy.equals(demo.taxonomy)
    assert competition.classes == demo.classes and competition.takes_submissions


@pytest.mark.parametrize(
    ("column", "table", "effect"),
    [
        ("recordist", "recordings.csv", "No author: a recordist may be in several folds"),
        ("Also Heard", "recordings.csv", "No secondary_labels: species in the background are taught as absent"),
        ("taxon", "species.csv", "No class_name: frogs and insects"),
    ],
)
def test_a_column_that_is_not_understood_is_named_with_what_follows(tables, column, table, effect):
    assert effect not in str(kitlib.read_competition(tables, **EDITION))
    said = str(kitlib.read_competition(tables, **with_columns(**{column: None})))
    assert f"Not used: {table}'s {column}." in said and effect in said


def test_tables_and_folders_that_are_not_understood_are_named(tables):
    (tables / "field").mkdir()
    said = str(kitlib.read_competition(tables, **{k: v for k, v in EDITION.items() if k != "soundscape_dir"}))
    assert "Not used: field/." in said and "train_soundscapes (no soundscape audio)" in said
    settings = with_columns(to=None, **{"from": None})
    del settings["labels_table"]
    said = str(kitlib.read_competition(tables, **settings))
    assert "Not used: annotations.csv." in said and "train_soundscapes_labels.csv (only focal recordings" in said


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "It has: annotations.csv, example.csv.*set train_table and sample_table"),
        (with_columns(clip=None), "column filename .* are: species, Also Heard, .*, clip. .*{columns: "),
        (with_columns(ID=None), "example.csv has no header with the column row_id .* are: ID, 0123"),
        (with_columns(recorder="author"), "renames recorder, which no table .* recordings.csv has species"),
        (with_columns(author="recordist"), "the kit has no column recordist"),
        (EDITION | {"labels_table": "labels.csv"}, "labels_table is 'labels.csv', which is not in .* annotations.csv"),
        (EDITION | {"columns": ["author"]}, "columns must be a dict"),
        (EDITION | {"row_id": "{file}_{end}"}, "not those of row_id .* They have the form {file}_{start}"),
    ],
)
def test_what_does_not_fit_the_folder_is_refused_when_it_is_read(tables, settings, cause):
    with pytest.raises(KitError, match=cause):
        kitlib.read_competition(tables, **settings)


def test_a_name_may_mean_another_thing_in_one_table(demo, tables):
    (tables / "species.csv").write_text("code,species,taxon,class_name\nlowowl,Strix ficta,Aves,Owls\n")
    renamed = {"code": "primary_label", "species.csv:species": "scientific_name", "class_name": ""}
    competition = kitlib.read_competition(tables, **with_columns(**renamed))
    assert list(competition.taxonomy.loc["lowowl"]) == ["lowowl", "Strix ficta", "Aves"]
    assert len(competition.recordings) == len(demo.recordings)


@pytest.mark.parametrize(
    ("ids", "settings", "note"),
    [
        (["a_1_0", "b_1_0"], {}, "several forms.*row_id.*Until then, no submission"),
        (["a_1_0", "b_1_0"], {"row_id": "{file}_{start}"}, "Rows are named {file}_{start}, and hold windows of 5 s"),
        (["a_1_5", "a_1_10"], {"window_s": 10}, "those of 5 s windows, but window_s is 10"),
        (["a_1_0", "a_1_1", "a_1_2"], {"row_id": "{file}_{index}"}, "The ids do not tell that length"),
        (["soundscape_8358733", "soundscape_12345", "soundscape_99881"], {}, "each file's highest scores"),
    ],
)
def test_reading_says_what_the_sample_settles(tmp_path, ids, settings, note):
    pd.DataFrame({"row_id": ids, "owl": 0, "frog": 0}).to_csv(tmp_path / "sample_submission.csv", index=False)
    assert re.search(note, str(kitlib.read_competition(tmp_path, **settings)))


def test_a_later_year_with_an_earlier_years_habits_is_itself(tmp_path):
    (tmp_path / "sample_submission.csv").write_text("Row,Heard\nrec_1_5,nocall\nrec_1_10,nocall\nrec_1_15,nocall\n")
    (tmp_path / "train_metadata.csv").write_text("primary_label,filename\nowl,owl/1.ogg\n")
    competition = kitlib.read_competition(tmp_path, year=2027, columns={"row": "row_id", "heard": "birds"})
    edition = competition.edition
    assert (edition.slug, edition.form, edition.metric) == ("birdclef-2027", "labels", "row_f1")
    assert list(Form.of_folder(tmp_path, edition, ["owl"], ["owl"], []).table({}).columns) == ["Row", "Heard"]


def test_a_renamed_test_folder_is_not_taken_for_an_empty_one(demo, tables):
    (tables / "hidden").mkdir()
    edition = kitlib.read_competition(tables, **EDITION).edition.replace(test_dir="test_soundscapes")
    with pytest.raises(KitError, match="has hidden, but no test_soundscapes"):
        Form.of_folder(tables, edition, demo.classes, demo.classes, [])


def test_a_local_copy_is_staged_as_its_competition_and_its_audio_is_not(demo, tmp_path, monkeypatch):
    local = imagine_2027(demo, tmp_path / "local", audio=True)
    inputs = Inputs(tmp_path / "staged", USER, [], [], edition=EDITION | {"slug": "frogs-2027"})
    reference = inputs.translate("data_dir", str(local))
    assert inputs.competitions == ["frogs-2027"]
    with pytest.raises(KitError, match="must not be uploaded"):
        inputs.translate("noise_dir", str(local / "field"))

    mounted = imagine_2027(demo, tmp_path / "kaggle/input/frogs-2027")
    (tmp_path / "kaggle/working").mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path / "kaggle"))
    assert mounts.resolve(reference) == mounted
    (mounted / "annotations.csv").write_text("clip,from,to,species\n")
    with pytest.raises(KitError, match="tables differ"):
        mounts.resolve(reference)


def test_the_page_lists_every_field():
    page = (ROOT / "docs/new-edition.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", page.partition("## The fields")[2].partition("\n## ")[0], re.M)
    assert sorted(name for name, _ in rows) == sorted(kitlib.Edition.names())
    defaults = dataclasses.asdict(kitlib.Edition())
    assert {name: json.loads(value.strip("`")) for name, value in rows} == defaults
    templates = ["{file}", "{class}", "{start}", "{end}", "{start_ms}", "{end_ms}", "{index}", "{number}"]
    assert not [name for name in [*COLUMNS, *METRICS, *templates] if f"`{name}`" not in page]
