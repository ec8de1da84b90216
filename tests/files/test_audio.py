"""Audio as people really have it."""

import io
import os
import select
import socket
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file
from scipy import signal

import kitlib
from kitlib.base.errors import AudioError
from kitlib.competition.demo import call
from kitlib.files import audio
from kitlib.files.audio import RATE
from kitlib.files.ffmpeg import FFmpeg, Source


def noise(seconds, rate=RATE, channels=1):
    """Samples that 16 bits hold exactly."""
    return np.random.default_rng(0).integers(-4000, 4000, (round(seconds * rate), channels)) / np.float32(32768)


def tone(seconds, rate=RATE):
    return 0.3 * np.sin(2 * np.pi * 1000 * np.arange(round(seconds * rate)) / rate)


def encode(samples, container="WAV", rate=RATE, subtype=None, **options):
    samples, content = samples.reshape(len(samples), *samples.shape[1:] or [1]), io.BytesIO()
    with soundfile.SoundFile(content, "w", rate, samples.shape[1], subtype, format=container, **options) as file:
        for start in range(0, len(samples), rate):
            file.write(samples[start : start + rate])
    return content.getvalue()


def encode_by_ffmpeg(samples, container, codec):
    content = io.BytesIO()
    with av.open(content, "w", container) as file:
        stream = file.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1).astype(np.float32), "flt", "mono")
        frame.rate, frame.pts = RATE, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return content.getvalue()


def replaced(content, start, new):
    return content[:start] + new + content[start + len(new) :]


def without_xing(mp3):
    """The Xing packet has the same first two bytes as the one after it."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME") + 36) :]


@pytest.fixture
def save(tmp_path):
    def save(content, name="clip.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def assert_excerpts_are_slices(path, tolerance):
    whole, rng = audio.load(path, mono=False), np.random.default_rng(1)
    assert audio.duration(path) == pytest.approx(len(whole) / RATE, abs=1e-4)
    near_the_end = len(whole) - np.array([-RATE, 0, 100, 3000, 20_000, 60_000])
    for first in [0, 7, *rng.integers(0, len(whole), 5), *near_the_end.clip(min=0)]:
        excerpt = audio.read_excerpt(path, first / RATE, 0.25, mono=False)
        np.testing.assert_allclose(excerpt, whole[first : first + RATE // 4], rtol=0, atol=tolerance)


LOSSLESS = [
    *(("WAV", subtype) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    *((container, "PCM_24") for container in ("FLAC", "WAVEX", "RF64", "AIFF")),
]


@pytest.mark.parametrize(("container", "subtype"), LOSSLESS)
def test_lossless_containers_give_the_same_samples(save, container, subtype):
    path = save(encode(noise(0.5), container, subtype=subtype))
    np.testing.assert_array_equal(audio.load(path), noise(0.5)[:, 0])


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000, 96_000, 250_000, 384_000])
def test_any_rate_keeps_pitch_level_and_time(save, rate):
    samples = audio.load(save(encode(tone(1, rate), rate=rate)))
    assert samples.dtype == np.float32 and len(samples) == RATE
    np.testing.assert_allclose(samples[2000:-2000], tone(1)[2000:-2000], atol=1e-3)


def test_ultrasound_does_not_fold_down(save):
    bat = 0.5 * np.sin(2 * np.pi * 40_000 * np.arange(384_000) / 384_000)
    assert np.abs(audio.load(save(encode(bat, rate=384_000)))[2000:-2000]).max() < 1e-3


@pytest.mark.parametrize("channels", [2, 4, 6])
def test_channels_are_averaged(save, channels):
    samples = noise(0.2, channels=channels)
    np.testing.assert_allclose(audio.load(save(encode(samples))), samples.mean(axis=1), atol=1e-7)


@pytest.mark.parametrize("gain", [1, 0.99])
def test_channels_that_cancel_give_the_louder_one(save, gain):
    path = save(encode(noise(1) * [-gain, 1], subtype="FLOAT"))
    for samples in (audio.load(path), audio.read_excerpt(path, 0, 1)):
        np.testing.assert_array_equal(np.abs(samples), np.abs(noise(1)[:, 0]))


@pytest.mark.parametrize(
    ("name", "container", "codec", "tolerance"),
    [
        ("a.M4A", "ipod", "aac", 0.03),
        ("a.mp4", "mp4", "alac", 1e-4),
        ("a.3gp", "3gp", "aac", 0.03),
        ("a.wv", "wv", "wavpack", 0.01),
        ("a.wave", "wav", "pcm_s16le", 1e-4),
        ("a.w64", "w64", "pcm_u8", 0.01),
        ("a.caf", "caf", "pcm_f32le", 1e-6),
    ],
)
def test_what_phones_and_editors_write_is_found_and_read(save, tmp_path, name, container, codec, tolerance):
    path = save(encode_by_ffmpeg(tone(3), container, codec), name)
    assert audio.audio_in(tmp_path) == [path] and audio.duration(path) == pytest.approx(3, abs=0.04)
    np.testing.assert_allclose(audio.load(path)[2000:90_000], tone(3)[2000:90_000], atol=tolerance)
    np.testing.assert_allclose(audio.read_excerpt(path, 1.50025, 1), tone(3)[48_008:80_008], atol=tolerance)


@pytest.mark.parametrize(
    ("container", "rate", "options", "tolerance"),
    [
        ("WAV", RATE, {}, 0),
        ("FLAC", RATE, {}, 0),
        ("OGG", RATE, {}, 0),
        ("MP3", RATE, {}, 1e-6),
        ("WAV", 44_100, {}, 1e-5),
        ("WAV", 8000, {}, 1e-5),
        ("OGG", 48_000, {}, 1e-5),
        ("OGG", 48_000, {"subtype": "OPUS"}, 1e-5),
        ("MP3", 44_100, {"bitrate_mode": "VARIABLE", "compression_level": 0.5}, 1e-5),
        ("MP3", 22_050, {"bitrate_mode": "CONSTANT", "compression_level": 0.9}, 1e-5),
    ],
)
def test_an_excerpt_is_a_slice_of_the_whole(save, container, rate, options, tolerance):
    sweep = 0.3 * signal.chirp(np.arange(11 * rate) / rate, 200, 11, 3000)[:, None]
    assert_excerpts_are_slices(save(encode(sweep + noise(11, rate) / 50, container, rate, **options)), tolerance)


def test_real_files_as_uploaded(real_data):
    paths = audio.find_audio(real_data / "originals")
    assert len(paths) == 11
    for path in paths:
        assert_excerpts_are_slices(path, 1e-4)
        plain, rate = soundfile.read(path)
        assert audio.duration(path) == pytest.approx(len(plain) / rate, abs=0.03)
    assert audio.duration(real_data / "originals" / "XC698517.mp3") == pytest.approx(11.3, abs=0.1)
    for path in audio.audio_in(real_data / "mini-2026" / "train_audio")[:3]:
        assert_excerpts_are_slices(path, 0)


@pytest.mark.parametrize("size", [0, 1000, 10**7, 0xFFFFFFFF])
@pytest.mark.parametrize("riff_too", [False, True])
def test_a_wav_with_a_wrong_data_size_is_read_whole(save, size, riff_too):
    content = replaced(encode(noise(2)), 40, size.to_bytes(4, "little"))
    path = save(replaced(content, 4, min(size + 36, 0xFFFFFFFF).to_bytes(4, "little")) if riff_too else content)
    np.testing.assert_array_equal(audio.load(path), noise(2)[:, 0])
    assert_excerpts_are_slices(path, 0)


@pytest.mark.parametrize("magic", [b"RF64", b"BW64"])
@pytest.mark.parametrize("stated", [0, RATE // 2, 2 * RATE])
def test_a_64_bit_wav_is_read_whole_whatever_it_states(save, magic, stated):
    plain, unknown = encode(noise(2)), b"\xff" * 4
    sizes = b"ds64" + struct.pack("<IQQQI", 28, 72 + 2 * stated, 2 * stated, stated, 0)
    path = save(magic + unknown + b"WAVE" + sizes + plain[12:40] + unknown + plain[44:])
    np.testing.assert_array_equal(audio.load(path), noise(2)[:, 0])
    assert_excerpts_are_slices(path, 0)


@pytest.mark.parametrize("seconds", [0.05, 1])
def test_a_tag_after_a_flac_is_not_audio(save, seconds):
    path = save(encode(noise(seconds), "FLAC") + b"TAG" + b"x" * 125)
    np.testing.assert_array_equal(audio.load(path), noise(seconds)[:, 0])


def test_what_follows_a_hole_in_a_flac_keeps_its_time(save):
    samples = audio.load(save(replaced(encode(noise(3), "FLAC"), 60_000, bytes(4096))))
    lost = samples != noise(3)[:, 0]
    assert 0.05 < lost.sum() / RATE < 0.5 and not lost[-RATE:].any()


@pytest.mark.parametrize("filling", [bytes(3000), b"\xff" * 3000, np.random.default_rng(0).bytes(3000)], ids=range(3))
def test_an_mp3_goes_on_after_a_gap(save, filling):
    content = encode(np.r_[np.zeros(3 * RATE), tone(1)], "MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    samples = audio.load(save(replaced(content, len(content) // 3, filling), "clip.mp3"))
    assert len(samples) / RATE == pytest.approx(4, abs=0.3)
    assert samples[-RATE // 2 : -RATE // 4].std() == pytest.approx(tone(1).std(), rel=0.1)


@pytest.mark.parametrize("tail", [b"guan\x10\0\0\0" + b"GUANO|Version: 1", b"TAG" + b"x" * 125])
def test_metadata_after_a_wav_is_not_audio(save, tail):
    assert len(audio.load(save(encode(noise(1)) + tail))) == RATE


def test_a_tag_need_not_be_utf_8(save):
    title = b"LIST\x12\0\0\0INFOINAM\6\0\0\0M\xe9sa\xff\0"
    path = save(encode(noise(1)) + title)
    assert FFmpeg(Source(path, None, False)).frames == RATE


@pytest.mark.parametrize("stated", [0, 100, 2 * RATE - 1, 100 * RATE, 2**32 - 1])
def test_a_flac_with_a_wrong_or_unknown_length_is_read_whole(save, stated):
    path = save(replaced(encode(noise(2), "FLAC"), 22, stated.to_bytes(4)), "clip.flac")
    np.testing.assert_array_equal(audio.load(path), noise(2)[:, 0])
    assert_excerpts_are_slices(path, 0)


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("loud_first", [True, False])
def test_a_variable_mp3_without_a_xing_packet_is_read_whole(save, rate, loud_first):
    loud = noise(5, rate)[:, 0]
    samples = np.r_[loud[:rate], tone(5, rate)] if loud_first else np.r_[np.zeros(rate), loud]
    content = encode(samples, "MP3", rate, bitrate_mode="VARIABLE", compression_level=0.3)
    tag = b"ID3\4\0\0\0\0\1\0" + b"\xff\xfb\x90\0" * 32
    honest, path = audio.load(save(content, "honest.mp3")), save(tag + without_xing(content), "clip.mp3")
    guess = soundfile.info(path).duration
    assert guess < 5 if loud_first else guess > 7
    assert 6 <= audio.duration(path) < 6.15
    delay = signal.correlate(audio.load(path), honest, "valid").argmax()
    np.testing.assert_allclose(audio.load(path)[delay:][RATE : 6 * RATE].std(), honest[RATE:].std(), rtol=1e-2)
    assert_excerpts_are_slices(path, 1e-5)


def test_mp3s_that_were_joined_or_cut(save):
    content = encode(noise(2), "MP3")
    assert len(audio.load(save(content * 2, "joined.mp3"))) / RATE == pytest.approx(4.07, abs=0.07)
    cut = save(content[: len(content) // 2], "cut.mp3")
    assert audio.duration(cut) == len(audio.load(cut)) / RATE == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("container", ["OGG", "WAV", "FLAC", "RF64"])
def test_a_truncated_file_gives_what_is_there(save, container):
    content = encode(noise(6), container)
    whole, path = audio.load(save(content, "whole")), save(content[: len(content) * 2 // 3], "cut")
    assert 3.4 < audio.duration(path) <= 4
    np.testing.assert_array_equal(audio.load(path), whole[: round(audio.duration(path) * RATE)])
    assert_excerpts_are_slices(path, 0)


def test_a_file_that_grew_is_looked_at_again(save):
    content = replaced(encode(noise(2), "FLAC"), 22, bytes(4))
    assert audio.duration(save(replaced(encode(noise(1), "FLAC"), 22, bytes(4)))) == 1
    assert audio.duration(save(content)) == 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "not readable"),
        (lambda: b"<html>Not found</html>" * 20, "not readable"),
        (lambda: encode(noise(0)), "no samples"),
        (lambda: replaced(encode(noise(6), "FLAC"), 50_000, bytes(120_000)), "damaged"),
        (lambda: replaced(encode_by_ffmpeg(noise(12), "wv", "wavpack"), 50_000, bytes(90_000)), "not readable"),
        (lambda: replaced(encode(noise(6), "OGG"), 20_000, bytes(100)), "damaged"),
        (lambda: encode(noise(1), "OGG") + encode(noise(1), "OGG"), "chains several"),
        (lambda: encode(noise(1), "MP3") + encode(noise(1), "MP3", 44_100), "rate changes"),
        (lambda: encode(noise(1), rate=1000), "1000 Hz is outside"),
        (lambda: encode(noise(0.01, channels=65)), "65 channels"),
    ],
)
def test_what_cannot_be_read_whole_is_refused_with_its_cause(save, make, cause):
    with pytest.raises(AudioError, match=f"clip.wav: .*{cause}"):
        audio.load(save(make()))


def test_a_wav_may_outgrow_its_header_but_not_48_hours(save):
    path = save(replaced(encode(noise(0.1)), 40, bytes(4)))
    os.truncate(path, 44 + 2 * RATE * 86_400)  # sparse: its 5.5 GB take no space
    assert audio.duration(path) == 86_400
    os.truncate(path, 44 + 2 * RATE * 49 * 3600)
    with pytest.raises(AudioError, match="48 hours"):
        audio.duration(path)


def test_finding_files(save, tmp_path):
    wanted = [save(encode(noise(0.1)), name) for name in ("A.WAV", "really a wav.mp3", "森/Grünfink é.wav")]
    for name in ("._A.WAV", "notes.txt", ".Trashes/old.wav"):
        save(b"\0\5\26\7", name)
    (tmp_path / "森" / "circle").symlink_to(tmp_path)
    assert audio.find_audio([tmp_path, wanted[0], tmp_path / "._A.WAV"]) == wanted
    assert [len(audio.load(path)) for path in wanted] == [RATE // 10] * 3


@pytest.mark.parametrize("container", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_macos_companion_does_not_disturb_its_file(save, container):
    save(b"\0\5\26\7".ljust(4096, b"\0"), f"._clip.{container}")
    assert len(audio.load(save(encode(noise(1), container), f"clip.{container}"))) == RATE


def test_a_competitions_files_are_read_without_ffmpeg(save):
    paths = [save(encode(noise(1), container), container) for container in ("OGG", "WAV")]
    code = "import sys; from kitlib.files import audio; [*map(audio.load, sys.argv[1:])]; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


@pytest.mark.parametrize(("seconds", "channels"), [(0.01, 1), (2, 1), (2.7, 1), (2.7, 2)])
@pytest.mark.parametrize("name", ["a, b:c='d'[é].ogg", os.fsdecode(b"caf\xe9.ogg")], ids=["odd", "not UTF-8"])
def test_both_vorbis_decoders_give_the_same_samples(save, monkeypatch, seconds, channels, name):
    monkeypatch.setattr(audio, "_VORBIS_BLOCK_SAMPLES", RATE)
    path = save(encode(noise(seconds, channels=channels), "OGG"), name)
    blocks = list(audio.stream(path, 16_000, mono=False, vorbis_by_ffmpeg=True))
    np.testing.assert_allclose(np.concatenate(blocks), audio.load(path, 16_000, mono=False), atol=1e-6)


def test_both_vorbis_decoders_notice_a_damaged_page(save):
    with pytest.raises(AudioError, match="clip.wav: .*damaged"):
        list(audio.stream(save(replaced(encode(noise(6), "OGG"), 20_000, bytes(100))), vorbis_by_ffmpeg=True))


def test_a_playlist_leads_to_no_address(save):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        with pytest.raises(AudioError, match="not readable"):
            audio.load(
                save(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n".encode(), "a.m3u8")
            )
        assert not select.select([server], [], [], 0)[0]


def test_silence(save):
    late = np.r_[np.zeros(3 * RATE), tone(0.1)]
    forms = [late, late / 10_000, late * np.nan]
    assert [audio.is_silent(save(encode(form, subtype="FLOAT"))) for form in forms] == [False, True, True]


def test_finding_no_audio_is_an_error(save, tmp_path):
    save(b"\0\5\26\7", "._a.wav")
    for place in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(kitlib.KitError, match="No audio"):
            audio.find_audio(place)


def scores_by_name(trained, folder):
    table = kitlib.predict(trained / "bundle", folder)
    return {file.rpartition("/")[2]: rows.iloc[:, 3:].to_numpy() for file, rows in table.groupby("file")}, table.attrs


def test_the_same_sound_gives_the_same_scores(save, tmp_path, trained):
    samples, song = noise(6, 44_100) / 8, call("risfin", np.random.default_rng(0))
    samples[: len(song), 0] += 0.3 * song
    samples = (samples * 32768).round() / 32768
    for container, subtype in LOSSLESS:
        save(encode(samples, container, 44_100, subtype), f"{container} {subtype}.wav")
    save(encode(samples.repeat(2, axis=1), rate=44_100), "stereo.mp3")
    first, *others = scores_by_name(trained, tmp_path)[0].values()
    assert len(others) == len(LOSSLESS) and np.ptp(first) > 0
    for scores in others:
        np.testing.assert_array_equal(scores, first)


def test_odd_files_get_finite_scores_and_a_bad_one_costs_only_itself(save, tmp_path, trained):
    holed = noise(1)
    holed[[5, 900, 7000], 0] = 0
    save(encode(holed, subtype="FLOAT"), "zeroed.wav")
    holed[[5, 900, 7000], 0] = np.nan, np.inf, -np.inf
    save(encode(holed, subtype="FLOAT"), "nan.wav")
    for name, samples in {"one sample": noise(1 / RATE), "blip": noise(0.05), "silence": np.zeros(RATE)}.items():
        save(encode(samples), f"{name}.wav")
    save(encode(noise(1) * 1e30, subtype="FLOAT"), "huge.wav")
    bad = save(b"not audio", "bad.ogg")
    scores, notes = scores_by_name(trained, tmp_path)
    assert len(scores) == 6 and all(len(rows) == 1 and np.isfinite(rows).all() for rows in scores.values())
    np.testing.assert_array_equal(scores["nan.wav"], scores["zeroed.wav"])
    assert list(notes["failures"]) == [str(bad)] and "not readable" in notes["failures"][str(bad)]


def test_a_folder_per_species_of_odd_files_is_enough_to_train(save, tmp_path):
    holed = noise(2)
    holed[::50] = np.nan
    for species in ("0123", "Grünfink ♂"):
        save(encode(holed, subtype="FLOAT"), f"{species}/{species} nan.WAV")
        save(encode(noise(0.02, 96_000, 2), "FLAC", 96_000), f"{species}/{species} blip.flac")
        save(encode(noise(2), "MP3"), f"{species}/{species}.mp3")
        save(b"\0\5\26\7", f"{species}/._{species}.mp3")
    save(b"not audio", "0123/bad.ogg")
    competition = kitlib.read_competition(tmp_path)
    assert competition.classes == ["0123", "Grünfink ♂"] and len(competition.recordings) == 7
    recipe = kitlib.get_recipe("demo", steps=3, batch_size=8)
    run = kitlib.train(competition, recipe, tmp_path.with_name(f"{tmp_path.name}-run"), fold="all")
    assert all(np.isfinite(weights).all() for weights in load_file(run.folder / "model.safetensors").values())
    assert [name.rpartition("/")[2] for name in run.info["unreadable"]] == ["bad.ogg"]
