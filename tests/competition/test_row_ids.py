"""The submission's row ids are the sample's, or the run stops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError
from kitlib.competition.editions import EDITIONS, recognise
from kitlib.competition.submission import Form

CLASSES = ["owl", "frog_2"]
NAMES = ["BC2027_Test_0001_S05_20270227_000000", "soundscape_8358733", "rec_0"]
# From a file's name, and a window's index, start and end.
FORMS = {
    "end": lambda name, index, start, end: f"{name}_{end:g}",
    "start": lambda name, index, start, end: f"{name}_{start:g}",
    "both": lambda name, index, start, end: f"{name}_{start:g}_{end:g}",
    "span": lambda name, index, start, end: f"{name}_{start:g}s-{end:g}s",
    "padded": lambda name, index, start, end: f"{name}_{end:03g}",
    "padded start": lambda name, index, start, end: f"{name}_{start:04g}",
    "both padded": lambda name, index, start, end: f"{name}_{start:02g}_{end:02g}",
    "decimals": lambda name, index, start, end: f"{name}_{end:.1f}",
    "both with decimals": lambda name, index, start, end: f"{name}_{start:06.2f}_{end:06.2f}",
    "milliseconds": lambda name, index, start, end: f"{name}_{end * 1000:g}",
    "index": lambda name, index, start, end: f"{name}_{index}",
    "number": lambda name, index, start, end: f"{name}_{index + 1:02}",
    "word": lambda name, index, start, end: f"{name}_seg{index}",
    "hyphen": lambda name, index, start, end: f"{name}-{end:g}",
    "colon": lambda name, index, start, end: f"{name}:{start:g}",
    "two underscores": lambda name, index, start, end: f"{name}__{end:g}",
    "suffix": lambda name, index, start, end: f"{name}.ogg_{end:g}",
}


def rows(form, name, count, window_s=5):
    return [FORMS[form](name, index, index * window_s, (index + 1) * window_s) for index in range(count)]


def submit(sample, file, year=2026, **settings):
    """The submission for a file of 30 windows, with an owl in the third."""
    values = np.zeros((30, 2))
    values[2, 0] = 1
    form = Form(EDITIONS[year].replace(**settings), CLASSES, CLASSES, [Path(file)], sample)
    return form.table({Path(file): values}).set_index("row_id")


@pytest.mark.parametrize("window_s", [5, 3, 10])
@pytest.mark.parametrize("form", FORMS)
def test_a_call_lands_in_its_row(form, window_s):
    expected = rows(form, "hidden_77", 30, window_s)
    samples = [rows(form, name, 3, window_s) for name in NAMES]
    for sample in [*samples, expected, expected[::-1]]:
        table = submit(sample, "hidden_77.ogg", window_s=window_s)
        assert sorted(table.index) == sorted(expected) and table["owl"].idxmax() == expected[2]


@pytest.mark.parametrize("form", ["end", "start", "both", "decimals", "milliseconds"])
def test_windows_need_not_be_whole_seconds(form):
    table = submit(rows(form, "s_1", 3, 2.5), "x_9.ogg", window_s=2.5)
    assert list(table.index) == rows(form, "x_9", 30, 2.5)


@pytest.mark.parametrize("form", FORMS)
def test_a_call_lands_in_its_row_in_2021(form):
    # Numbers that count up after letters might be those of files, but the full sample names the test file.
    name = "7_COR" if form in ("index", "number", "word") else "1_SSW"
    table = submit(rows(form, name, 3), "7_COR_20190904.ogg", 2021)
    assert list(table.index[table["birds"] == "owl"]) == rows(form, "7_COR", 3)[2:]


@pytest.mark.parametrize("form", [form for form in FORMS if form != "suffix"])
def test_a_call_lands_in_its_row_in_2022(form):
    table = submit(rows(form, "soundscape_12_frog_2", 3), "soundscape_9.ogg", 2022)
    assert list(table.index[table["target"]]) == rows(form, "soundscape_9_owl", 3)[2:] and len(table) == 60


def test_other_layouts_of_2021_and_2022():
    dated = submit(rows("end", "1_SSW_20170101", 3), "7_COR_20190904.ogg", 2021)
    assert dated["birds"]["7_COR_20190904_15"] == "owl"
    assert submit(["s_1_5_owl", "s_1_5_frog_2", "s_1_10_owl"], "s_2.ogg", 2022)["target"].idxmax() == "s_2_15_owl"


@pytest.mark.parametrize(
    "sample",
    [
        ["soundscape_8358733", "soundscape_12345", "soundscape_99881"],
        [f"BC2027_Test_000{number}_S05_20270227_010002" for number in (1, 2, 3)],
        ["hidden_77"],
    ],
)
def test_one_row_to_a_file_holds_its_highest_scores(sample):
    assert submit(sample, "hidden_77.ogg").to_dict("index") == {"hidden_77": {"owl": 1, "frog_2": 0}}


def test_the_test_files_show_where_a_name_ends():
    sample = [f"test/x_1_slice_{end}" for end in (5, 10, 15)]
    assert submit(sample, "x_1.ogg")["owl"].idxmax() == "test/x_1_slice_15"


@pytest.mark.parametrize(
    ("sample", "template", "third"),
    [
        (["a_1_0", "b_1_0", "c_1_0"], "{file}_{start}", "x_9_10"),
        (["a_1_10", "a_1_15", "a_1_20"], "{file}_{start}", "x_9_10"),
        (["soundscape_1", "soundscape_2", "soundscape_3"], "{file}", "x_9"),
        (["soundscape_1", "soundscape_2", "soundscape_3"], "{file}_{number:d}", "x_9_3"),
        (["5_s_123456", "10_s_123456", "15_s_123456"], "{end}_{file}", "15_x_9"),
    ],
)
def test_a_template_settles_what_the_sample_does_not(sample, template, third):
    with pytest.raises(KitError, match=r"Give theirs.*row_id"):
        submit(sample, "x_9.ogg")
    assert submit(sample, "x_9.ogg", row_id=template)["owl"].idxmax() == third


@pytest.mark.parametrize(
    "tails",
    [
        ("00:00:05", "00:00:10", "00:00:15"),
        ("00-05", "00-10", "00-15"),
        ("0m05s", "0m10s", "0m15s"),
        ("010005", "010010", "010015"),
        ("160000", "320000", "480000"),
        ("a", "b", "c"),
        ("10", "20", "30"),
        ("0", "3", "6"),
    ],
)
def test_what_is_not_understood_is_refused(tails):
    with pytest.raises(KitError, match="row ids of sample_submission.csv"):
        submit([f"s_1_{tail}" for tail in tails], "x_9.ogg")


@pytest.mark.parametrize(
    ("form", "template"),
    [
        ("end", "{file}_{start}"),
        ("end", "{file}"),
        ("end", "{file}_{index}"),
        ("end", "{file}-{end}"),
        ("start", "{file}_{end}"),
        ("both", "{file}_{end}"),
        ("padded", "{file}_{end}"),
        ("number", "{file}_{index:02}"),
    ],
)
def test_a_template_that_does_not_reproduce_the_sample_is_refused(form, template):
    with pytest.raises(KitError, match="are not those of row_id.*They have the form"):
        submit(rows(form, "s_1", 3), "x_9.ogg", row_id=template)


@pytest.mark.parametrize(
    "template",
    ["{file.__class__}", "{file}_{end.real}", "{file[0]}", "{file!r}", "{file}{}", "{file}{end:{end}}", "{end}"]
    + ["{file}_{stop}", "{file}_{end:0999999999}", "{file}_{end", "{file}_{class}"],
)
def test_a_template_has_only_the_known_fields(template):
    with pytest.raises(KitError, match="must have {file} once"):
        EDITIONS[2026].replace(row_id=template)


@pytest.mark.parametrize("window_s", [5, 3, 10])
@pytest.mark.parametrize("form", FORMS)
def test_the_window_length_is_the_samples(form, window_s, tmp_path):
    sample = pd.DataFrame({"row_id": rows(form, NAMES[0], 3, window_s), "owl": 0})
    assert recognise(tmp_path, sample).window_s == (5 if form in ("index", "number", "word") else window_s)


def test_rows_without_a_file_and_windows_without_a_row_are_named():
    file = Path("a_1.ogg")
    form = Form(EDITIONS[2026], CLASSES, CLASSES, [file], rows("end", "a_1", 2) + rows("end", "b_1", 2))
    missing, spare = form.gaps({file: np.zeros((3, 2))})
    assert "2 rows of the sample match no window" in missing and spare.endswith("left out: a_1_15.")


def test_other_names_than_2021s_stay_whole_in_its_form():
    files = [Path("BC2027_Test_0001.ogg"), Path("BC2027_Test_0002.ogg")]
    form = Form(EDITIONS[2021], ["owl"], ["owl"], files, ["BC2027_Test_0001_5", "BC2027_Test_0001_10"])
    table = form.table({file: np.ones((1, 1)) for file in files})
    assert list(table["row_id"]) == ["BC2027_Test_0001_5", "BC2027_Test_0002_5"]
