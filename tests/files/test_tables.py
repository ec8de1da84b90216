"""Tables as people really save them."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, read_competition
from kitlib.files import tables
from kitlib.files.tables import read_table, seconds, write_table
from kitlib.inference.bundle import Bundle

CLASSES = ["0123", "NA", "47158son01"]
TABLES = {
    "train.csv": [
        ["primary_label", "secondary_labels", "latitude", "author", "rating", "filename"],
        ["0123", "['NA', '47158son01']", -16.512, "Núñez, J.", 4.5, "0123/a.ogg"],
        ["NA", "[]", "", "O'Neil; Ann", 3.0, "NA/b é.ogg"],
    ],
    "taxonomy.csv": [["primary_label", "common_name"], *([code, f"The {code}"] for code in CLASSES)],
    "sample_submission.csv": [["row_id", *CLASSES], ["BC2026_Test_0001_S01_20260101_010000_5", 0.5, 0.25, 0.25]],
    "train_soundscapes_labels.csv": [
        ["filename", "start", "end", "primary_label"],
        ["x.ogg", "00:00:05", "00:00:10", "0123;NA"],
        ["x.ogg", 3595.0, "1:00:00", ""],
    ],
}


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def with_decimal_commas(rows):
    return [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows]


FORMS = {
    "clean": as_text,
    "bom": lambda rows: "\ufeff" + as_text(rows),
    "crlf": lambda rows: as_text(rows, lineterminator="\r\n"),
    "cr": lambda rows: as_text(rows, lineterminator="\r"),
    "tabs": lambda rows: as_text(rows, delimiter="\t"),
    "quoted": lambda rows: as_text(rows, quoting=csv.QUOTE_ALL),
    "semicolons": lambda rows: as_text(with_decimal_commas(rows), delimiter=";"),
    "header case": lambda rows: as_text([[n if n in CLASSES else n.title() for n in rows[0]], *rows[1:]]),
    "empty rows": lambda rows: as_text([[], rows[0], [""] * len(rows[0]), *rows[1:], [], []]),
    "empty columns": lambda rows: as_text([[*row, "", ""] for row in rows]),
    "title": lambda rows: as_text([["Survey, spring 2026"], [], *rows]),
    "repeated header": lambda rows: as_text([*rows[:2], rows[0], *rows[2:]]),
    "spaces": lambda rows: as_text([[f" {cell}\xa0".replace(", '", ",\xa0'") for cell in row] for row in rows]),
}


@pytest.fixture
def save(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(save, tmp_path, form):
    for name, rows in TABLES.items():
        save(FORMS[form](rows), name)
    competition = read_competition(tmp_path)
    recordings = competition.recordings
    assert competition.classes == CLASSES and competition.edition.year == 2026
    assert list(competition.taxonomy["common_name"]) == ["The 0123", "The NA", "The 47158son01"]
    assert recordings[["primary_label", "secondary_labels", "author", "rating", "filename"]].to_numpy().tolist() == [
        ["0123", ("NA", "47158son01"), "Núñez, J.", 4.5, "0123/a.ogg"],
        ["NA", (), "O'Neil; Ann", 3.0, "NA/b é.ogg"],
    ]
    np.testing.assert_array_equal(recordings["latitude"], [-16.512, np.nan])
    assert competition.windows.to_numpy().tolist() == [["x.ogg", 5, 10, ("0123", "NA")], ["x.ogg", 3595, 3600, ()]]


@pytest.mark.parametrize("form", FORMS)
def test_2021_labels_find_their_files_in_every_form(save, tmp_path, form):
    (tmp_path / "train_soundscapes").mkdir()
    save(b"", "train_soundscapes/52_SSW_20170101.ogg")
    rows = [["site", "audio_id", "seconds", "birds"], ["SSW", 52, 5, "nocall"], ["ssw", 52.0, 10.0, "amerob blujay"]]
    save(FORMS[form]([*rows, ["COR", 7, 5, "blujay"]]), "train_soundscape_labels.csv")
    competition = read_competition(tmp_path)
    assert competition.windows.to_numpy().tolist()[:2] == [
        ["52_SSW_20170101.ogg", 0, 5, ()],
        ["52_SSW_20170101.ogg", 5, 10, ("amerob", "blujay")],
    ]
    assert "not in train_soundscapes/: 7_COR" in str(competition)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("start,x\n5\n2.5\n1e3\n0:00:07\n01:02:03.25", [5, 2.5, 1000, 7, 3723.25]),
        ("start;x\n1,200\n0:00:07,5", [1.2, 7.5]),
        ("start;x\n1.200\n0.5", [1.2, 0.5]),
        ("start\tx\n1,200\n0,5", [1.2, 0.5]),
        ("start,x\n", []),
    ],
)
def test_times(save, text, expected):
    assert list(seconds(read_table(save(text), ["start", "x"]), "start")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,x\n1\n1:30", "line 3: start '1:30' could be m:ss or h:mm"),
        ('start,x\n"1,200"', "line 2: start '1,200' could have ',' for decimals or for thousands"),
        ("start;x\n0,5\n1.200", "line 3: start '1.200' could have '.' for decimals or for thousands"),
        ("Title\n\nstart,x\n-1", "line 4: start '-1' is not a time"),
        ("start,x\ninf", "line 2: start 'inf' is not a time"),
        ("start,x\n1,5,a", "line 2: more cells than the header"),
        ('start,x\n1,"a\n2,b', "quote left open"),
        ("start,x,Start\n1,2,3", "more than one column named start"),
        ("begin,x\n1,2", "no header with the column start"),
        ("", "no header"),
        ("start,x\n1,é".encode("cp1252"), "not UTF-8"),
        ("start,x\n1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_or_broken_names_its_cause(save, text, message):
    with pytest.raises(KitError, match=f"table.csv.*{message}"):
        seconds(read_table(save(text), ["start", "x"]), "start")


@pytest.mark.parametrize(("limit", "message"), [("MAX_ROWS", "limit of 3 rows"), ("MAX_BYTES", "larger than")])
def test_limits(save, monkeypatch, limit, message):
    monkeypatch.setattr(tables, limit, 3)
    with pytest.raises(KitError, match=message):
        read_table(save("a\n1\n2\n3\n4\n"), ["a"])


@pytest.mark.parametrize("path", ["../a.ogg", "a/../../b.ogg", "/a.ogg", "..\\a.ogg", "C:\\a.ogg"])
@pytest.mark.parametrize("name", ["train.csv", "train_soundscapes_labels.csv"])
def test_a_path_cannot_lead_outside_its_folder(save, tmp_path, name, path):
    save(as_text(TABLES["taxonomy.csv"]), "taxonomy.csv")
    save(f"filename,start,end,primary_label\n{path},0,5,NA\n", name)
    with pytest.raises(KitError, match=f"{name}, line 2: .*leads outside"):
        read_competition(tmp_path)


def test_a_path_in_a_bundle_cannot_lead_outside_it(save, tmp_path, trained):
    save((trained / "bundle" / "bundle.json").read_text().replace('"network-', '"../network-'), "bundle.json")
    with pytest.raises(KitError, match="bundle.json.*leads outside"):
        Bundle.open(tmp_path)


def test_links_that_the_user_made_are_followed(save, tmp_path, demo):
    save("primary_label,filename\n0123,0123\\SYN000.ogg\n", "train.csv")
    (tmp_path / "train_audio").symlink_to(demo.folder / "train_audio")
    (path,) = read_competition(tmp_path).recordings["path"]
    assert (demo.folder / "train_audio" / "0123" / "SYN000.ogg").samefile(path)


def test_any_cells_survive_any_separator(save):
    rng, letters = np.random.default_rng(0), list("ab01,;|\t\"' \n\r=é森")
    for separator in ",;\t|" * 10:
        rows = [[f"x{''.join(rng.choice(letters, 6))}y" for _ in range(3)] for _ in range(4)]
        path = save(as_text([["a", "b", "c"], *rows], delimiter=separator, lineterminator="\r\n"))
        assert read_table(path, ["a", "b"]).to_numpy().tolist() == rows


def test_written_text_is_never_a_formula(tmp_path):
    write_table(pd.DataFrame({"=a": ["=1+1", "@x", "-x", "plain"], "b": [-1, 2, 3, 4]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["'=a,b", "'=1+1,-1", "'@x,2", "'-x,3", "plain,4"]
