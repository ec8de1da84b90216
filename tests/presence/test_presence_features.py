import os
import shutil

import librosa
import numpy as np
import pytest
import soundfile

from kitlib import KitError
from kitlib.files import audio
from kitlib.presence.clips import Extractor, clip_starts, noisy_copy
from kitlib.presence.features import ClipFeatures

RATE = 16_000
NAMES = ClipFeatures().columns


def noise(seconds, rate=RATE, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, int(seconds * rate)).astype(np.float32)


def tone(hertz, seconds, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def write(path, samples, rate=RATE):
    soundfile.write(path, samples, rate, "FLOAT")
    return path


@pytest.mark.parametrize(("rate", "seconds"), [(16_000, 5), (16_000, 0.4), (32_000, 2.7)])
def test_mfccs_and_crossings_agree_with_librosa(rate, seconds):
    ramp = np.linspace(-1, 1, int(seconds * rate)).clip(0)  # half is silent, and so below the 80 dB floor
    clips = np.stack([noise(seconds, rate) * ramp, tone(900, seconds, rate) + noise(seconds, rate)], dtype=np.float32)
    for clip, found in zip(clips, ClipFeatures(rate)(clips)):
        mfcc = librosa.feature.mfcc(y=clip, sr=rate, n_mfcc=13, n_fft=2048, hop_length=512).mean(axis=1)
        np.testing.assert_allclose(found[6:19], mfcc, atol=2e-3, rtol=1e-5)
        rates, whole = (
            librosa.feature.zero_crossing_rate(clip, frame_length=size, hop_length=size, center=False, threshold=0.02)
            for size in (min(rate, len(clip)), len(clip))
        )
        expected = [rates.mean(), rates.std(), rates.min(), rates.max(), whole.item()]
        np.testing.assert_allclose(found[19:], expected, atol=1e-7)


def test_percentiles_of_known_spectra():
    white, pair = ClipFeatures()(np.stack([noise(5), 0.6 * tone(1000, 5) + 0.4 * tone(3000, 5)]))[:, :6]
    np.testing.assert_allclose(white, [400, 2000, 4000, 6000, 7200, 7600], atol=40)
    np.testing.assert_allclose(pair[1:4], [1000, 1000, 3000], atol=25)


@pytest.mark.parametrize(
    ("samples", "rate"),
    [
        (np.zeros(5 * RATE), RATE),
        (noise(0.2), RATE),
        (np.full(1, 0.5), RATE),
        (np.stack([noise(1, 44_100), noise(1, 44_100, 1)], axis=1), 44_100),
        (noise(3, 8000), 8000),
        (np.r_[noise(1), np.nan, 1e30], RATE),
    ],
)
def test_odd_audio_gives_finite_features(tmp_path, samples, rate):
    table = Extractor(copies=8)([write(tmp_path / "odd.wav", samples, rate)])
    assert table[NAMES].shape == (9, 24)
    assert np.isfinite(table[NAMES]).all(axis=None)


@pytest.mark.parametrize(
    ("seconds", "whole_s", "ends"),
    [
        (12, 0, [5, 10]),
        (12.5, 0, [5, 10, 12.5]),
        (1.5, 0, [1.5]),
        (12, 15, [12]),
        (16, 15, [5, 10, 15]),
        (70, 80, [70]),
    ],
)
def test_cutting(tmp_path, seconds, whole_s, ends):
    table = Extractor(whole_s=whole_s)([write(tmp_path / "a.wav", noise(seconds))])
    assert list(table["end"]) == ends
    assert list(table["start"]) == [0, *ends[:-1]]
    assert set(table["duration"]) == {seconds}


@pytest.mark.parametrize("seconds", [0.5, 2, 2.1, 5, 7, 7.1, 10])
def test_the_header_tells_where_the_clips_start(tmp_path, seconds):
    paths = [str(write(tmp_path / "a.wav", noise(seconds)))]
    assert list(clip_starts(paths)["start"]) == list(Extractor()(paths)["start"])


@pytest.mark.parametrize(("seconds", "clips"), [(18, 4), (61, 12), (66, 13), (128, 26)])
def test_clips_are_cut_across_decoded_blocks_and_the_last_is_padded(tmp_path, monkeypatch, seconds, clips):
    monkeypatch.setattr(audio, "_BLOCK_SAMPLES", 70_001)
    samples = noise(seconds) * np.linspace(0, 2, seconds * RATE, dtype=np.float32)
    expected = ClipFeatures()(np.pad(samples, (0, 2 * RATE))[: clips * 5 * RATE].reshape(clips, -1))
    table = Extractor()([write(tmp_path / "a.wav", samples)])
    np.testing.assert_allclose(table[NAMES], expected, atol=1e-4)
    assert list(table["start"]) == list(range(0, 5 * clips, 5))
    assert set(table["duration"]) == {seconds}


def test_noise_has_the_cards_levels_and_colours():
    rng, clip = np.random.default_rng(0), tone(1000, 0.5).astype(np.float32)
    on_silence = np.array([noisy_copy(0 * clip, rng).std() for _ in range(90)])
    assert 20 < (on_silence > 0).sum() < 40
    assert 0.00095 < on_silence[on_silence > 0].min() < on_silence.max() < 0.0155
    added = np.stack([noisy_copy(100 * clip, rng) - 100 * clip for _ in range(90)])
    added = added[added.std(axis=1) > 0.1]  # the kinds that follow the clip's level
    snr = 10 * np.log10(np.mean((100 * clip) ** 2) / np.mean(added**2, axis=1))
    assert 4.99 < snr.min() < 10 and 35 < snr.max() < 40.01
    median_hz = ClipFeatures()(added)[:, 2]
    assert median_hz.min() < 2500 and median_hz.max() > 5000


def test_copies_depend_on_the_seed_but_not_on_the_folder_or_other_clips(tmp_path):
    path = write(tmp_path / "a.wav", noise(10))
    (tmp_path / "moved").mkdir()
    moved = str(shutil.copy(path, tmp_path / "moved"))
    table = Extractor(copies=2)([path])[NAMES]
    np.testing.assert_allclose(Extractor(copies=2)([moved], starts={moved: [5]})[NAMES], table[3:], atol=1e-4)
    assert not np.allclose(Extractor(copies=2, seed=1)([path])[NAMES], table)


def test_the_cache_spares_decoding_until_the_file_or_the_settings_change(tmp_path, monkeypatch):
    path, cache, decoded, stream = write(tmp_path / "a.wav", noise(3)), tmp_path / "work", [], audio.stream
    monkeypatch.setattr(audio, "stream", lambda *args, **options: decoded.append(args) or stream(*args, **options))
    first = Extractor()([path], cache)
    assert Extractor()([path], cache).equals(first) and len(decoded) == 1
    assert not Extractor(ClipFeatures(8000))([path], cache).equals(first)
    os.utime(write(path, noise(3, seed=1)), (1, 1))
    assert not Extractor()([path], cache).equals(first)
    (cache / "cache/presence.sqlite").write_text("not a database, but long enough to be taken for one")
    with pytest.raises(KitError, match="presence.sqlite is damaged.*Delete it"):
        Extractor()([path], cache)
