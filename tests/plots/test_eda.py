"""The audit, and the pictures of 01_eda."""

import io

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import run_notebook

import kitlib
from kitlib.competition.audit import audit, scan_files
from kitlib.plots import data, stages

PICTURES = [data.class_balance, data.sources, data.places, data.co_occurrence, data.soundscape_labels]
AWKWARD = r"<b>$\nonsense{$"


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("flawed"), np.random.default_rng(0)
    one, other = rng.integers(-3000, 3000, (2, 16_000), np.int16)
    sounds = {
        "a/good.wav": one,
        "b/copy.flac": one,
        "a/same start.wav": np.r_[one[:12_000], other[12_000:]],
        "a/silent.wav": 0 * one,
        "a/late.wav": np.r_[0 * one, other],
        "a/stray.wav": other,
    }
    for name, samples in sounds.items():
        (folder / "train_audio" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / "train_audio" / name, samples, 8000)
    (folder / "train_audio" / "a" / "broken.ogg").write_text("not audio")
    names = [*list(sounds)[:-1], "a/broken.ogg", "a/gone.ogg"]
    train = {"primary_label": [name[0] for name in names], "filename": names, "secondary_labels": "['b', 'zz']"}
    train |= {"author": [AWKWARD + name for name in names], "latitude": 1, "longitude": 2}
    pd.DataFrame(train).to_csv(folder / "train.csv", index=False)
    taxa = {"primary_label": list("abc"), "common_name": [AWKWARD + name for name in "abc"], "class_name": AWKWARD}
    pd.DataFrame(taxa).to_csv(folder / "taxonomy.csv", index=False)
    labels = "filename,start,end,primary_label\nx_$^$_20260101_050000.ogg,0,5,a;b;yy\n"
    (folder / "train_soundscapes_labels.csv").write_text(labels)
    return kitlib.read_competition(folder)


@pytest.mark.parametrize("decode_all", [False, True])
def test_the_audit_finds_each_flaw_and_nothing_else(flawed, decode_all):
    findings = audit(flawed, scan_files(flawed, decode_all))
    assert findings.groupby("check", observed=True)["subject"].apply(list).to_dict() == {
        "missing file": ["train_audio/a/gone.ogg", "all 1 soundscapes"],
        "unreadable file": ["train_audio/a/broken.ogg"],
        "silent file": ["train_audio/a/silent.wav"],
        "duplicate file": ["train_audio/b/copy.flac"],
        "file not in the table": ["train_audio/a/stray.wav"],
        "label outside the class list": ["zz", "yy"],
        "class with no recording": ["c"],
        "class with no held-out recording": ["b"],
        "class in no labelled window": ["c"],
    }
    assert all(word in " ".join(findings["detail"]) for word in ("as train_audio/a/good.wav", "train.csv", "labels"))


def test_pictures_count_right_and_names_stay_text(flawed):
    figures = {picture: picture(flawed) for picture in PICTURES}
    for figure in figures.values():
        figure.savefig(io.BytesIO(), dpi=20)
    assert [bar.get_height() for bar in figures[data.class_balance].axes[1].patches] == [6, 1, 0]
    assert figures[data.co_occurrence].axes[0].images[0].get_array().filled(0).tolist() == [[0, 6], [6, 0]]


def test_the_rarest_classes_are_named(flawed):
    rarest = data.class_balance(flawed).axes[-1]
    assert [label.get_text()[-1] for label in rarest.get_yticklabels()] == ["c", "b", "a"]
    assert all(label.get_text().startswith("<b>") for label in rarest.get_yticklabels())
    assert [bar.get_width() for bar in rarest.patches] == [0, 2, 7]


def test_the_map_shows_land(flawed):
    figure = data.places(flawed)
    world, picture = figure.axes[0], io.BytesIO()
    figure.savefig(picture, format="png", dpi=figure.dpi)
    pixels = matplotlib.image.imread(io.BytesIO(picture.getvalue()))[::-1, :, 0]
    land = {"Pantanal": (-57, -18), "Siberia": (110, 63), "Alaska": (-157, 66), "Antarctica": (-120, -81)}
    sea = {"Atlantic": (-35, 30), "Pacific": (-130, -16), "Norwegian Sea": (-5, 68), "Indian Ocean": (80, -18)}
    for name, place in (land | sea).items():
        x, y = world.transData.transform(place).astype(int)
        assert (pixels[y, x] < 0.97) == (name in land), name


@pytest.mark.parametrize("recipe", ["cpu", "vanilla"])
def test_each_augmentation_shows_a_visible_change(demo, recipe):
    clip = stages.loudest_clip(demo.recordings["path"][0])
    plain, *images = (
        axes.images[0] for axes in stages.spectral_augmentations(clip, kitlib.get_recipe(recipe), "").axes
    )
    for augmented, change in zip(images[::2], images[1::2], strict=True):
        np.testing.assert_allclose(change.get_array(), augmented.get_array() - plain.get_array(), atol=1e-4)
        assert (change.to_rgba(change.get_array())[..., :3].min(axis=2) < 0.6).mean() > 0.02  # far from white


def test_the_example_can_be_chosen(flawed):
    files = scan_files(flawed)
    clips = stages.example_clips(flawed, files, "b")
    assert ["copy" in title for title in clips] == [True, False]
    title, clip = next(iter(clips.items()))
    figure = stages.spectral_augmentations(clip, kitlib.get_recipe("vanilla"), title)
    figure.savefig(io.BytesIO(), dpi=20)
    plain, *changed = (axes.images[0].get_array() for axes in [figure.axes[0], *figure.axes[1::2]])
    assert len(changed) == 5 and not any(np.allclose(plain, image) for image in changed)
    with pytest.raises(kitlib.KitError, match="'gone' is not"):
        stages.example_clips(flawed, files, "gone")


@pytest.mark.parametrize("year", [2021, 2022, 2023, 2025, 2026])
def test_real_tables_without_audio(real_data, year):
    competition = kitlib.read_competition(real_data / "editions" / f"birdclef-{year}")
    files = scan_files(competition)
    figures = [picture(competition) for picture in PICTURES] + [data.durations(files)]
    assert sum(bar.get_width() for bar in figures[0].axes[0].patches) == len(competition.classes)
    assert not stages.example_clips(competition, files)
    assert (audit(competition, files)["check"] == "missing file").sum() == (year in (2021, 2022, 2026))


def test_notebook(demo, tmp_path):
    shown = run_notebook("notebooks/01_eda.ipynb", tmp_path, data_dir=demo.folder)
    assert shown.count("<Figure") == 11 and shown.count("Audio object") == 3
    assert pd.read_csv(tmp_path / "work" / "audit.csv").empty


def test_notebook_on_a_class_list_alone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "sample_submission.csv").write_text("row_id,a,b\nx_5,0,0\n")
    run_notebook("notebooks/01_eda.ipynb", tmp_path, data_dir=tmp_path / "data")
    findings = pd.read_csv(tmp_path / "work" / "audit.csv")
    assert list(findings["subject"][findings["check"] == "class with no recording"]) == ["a", "b"]
