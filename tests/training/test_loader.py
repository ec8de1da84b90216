"""What training draws, and what is done to it."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import kitlib
from kitlib import KitError
from kitlib.experiments.examples import build_dataset
from kitlib.experiments.noise import noise_clips
from kitlib.files import audio
from kitlib.training import augment, losses
from kitlib.training.checkpoint import TrainingState
from kitlib.training.clips import Clip, ClipReader
from kitlib.training.dataset import Dataset, Noise, Pool
from kitlib.training.loader import Loader

RATE = 32000


def write(path, samples):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, samples, RATE, "FLOAT")
    return str(path)


def examples_of(path, guide=None, **overrides):
    pool = Pool([Clip(path)], np.ones((1, 1)), np.ones(1), np.ones(1))
    guides = {} if guide is None else {path: np.array(guide)}
    dataset = Dataset(
        ["a"], np.zeros(1, bool), [pool], [1.0], pool, Noise([], [], [], np.zeros(1, bool)), guides, frozenset()
    )
    recipe = kitlib.get_recipe("vanilla", **{"excerpt_s": 1, "batch_size": 100, "noise_mix": 0} | overrides)
    return Loader(dataset, recipe, 0, ClipReader([path]))


@pytest.fixture
def clock(tmp_path):
    """Ten seconds whose samples are their own time."""
    return write(tmp_path / "clock.wav", np.arange(10 * RATE) / RATE)


def test_excerpts_are_random_in_training_and_central_in_validation(clock):
    examples = examples_of(clock)
    starts = examples.batch(0).waves[:, 0]
    assert starts.min() < 0.5 and 8.5 < starts.max() <= 9
    assert torch.equal(examples.batch(0).waves[:, 0], starts) and not torch.equal(examples.batch(1).waves[:, 0], starts)
    assert next(examples.validation_batches()).waves[0, 0] == 4.5


def test_replicas_split_one_batch_between_them(clock):
    examples = examples_of(clock)
    parts = [examples.batch(3, rank, 2).waves[:, 0] for rank in range(2)]
    assert not set(parts[0].tolist()) & set(parts[1].tolist())
    assert torch.equal(torch.stack(parts, 1).flatten(), examples.batch(3).waves[:, 0])


def test_short_files_are_looped(clock):
    wave = examples_of(clock, excerpt_s=30, batch_size=1).batch(0).waves[0]
    assert wave[::RATE].tolist() == list(range(10)) * 3


def test_the_guide_steers_excerpts(clock):
    centres = examples_of(clock, guide=[(0, 5, 0.0), (5, 10, 1.0)]).batch(0).waves[:, RATE // 2]
    assert 0.85 < (centres >= 5).float().mean() < 1


def test_stereo_is_downmixed_at_random_in_training_only(tmp_path):
    path = write(tmp_path / "left.wav", np.tile([1.0, 0.0], (RATE, 1)))
    left = examples_of(path).batch(0).waves[:, 0]
    assert left.min() < 0.1 and left.max() > 0.9
    assert next(examples_of(path).validation_batches()).waves[0, 0] == 0.5
    assert (examples_of(path, random_downmix=False).batch(0).waves == 0.5).all()


def augmented(waves, targets, noise=None, **overrides):
    nothing = torch.zeros(len(waves), 0)
    batch = augment.Batch(
        waves, targets, torch.ones(len(waves)), nothing if noise is None else noise, 0 * targets, nothing
    )
    return augment.augment(batch, kitlib.get_recipe(overrides.pop("recipe", "vanilla"), **overrides))[:2]


def test_noise_mixing_and_its_variants():
    torch.manual_seed(0)
    parts = torch.tensor([[1.0, 0]]).repeat(2000, 1), torch.ones(2000, 1), torch.tensor([[0, 4.0]]).repeat(2000, 1)
    mixed, kept = augmented(*parts)
    torch.testing.assert_close(mixed[:, 0] + mixed[:, 1] / 4, torch.ones(2000))
    assert mixed[:, 0].std() == pytest.approx(12**-0.5, abs=0.02) and kept.all()
    mixed, kept = augmented(*parts, noise_only=0.1)
    assert torch.equal(kept[:, 0] == 0, mixed[:, 0] == 0) and kept.mean() == pytest.approx(0.9, abs=0.03)
    peaks = augmented(*parts, noise_only=1, noise_rescale=True)[0][:, 1]
    assert peaks.max() < 1 and peaks.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("offset", [0, 3])
def test_backgrounds_are_mixed_by_signal_to_noise_ratio_whatever_their_dc_offset(offset):
    torch.manual_seed(0)
    sound, noise = torch.tensor([1.0, 0, -1, 0]).repeat(2000, 1), torch.tensor([0, 4.0, 0, -4]).repeat(2000, 1)
    mixed, _ = augmented(sound + offset, torch.ones(2000, 1), noise - offset, snr_db=[-15, 5])
    ratios = 20 * (mixed[:, 0] / mixed[:, 1]).log10()
    assert ratios.quantile(torch.tensor([0, 0.25, 1])).tolist() == pytest.approx([-15, -10, 5], abs=0.5)
    torch.testing.assert_close(mixed.norm(dim=1), sound.norm(dim=1))


def test_mixup_unites_the_labels_of_what_it_adds():
    torch.manual_seed(0)
    waves, targets = augmented(torch.eye(200), torch.eye(200), mixup=0.5)
    assert torch.equal(waves > 0, targets == 1) and (targets.sum(1) == 2).float().mean() == pytest.approx(0.5, abs=0.1)
    levels = augment.equal_level(torch.tensor([[3.0, -3], [0.01, 0.01], [0, 0]])).abs()[:, 0]
    assert levels.tolist() == pytest.approx([augment.LEVEL, augment.LEVEL, 0])


def test_calls_are_cut_out_of_annotated_noise(tmp_path):
    for name in ("intervals", "BirdVox-full-night_flac-audio_unit01", "plain"):
        write(tmp_path / f"{name}.wav", np.zeros(20 * RATE))
    (tmp_path / "intervals.csv").write_text("start,end\n8,9\n4,6\n5,5.5\n")
    (tmp_path / "BirdVox-full-night_csv-annotations_unit01.csv").write_text("Time (s),Freq (Hz)\n10,4000\n")
    stretches = [(Path(path).name[0], start, end) for path, start, end in noise_clips(tmp_path, shortest_s=3)]
    assert stretches == [("B", 0, 8.5), ("B", 11.5, 20), ("i", 0, 4), ("i", 9, 20), ("p", 0, np.inf)]
    (tmp_path / "plain.Table.1.selections.txt").write_text("Selection\tBegin Time (s)\tEnd Time (s)\n1\t0\t15\n")
    assert noise_clips(tmp_path, 3)[-1][1:] == (15, 20)
    (tmp_path / "plain.csv").write_text("when\n3\n")
    with pytest.raises(KitError, match="plain.csv should list the calls"):
        noise_clips(tmp_path, 3)


def test_site_noise_is_only_labelled_silence_outside_the_fold(demo):
    competition = dataclasses.replace(demo, windows=demo.windows[::2])
    clips = build_dataset(competition, kitlib.get_recipe("demo"), 0).noise.no_call
    silent = competition.windows[
        (competition.windows["labels"].map(len) == 0) & ~competition.windows["file"].str.contains("S02")
    ]
    assert [(Path(path).name, start, end) for path, start, end in clips] == list(
        zip(silent["file"], silent["start"], silent["end"])
    )
    assert len(clips) > 3


def test_nothing_held_out_is_seen_in_any_role(demo, tmp_path):
    for source in demo.soundscapes["id"]:
        write(tmp_path / f"{source}__5s.wav", np.zeros(RATE))
    dataset = build_dataset(demo, kitlib.get_recipe("demo"), 0, noise_dir=tmp_path)
    assert set(demo.soundscapes["site"][demo.soundscapes["id"].isin(dataset.seen)]) == {"S01", "S03"}
    trained = demo.recordings["id"].isin(dataset.seen)
    assert not set(demo.recordings["author"][trained]) & set(demo.recordings["author"][~trained])
    assert {clip.path for clip in dataset.validation.clips} == set(demo.recordings["path"][~trained])


def test_one_inherited_recording_takes_its_recordist_out_of_validation(demo):
    def validated(**options):
        clips = build_dataset(demo, kitlib.get_recipe("demo"), 0, **options).validation.clips
        return demo.recordings[demo.recordings["path"].isin([clip.path for clip in clips])]

    before = validated()
    own = before[before["author"] == before["author"].mode()[0]]
    after = validated(inherited=frozenset(own["id"][:1]))
    assert len(own) > 1 and set(after["id"]) == set(before["id"]) - set(own["id"])


def test_targets_balance_and_geography(demo):
    recordings = demo.recordings[9:].assign(latitude=0.0, longitude=0.0)  # one frog is left
    recordings["secondary_labels"] = [("lowowl",), *[()] * (len(recordings) - 1)]
    recordings.loc[recordings["primary_label"] == "yelmon", "latitude"] = 500 / 111.195
    competition = dataclasses.replace(demo, recordings=recordings)
    pool = build_dataset(competition, kitlib.get_recipe("vanilla", secondary_target=0.6, balance=1), "all").pools[0]
    assert pool.targets[0].tolist() == pytest.approx([1, 0, 0, 0.6, 0, 0, 0, 0])
    assert pool.chances @ (pool.targets == 1) == pytest.approx(np.ones(8))
    assert (
        build_dataset(competition, kitlib.get_recipe("vanilla", place=[0, 0], radius_km=60), "all").classes
        == demo.classes[:-1]
    )
    weights = (
        build_dataset(competition, kitlib.get_recipe("vanilla", place=[0, 0], distance_power=2), "all").pools[0].weights
    )
    assert weights[[0, -1]] == pytest.approx([1, 0.5**0.5], abs=1e-4)


def test_long_excerpts_of_soundscapes_unite_adjoining_windows(demo):
    windows = demo.windows.iloc[[0, 1, 3]].assign(labels=[("0123",), ("falwar",), ("lowowl",)])
    pool = build_dataset(
        dataclasses.replace(demo, windows=windows), kitlib.get_recipe("demo", excerpt_s=15), "all"
    ).pools[1]
    assert [clip[1:] for clip in pool.clips] == [(0, 10), (5, 10), (15, 20)]
    assert [np.flatnonzero(row).tolist() for row in pool.targets] == [[0, 2], [2], [3]]


def test_losses_by_hand():
    logits, targets = torch.zeros(3, 3), torch.tensor([[1.0, 0, 0], [1, 1, 0], [0, 0, 0]])
    assert losses.bce(logits, targets).tolist() == pytest.approx([np.log(2)] * 3)
    assert losses.focal(logits, targets).tolist() == pytest.approx([np.log(2) / 4] * 3)
    logits[:, 0] = np.log(5)
    assert losses.softmax(logits, targets).tolist() == pytest.approx([np.log(8 / 5), np.log(8 / 5 * 8) / 2, np.log(8)])


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_the_recipes_loss_lets_four_species_call_at_once_or_none(name):
    targets = torch.tensor([[1.0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]])
    logits = torch.zeros(3, 6, requires_grad=True)
    for _ in range(200):
        loss = losses.LOSSES[kitlib.get_recipe(name).loss](logits, targets).sum()
        logits = logits - torch.autograd.grad(loss, logits)[0]
    torch.testing.assert_close(logits.sigmoid(), targets, atol=0.02, rtol=0)


@pytest.mark.parametrize(("window_noise", "share"), [(0, 0), (0.5, 0.45)])
def test_windows_are_rotated_and_get_their_own_share_of_noise(demo, clock, window_noise, share):
    recipe = kitlib.get_recipe("demo", window_noise=window_noise, batch_size=100, backgrounds=2)
    dataset = build_dataset(demo, recipe, 0)
    window = Pool([Clip(clock, 5, 10)], dataset.pools[1].targets[:1], np.ones(1), np.ones(1))
    dataset = dataclasses.replace(dataset, pools=[dataset.pools[0], window], shares=[0, 1])
    batch = Loader(dataset, recipe, 0, ClipReader([clock])).batch(0)
    assert batch.noise.any(1).float().mean() == pytest.approx(share, rel=0.3)
    assert batch.waves.amin(1).eq(5).all() and batch.waves[:, 0].std() > 1


@pytest.mark.parametrize("name", losses.LOSSES)
def test_losses_stay_finite_at_the_extremes(name):
    logits = torch.tensor([[-1e4, 1e4, 30, -30]] * 2, requires_grad=True)
    losses.LOSSES[name](logits, torch.tensor([[0.0, 1, 1, 0], [1, 0, 0.6, 1]])).sum().backward()
    assert logits.grad.isfinite().all()


def test_the_plateau_schedule_steps_down_to_a_millionth():
    recipe, progress, rates = kitlib.get_recipe("vanilla"), TrainingState(), []
    while progress.done < 1:
        rates.append(progress.learning_rate(recipe))
        progress.watch(1.0, recipe)
    assert rates == pytest.approx([1e-3] * 11 + [1e-4] * 10 + [1e-5] * 10)
    assert (recipe.batch_size, recipe.validate_every, recipe.optimizer, recipe.excerpt_s) == (16, 1000, "adam", 30)


def test_a_front_end_that_hears_gain_trains_at_the_recordings_level():
    waves = torch.tensor([[0.5, -0.5], [0.01, -0.01]])
    torch.testing.assert_close(augmented(waves, torch.eye(2), recipe="cpu", median="off", mixup=0)[0], waves)


def test_an_echoed_batch_comes_back_later_and_its_examples_meet_other_noise(demo):
    recipe = kitlib.get_recipe("demo", batch_size=8, echo=3, mixup=0, noise_only=0)
    loader = Loader(build_dataset(demo, recipe, 0), recipe, 0, ClipReader([]))
    sums = [batch.waves.sum().item() for batch in itertools.islice(loader.batches(0, 1), 60)]
    assert sums.count(sums[2]) == 3 and all(one != other for one, other in itertools.pairwise(sums))

    each = torch.eye(8)
    calls, noise = torch.cat([torch.eye(16), -torch.eye(16)], 1).chunk(2)
    noise[[2, 5]] = 0
    torch.manual_seed(0)
    mixed = augment.augment(augment.Batch(calls, each, torch.arange(8.0), noise, 0 * each, each), recipe)
    examples = mixed.waves[:, :8].argmax(1)
    assert (mixed.waves[:, 8:16] > 0).equal(noise[:, 8:16] > 0) and set(examples[[2, 5]].tolist()) == {2, 5}
    assert examples.tolist() != sorted(examples.tolist()) == list(range(8))
    for labels in (mixed.targets.argmax(1), mixed.embeddings.argmax(1), mixed.weights.long()):
        assert labels.equal(examples)


def test_noise_is_decoded_once_although_the_recordings_are_too_many_to_keep(demo, monkeypatch):
    recipe, read, excerpts = (
        kitlib.get_recipe("demo", soundscape_share=0, backgrounds=0, site_noise=1),
        audio.read_excerpt,
        [],
    )
    dataset = build_dataset(demo, recipe, 0)
    monkeypatch.setattr("kitlib.training.clips.KEEP_FILES", 20)
    monkeypatch.setattr(
        audio, "read_excerpt", lambda path, *rest, **how: excerpts.append(path) or read(path, *rest, **how)
    )
    batch = Loader(dataset, recipe, 0, ClipReader(clip.path for clip in dataset.training_clips)).batch(0)
    assert batch.noise.any() and len(excerpts) == 16 and set(excerpts) <= set(demo.recordings["path"])
