"""Tables of calls, as Raven, Audacity and BirdNET write and name them."""

import pytest

from kitlib import KitError
from kitlib.files.annotations import annotated_files, call_spans

RAVEN = "Selection\tView\tBegin Time (s)\tEnd Time (s)\tAnnotation\n1\tSpectrogram 1\t1.5\t4\tMöwe\n"
AUDACITY = "1.500000\t4.000000\tMöwe\n"
FORMS = {
    "a.Table.1.selections.txt": RAVEN,
    "a.Band.Limited.Energy.Detector.selections.txt": RAVEN,
    "a.wav.selections.txt": RAVEN,
    "a.BirdNET.selection.table.txt": RAVEN,
    "a.BirdNET.results.csv": "Start (s),End (s),Common name,Confidence,File\n1.5,4,Möwe,0.9,/old/name.wav\n",
    "a.BirdNET.results.r.csv": "filepath,start,end,common_name\na.wav,1.5,4,Möwe\n",
    "a.BirdNET.results.kaleidoscope.csv": "INDIR,IN FILE,OFFSET,DURATION,common_name\n.,a.wav,1.5,2.5,Möwe\n",
    "a.BirdNET.results.txt": "1.5\t4.0\tMöwe\t0.9000\n",
    "a.txt": AUDACITY,
    "a.tsv": '"1.5e0"\t"4"\t"Möwe"\n',
    "A.labels.TXT": "\ufeff1,500000\t4,000000\tMöwe\r\n\\\t900,0\t9000,0\r\n",
    "a.wav.labels.txt": "1.5\t4.0\tMöwe (0.93)\n",
    "BirdNET_CombinedTable.csv": "Start (s),End (s),Common name,File\n1.5,4,Möwe,D:\\x\\a.wav\n0,3,Jay,D:\\x\\z.wav\n",
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def spans(folder, files):
    found = annotated_files(write(folder, files))
    return {path.relative_to(folder).as_posix(): call_spans(own.values()) for path, own in found.items()}


@pytest.mark.parametrize("name", FORMS)
def test_each_programs_table_is_found_and_read(tmp_path, name):
    found = annotated_files(write(tmp_path, {"a.wav": "", "ab.wav": "", name: FORMS[name]}))
    calls = found[tmp_path / "a.wav"][tmp_path / name]
    assert calls[["start", "end", "names"]].to_numpy().tolist() == [[1.5, 4, ("Möwe",)]]
    assert not found[tmp_path / "ab.wav"]


def test_a_remark_in_another_encoding_and_a_name_in_another_unicode_form(tmp_path):
    files = {"Mo\u0308we.wav": "", "M\u00f6we.selections.txt": RAVEN.encode("cp1252")}
    assert spans(tmp_path, files) == {"Mo\u0308we.wav": [(1.5, 4)]}


def test_raven_knows_no_quoting(tmp_path):
    table = RAVEN + '2\tWaveform 1\t5\t6\t"chip" call\n3\tWaveform 1\t7\t8\t"kee\n4\tWaveform 1\t9\t10\t\n'
    assert spans(tmp_path, {"a.wav": "", "a.selections.txt": table}) == {"a.wav": [(1.5, 4), (5, 6), (7, 8), (9, 10)]}


def test_a_point_has_a_margin(tmp_path):
    assert spans(tmp_path, {"a.wav": "", "a.txt": "7\t7\ttime\n9\t10"}) == {"a.wav": [(5.5, 8.5), (9, 10)]}


@pytest.mark.parametrize(
    "text", ["PPS_NUMBER,AUDIOMOTH_TIME,SAMPLES\n0,2024-05-01T05:30:00.000,32000\n", "Light rain, 12 degrees.\n", ""]
)
def test_a_gps_log_and_notes_list_no_calls(tmp_path, text):
    assert annotated_files(write(tmp_path, {"a.WAV": "", "a.CSV": text})) == {tmp_path / "a.WAV": {}}


def test_a_raven_table_of_several_files_goes_by_their_offsets(tmp_path):
    table = "Begin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\n1\t2\ta.wav\t1\n63\t65\tb.wav\t3\n"
    files = {"a.wav": "", "b.wav": "", "a.Table.1.selections.txt": table}
    assert spans(tmp_path, files) == {"a.wav": [(1, 2)], "b.wav": [(3, 5)]}
    only_later = {"a.Table.1.selections.txt": table.replace("1\t2\ta.wav\t1\n", "")}
    assert spans(tmp_path, only_later) == {"a.wav": [], "b.wav": [(3, 5)]}


def test_recordings_of_one_name_keep_their_own_tables(tmp_path):
    files = dict.fromkeys(["east/a.wav", "north/a.wav", "north/a.1.wav", "south/a.wav", "west/a.wav"], "")
    files |= {"north/a.txt": "1\t2", "north/a.1.txt": "3\t4", "out/south/a.wav.labels.txt": "5\t6"}
    files |= {"out/detections.csv": "file,start,end\n/card/west/a.wav,7,8\n"}
    assert list(spans(tmp_path, files).values()) == [[], [(3, 4)], [(1, 2)], [(5, 6)], [(7, 8)]]
    with pytest.raises(KitError, match="a.txt could be about any of"):
        spans(tmp_path, {"a.txt": AUDACITY})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("from;to\n1,5;4\n", "should list the calls"),
        (RAVEN.encode("utf-16"), "as UTF-8 text"),
        (AUDACITY + "5\t4\tJay\n", "line 2: end '4' is before its start"),
        (AUDACITY + "Jay\n", "line 2: start 'Jay' is not a time"),
        ("start,end\n0,1714541400\n", "line 2: end '1714541400' is after the limit"),
    ],
)
def test_calls_that_cannot_be_read_are_never_passed_over(tmp_path, content, message):
    with pytest.raises(KitError, match=f"a.txt.*{message}"):
        spans(tmp_path, {"a.wav": "", "a.txt": content})


def test_a_row_without_a_file_belongs_to_the_tables_only_one(tmp_path):
    rows = "Start (s),End (s),File\n0,3,/old/name.wav\n15,18,\n"
    assert spans(tmp_path, {"a.wav": "", "a.BirdNET.results.csv": rows}) == {"a.wav": [(0, 3), (15, 18)]}
    with pytest.raises(KitError, match="line 3: file '' is empty, and the table is about several files"):
        spans(tmp_path, {"a.BirdNET.results.csv": rows + "1,2,b.wav\n"})


def test_a_failed_export_is_not_taken_for_no_calls(tmp_path):
    assert spans(tmp_path, {"a.wav": "", "a.txt": ""}) == {"a.wav": []}
    with pytest.raises(KitError, match="selections.txt is empty"):
        spans(tmp_path, {"a.Table.1.selections.txt": ""})
