"""Every notebook takes what was plainly meant, or stops before any work."""

import json
import subprocess
import sys

import nbformat
import pytest
from helpers import ROOT

from kitlib import KitError, check_parameters
from kitlib.files.notebooks import read_notebook
from kitlib.files.parameters import convert


@pytest.mark.parametrize(
    ("given", "default", "meant"),
    [
        ("first", [], ["first"]),
        ("0572", [], ["0572"]),
        ("3", [0, 1], [3]),
        (3, [0, 1], [3]),
        ("[first, 0572]", [], ["first", "0572"]),
        ("['a', 'b']", [], ["a", "b"]),
        ("", ["a"], []),
        (
            '{"steps": 3, "learning_rate": 1e-3, "margins": true}',
            {},
            {"steps": 3, "learning_rate": 1e-3, "margins": True},
        ),
        ("{'a': None}", {}, {"a": None}),
        ("steps: 3", {}, {"steps": 3}),
        ("[1]", "", "[1]"),
        (None, "", ""),
        ("false", True, False),
        ("yes", False, True),
        ("007", 0, 7),
        ("all", 0, "all"),
        ("2.5", None, 2.5),
        ("None", None, None),
    ],
)
def test_a_value_gets_the_type_of_its_default(given, default, meant):
    assert repr(convert("x", given, default)) == repr(meant)


@pytest.mark.parametrize(
    ("given", "default", "wanted"),
    [
        ("steps=3", {}, "a dictionary"),
        ('{"steps": 3', {}, "a dictionary"),
        ("!!python/object/apply:os.getcwd []", {}, "a dictionary"),
        ("[first, second", [], "a list"),
        (572, "", "text .*papermill's -r"),
        (572, [], "text .*papermill's -r"),
        (1.1, ["a"], "text"),
        ("flase", False, "true or false"),
        ("five", 5, "a number"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused(given, default, wanted):
    with pytest.raises(KitError, match=f"x must be {wanted}"):
        convert("x", given, default)


def test_a_misspelt_parameter_stops_the_notebook():
    cells = ["", 'noise_dir = ""', '# Parameters\nnoise_dirs = "x"']
    with pytest.raises(KitError, match="Unknown parameter 'noise_dirs'. Did you mean 'noise_dir'"):
        check_parameters({"In": cells, "noise_dir": "", "noise_dirs": "x"})


def setup_cell(path):
    return next(
        cell for cell in read_notebook(path).cells if cell.cell_type == "code" and "import kitlib" in cell.source
    )


def test_every_notebook_checks_its_parameters_before_it_uses_the_library():
    for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("submission/*.ipynb")]:
        assert setup_cell(path).source.endswith("kitlib.check_parameters(globals())"), path


def test_through_papermills_command_line(tmp_path):
    notebook, new = read_notebook(ROOT / "submission/inference.ipynb"), nbformat.v4.new_code_cell
    notebook.cells = [
        new('name = ""\nteachers = []\noverrides = {}\npublish = True\nfold = 0', metadata={"tags": ["parameters"]}),
        setup_cell(ROOT / "submission/inference.ipynb"),
        new("import json\nPath('seen.json').write_text(json.dumps([name, teachers, overrides, publish, fold]))"),
    ]
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    given = {"name": "0572", "teachers": "first", "overrides": '{"steps": 3}', "publish": "false", "fold": "2"}
    options = [word for name, value in given.items() for word in ("-r" if name == "name" else "-p", name, value)]
    command = [sys.executable, "-m", "papermill", "--inject-paths", "mine.ipynb", "done.ipynb"]
    subprocess.run([*command, *options], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "seen.json").read_text()) == ["0572", ["first"], {"steps": 3}, False, 2]
    refused = subprocess.run([*command, "-p", "name", "0572"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode and "name must be text (give it with papermill's -r" in refused.stderr
