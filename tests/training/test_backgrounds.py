"""Backgrounds from the soundscapes, and steady callers among them. All audio is synthetic."""

import dataclasses
import shutil

import numpy as np
import pytest
import soundfile
import torch
from scipy import signal, stats

import kitlib
from kitlib.backgrounds import without_events
from kitlib.competition.demo import call
from kitlib.competition.metrics import class_auc
from kitlib.experiments.examples import build_dataset
from kitlib.models.steady import SteadyHead
from kitlib.training.clips import ClipReader
from kitlib.training.loader import Loader
from kitlib.training.losses import bce

RATE = 32_000


def chorus(rng, seconds):
    """Many insects at once: a band of noise that never pauses."""
    centre = 7000 * rng.uniform(0.95, 1.05)
    band = signal.butter(4, [0.9 * centre, 1.1 * centre], "bandpass", fs=RATE, output="sos")
    sound = signal.sosfilt(band, rng.normal(size=seconds * RATE))
    return sound / sound.std()


def level(samples, low, high):
    frequencies, power = signal.welch(samples, RATE, nperseg=1024)
    return 10 * np.log10(power[(frequencies > low) & (frequencies < high)].mean())


def test_calls_are_taken_out_and_what_is_steady_stays():
    rng = np.random.default_rng(0)
    steady = 0.01 * rng.normal(size=5 * RATE) + 0.02 * chorus(rng, 5)
    sound = steady + np.pad(whistle := 0.3 * call("whithr", rng), (RATE, 4 * RATE - len(whistle)))
    left = without_events(sound, rng)
    assert level(sound, 1600, 2100) > level(steady, 1600, 2100) + 20
    for band in [(1600, 2100), (6700, 7300), (10_000, 12_000)]:
        assert level(left, *band) == pytest.approx(level(steady, *band), abs=2)


@pytest.mark.parametrize("name", ["vanilla", "cnn14", "b0", "cpu", "gpu"])
def test_every_recipe_has_backgrounds_of_allowed_sites_or_made_up_ones(demo, name):
    recipe = kitlib.get_recipe(name, n_folds=3, batch_size=4, soundscape_share=0)
    assert bool(recipe.snr_db) == (name in ("b0", "cpu", "gpu"))
    assert sorted(clip.path[-23:-20] for clip in build_dataset(demo, recipe, 0).noise.soundscapes) == ["S01", "S03"]
    bare = dataclasses.replace(demo, soundscapes=demo.soundscapes[:0], windows=demo.windows[:0])
    assert Loader(build_dataset(bare, recipe, 0), recipe, 0, ClipReader([])).batch(0).noise.std() > 0.005


def test_made_up_noise_has_strange_calls_if_asked_and_they_are_no_class(demo):
    bare = dataclasses.replace(demo, soundscapes=demo.soundscapes[:0], windows=demo.windows[:0])
    batches = []
    for most in (0, 3):
        recipe = kitlib.get_recipe("demo", strange_calls=most, noise_mix=1)
        batches.append(Loader(build_dataset(bare, recipe, 0), recipe, 0, ClipReader([])).batch(0))
    plain, strange = batches
    calls = (strange.noise - plain.noise).numpy()
    calls = calls[calls.any(axis=1)]
    assert 8 <= len(calls) < 16 and not strange.noise_targets.any()
    assert calls.std(axis=1).min() > 0.001 and calls.std(axis=1).max() < 0.03
    assert np.median(stats.kurtosis(calls, axis=1)) > 3  # they come and go; that of steady noise is 0


def test_a_soundscapes_background_leaves_frogs_and_insects_unknown(demo):
    recipe = kitlib.get_recipe("demo", batch_size=32)
    unknown = Loader(build_dataset(demo, recipe, 0), recipe, 0, ClipReader([])).batch(0).noise_targets.isnan()
    assert 0.1 < unknown[:, :2].float().mean() < 0.8 and not unknown[:, 2:].any()


def test_excerpts_centre_on_what_stands_out_and_that_is_found_once(demo, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), str(tmp_path / "a.wav")
    sound = 0.01 * rng.normal(size=40 * RATE) + 0.2 * np.sin(np.arange(40 * RATE) / 50) * (
        np.arange(40 * RATE) < 22 * RATE
    )
    trill = call("triwre", rng)
    sound[30 * RATE :][: len(trill)] += 0.1 * trill  # quieter than the hum
    soundfile.write(path, sound, RATE)
    stretches = ClipReader([path], work_dir=tmp_path).salience(path)
    assert stretches[(stretches[:, 1] > 30) & (stretches[:, 0] < 31), 2].sum() > 0.7 * stretches[:, 2].sum()
    monkeypatch.delattr("kitlib.training.clips._excess")
    recipe = kitlib.get_recipe("demo", noise_mix=0, soundscape_share=0, batch_size=40)
    dataset = build_dataset(dataclasses.replace(demo, recordings=demo.recordings[:1].assign(path=path)), recipe, "all")
    waves = Loader(dataset, recipe, 0, ClipReader([path], work_dir=tmp_path)).batch(0).waves
    assert (waves[:, : RATE // 2].abs().amax(1) < 0.1).float().mean() > 0.75


def two_calls(folder):
    """Faint noise for 40 s, with a positive pulse at second 4 and a negative one at second 30."""
    folder.mkdir(parents=True)
    sound = 0.001 * np.random.default_rng(0).normal(size=40 * RATE)
    for second, sign in [(4, 1), (30, -1)]:
        sound[second * RATE :][: RATE // 2] += sign * 0.5 * np.random.default_rng(1).random(RATE // 2)
    soundfile.write(folder / "a.wav", sound, RATE)
    return str(folder / "a.wav")


def shares_of_the_calls(demo, folder, steps, step=0, held=False, **columns):
    """A step draws each of the 80 recordings once, on average."""
    recordings = demo.recordings.assign(path=two_calls(folder / "audio"), **columns)
    recipe = kitlib.get_recipe("demo", noise_mix=0, soundscape_share=0, batch_size=len(recordings), steps=steps)
    dataset = build_dataset(dataclasses.replace(demo, recordings=recordings), recipe, "all")
    waves = Loader(dataset, recipe, 0, ClipReader(recordings["path"] if held else [])).batch(step).waves
    return [(sign * waves).amax(1).gt(0.3).float().mean() for sign in (1, -1)]


@pytest.mark.parametrize(("steps", "step"), [(1, 0), (0, 1)])
def test_a_recording_that_is_hardly_drawn_is_searched_only_at_its_opening(demo, tmp_path, monkeypatch, steps, step):
    monkeypatch.delattr("kitlib.files.audio.stream")
    assert shares_of_the_calls(demo, tmp_path, steps, step)[0] > 0.8


@pytest.mark.parametrize("run", [{"steps": 4}, {"steps": 0, "step": 4}, {"steps": 1, "held": True}])
def test_one_that_is_drawn_more_often_or_held_in_memory_is_searched_whole(demo, tmp_path, run):
    assert min(shares_of_the_calls(demo, tmp_path, **run)) > 0.3


def test_so_is_one_whose_opening_is_cut_off(demo, tmp_path):
    early, late = shares_of_the_calls(demo, tmp_path, 1, stretches=[[(15.0, 40.0)]] * len(demo.recordings))
    assert early == 0 and late > 0.8


def test_salience_does_not_depend_on_whether_the_file_is_held(tmp_path):
    """Runs on small and on large sets share it."""
    path = str(tmp_path / "long.wav")
    soundfile.write(path, np.random.default_rng(0).normal(size=80 * RATE) * np.geomspace(1e-3, 0.1, 80 * RATE), RATE)
    np.testing.assert_array_equal(ClipReader([path]).salience(path), ClipReader([]).salience(path))


def test_salience_serves_a_later_kaggle_session_wherever_the_audio_is_mounted(tmp_path, monkeypatch):
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, moved, work = two_calls(tmp_path / "input/old"), two_calls(tmp_path / "input/new"), tmp_path / "working"
    work.mkdir()
    found = [ClipReader([], work).salience(first, whole) for whole in (False, True)]
    assert [stretches[-1, 1] for stretches in found] == [10, 40]
    shutil.move(work, tmp_path / "input/earlier-output")
    work.mkdir()
    (tmp_path / "input/damaged").mkdir()
    (tmp_path / "input/damaged/salience.sqlite").write_text("half of a database")
    monkeypatch.setattr("kitlib.training.clips._excess", lambda _: np.ones(1))
    for whole in (False, True):
        np.testing.assert_array_equal(ClipReader([], work).salience(moved, whole), found[whole])
    soundfile.write(moved, soundfile.read(moved)[0][::-1], RATE)  # the same name and size
    assert len(ClipReader([], work).salience(moved)) == 1


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_a_chorus_that_never_pauses_is_learnt(demo, tmp_path, name):
    """With the recipe's front end, noise and loss, around a small network. The chorus is in the backgrounds too."""
    rng, birds = np.random.default_rng(0), ["falwar", "whithr"]

    def scene(species, loudness):
        samples = 0.01 * signal.lfilter([1], [1, -rng.uniform(0, 0.9)], rng.normal(size=5 * RATE))
        for name in species:
            sound = chorus(rng, 5) / 4 if name == "47158son01" else call(name, rng)
            samples[rng.integers(len(samples) - len(sound) + 1) :][: len(sound)] += loudness * sound
        return samples

    def written(table, scenes):
        paths = [str(tmp_path / f"{name}.wav") for name in table["id"]]
        for path, samples in zip(paths, scenes):
            soundfile.write(path, samples, RATE)
        return table.assign(path=paths)

    classes = ["47158son01", *birds]
    recordings = demo.recordings[demo.recordings["primary_label"].isin(classes)].assign(secondary_labels=[()] * 30)
    competition = dataclasses.replace(
        demo,
        recordings=written(recordings, (scene([name], 0.2) for name in recordings["primary_label"])),
        soundscapes=written(demo.soundscapes, (scene(classes[: number % 3], 0.1) for number in range(12))).assign(
            labelled=False
        ),
        windows=demo.windows[:0],
    )
    small = {"predictor": "tiny", "pretrained": False, "bands": 48, "steps": 100, "batch_size": 16, "backgrounds": 12}
    recipe = kitlib.get_recipe(
        name, **small, n_fft=1024, hop=1024, excerpt_s=2.5, learning_rate=5e-3, average_weights=0
    )
    model = kitlib.load_model(kitlib.train(competition, recipe, tmp_path / "run", fold="all").folder)
    truth = rng.random((60, 3)) < 0.4
    with torch.no_grad():
        logits = model(torch.tensor(np.array([scene(np.array(classes)[row], 0.08) for row in truth])))
    assert class_auc(truth, logits.numpy()).min() > 0.9


def test_band_statistics_tell_a_pulsing_band_from_an_even_one_of_the_same_median():
    torch.manual_seed(0)
    head = SteadyHead(8, 1, band_statistics=True)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)

    def logits(pulses, level=1.0):
        mel = 1 + 0.3 * torch.rand(len(pulses), 8, 40)
        mel[:, 3, ::5] *= 1 + 2 * pulses
        return head(level * mel, torch.full((len(pulses), 8, 1), 1.15 * level))

    for step in range(400):
        pulses = torch.tensor([[step % 2.0]])  # a batch of one
        optimizer.zero_grad()
        bce(logits(pulses), pulses).backward()
        optimizer.step()
    head.eval()
    even, pulsing = logits(torch.tensor([[0.0], [1.0]]), level=1e-3).sigmoid()
    assert even < 0.2 and pulsing > 0.8


def test_only_frogs_and_insects_are_told_by_what_is_steady(demo, trained):
    model = kitlib.load_model(trained / "runs" / "first")
    waves = torch.tensor(0.05 * chorus(np.random.default_rng(0), 5))[None].float()
    with torch.no_grad():
        logits, model.steady = model(waves)[0], None
        changed = logits != model(waves)[0]
    assert list(demo.taxonomy["class_name"][np.array(model.classes)[changed]]) == ["Amphibia", "Insecta"]


@pytest.mark.parametrize("steady_head", [True, False])
def test_a_run_starts_from_one_with_or_without_the_steady_head(demo, trained, tmp_path, steady_head):
    recipe = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, learning_rate=1e-9)
    parent = kitlib.train(demo, recipe.replace(steady_head=False), tmp_path / "parent").folder
    parent = parent if steady_head else trained / "runs" / "first"
    child = kitlib.train(demo, recipe.replace(steady_head=steady_head), tmp_path / "child", weights=parent).folder
    torch.testing.assert_close(*(kitlib.load_model(run).predictor.classifier.weight for run in (parent, child)))


@pytest.mark.parametrize(("soundscape_share", "lowered"), [(0, 2), (0.5, 0)])
def test_caution_lowers_the_logits_of_a_run_that_heard_no_soundscape(demo, tmp_path, soundscape_share, lowered):
    recipe = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, learning_rate=1e-9, caution=2)
    run = kitlib.train(demo, recipe.replace(soundscape_share=soundscape_share), tmp_path / "run")
    bias = kitlib.load_model(run.folder).predictor.classifier.bias
    assert bias.tolist() == pytest.approx([-np.log(8) - lowered] * 8, abs=1e-5)
