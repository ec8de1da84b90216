"""The presence model's speed, and its AUROC on recorders that it never saw.

python tests/benchmarks/presence.py [FOLDER_OF_AUDIO]
    The features against a per-clip librosa loop. Both sides compute the same 24 features of the same clips, in one
    process with the same cores, without a cache. With no folder, the audio is generated: 100 WAV files of 10 s at
    44.1 kHz, the form of freefield1010.
    Then the audio work of 02_presence against one plain read of each recording, at 1/250 of a full edition.

python tests/benchmarks/presence.py --sets SET... --competition FOLDER --truth CSV --work FOLDER [--embeddings RUN]
    Trains on the labelled sets and the competition's focal recordings, and scores that competition's test
    soundscapes, each of which is one clip. The truth has `row_id` (`<file>_5`) and `hasbird`.
"""

import argparse
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import soundfile
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits
from timing import medians, synthetic_audio

import kitlib
from kitlib.base.parallel import usable_cores
from kitlib.files import audio
from kitlib.presence.clips import Extractor
from kitlib.presence.features import ClipFeatures
from kitlib.presence.labels import strong_labels
from kitlib.presence.model import WHOLE_FILE_S, Classifier, PresenceModel
from kitlib.presence.settings import Settings
from kitlib.presence.sources import make_synthetic_sets, read_labelled
from kitlib.presence.study import Study, gather_clips

FEATURES = ClipFeatures()
ROUNDS = 3
MOST_FILES = 100
RATE = FEATURES.rate
SIZE = 5 * RATE
SCALE = 250
RECORDINGS = 35_549 // SCALE  # of BirdCLEF+ 2026, whose mean length is 35 s


def librosa_clips(path):
    samples = librosa.load(path, sr=RATE)[0]
    clips = [samples[start : start + SIZE] for start in range(0, len(samples), SIZE)]
    return [librosa.util.fix_length(clip, size=SIZE) for clip in clips if len(clip) > 2 * RATE] or [samples]


def librosa_features(clip):
    power = np.abs(librosa.stft(clip, n_fft=2048, hop_length=512)) ** 2  # one STFT serves both kinds of feature
    below = np.sqrt(power.mean(axis=1)).cumsum()
    hertz = np.searchsorted(below, below[-1] * np.array(FEATURES.percentiles) / 100) * RATE / 2048
    mfcc = librosa.feature.mfcc(S=librosa.power_to_db(librosa.feature.melspectrogram(S=power, sr=RATE)), n_mfcc=13)
    crossed, size = librosa.zero_crossings(clip, threshold=0.02, pad=False), min(RATE, len(clip))
    rates = crossed[: len(clip) // size * size].reshape(-1, size)[:, 1:].sum(axis=1) / size
    return [*hertz, *mfcc.mean(axis=1), rates.mean(), rates.std(), rates.min(), rates.max(), crossed.mean()]


def librosa_file(path):
    return [librosa_features(clip) for clip in librosa_clips(path)]


def librosa_threads(paths):
    with threadpool_limits(1, "blas"):
        return Parallel(usable_cores(), prefer="threads")(delayed(librosa_file)(path) for path in paths)


def compare(title, contenders):
    """Print the median of interleaved rounds, after one to warm up. The first contender is the kit."""
    medians(contenders, 1)
    seconds = medians(contenders, ROUNDS)
    print(title)
    for name, median in seconds.items():
        print(f"  {name:32}{median:7.3f} s  {median / seconds['kitlib']:5.2f} times kitlib's")


def white_noise(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(MOST_FILES):
        soundfile.write(folder / f"{number}.wav", rng.normal(0, 0.05, 441_000), 44_100)
    return folder


def speed(folder):
    paths = audio.find_audio(folder)[:MOST_FILES]
    clips = [clip for path in paths for clip in librosa_clips(path)]
    ours, theirs = Extractor()(paths)[FEATURES.columns].to_numpy(), np.array([librosa_features(clip) for clip in clips])
    print(f"{len(paths)} files, {len(clips)} clips, {usable_cores()} cores; medians of {ROUNDS} rounds")
    print(f"Largest difference in MFCCs and crossing rates: {np.abs(ours - theirs)[:, 6:].max():.2g}")
    from_files = {
        "kitlib": lambda: Extractor()(paths),
        "librosa loop": lambda: [librosa_file(path) for path in paths],
        "librosa loop, a thread per core": lambda: librosa_threads(paths),
    }
    compare("From files, with decoding and resampling", from_files)
    decoded = {
        "kitlib": lambda: [FEATURES(clip[None]) for clip in clips],
        "librosa loop": lambda: [librosa_features(clip) for clip in clips],
    }
    with threadpool_limits(1):
        compare("From decoded clips, on one core", decoded)


def cpu_seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def notebook_audio(scratch, sources):
    """The clips for the fits, with their copies, and then the strong labels, on links to the `sources`."""
    for number, source in zip(range(RECORDINGS), itertools.cycle(sources)):
        link = scratch / f"recordings/species{number % 2}/XC{number}{source.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.absolute())
    competition = kitlib.read_competition(scratch / "recordings")
    labelled = read_labelled([make_synthetic_sets(scratch / "sets")])[:2]
    # Recordings and clips are capped alike, so the same share of the recordings has a clip with copies.
    settings = Settings(max_clips=Settings.max_clips // SCALE)
    study = Study(gather_clips(labelled, [], settings), settings)
    model = PresenceModel({"first": Classifier.of(study.final[0].classifier, ())}, "first", FEATURES)

    def notebook():
        work = tempfile.mkdtemp(dir=scratch)
        gather_clips(labelled, [competition], settings, work)
        strong_labels(model, competition, work)

    paths = competition.recordings["path"]
    ours = cpu_seconds(notebook)
    plain = cpu_seconds(lambda: [len(soundfile.read(path, dtype="float32")[0]) for path in paths])
    print(f"02_presence on {len(paths)} recordings: {ours:.2f} CPU s, or {ours / plain:.2f} plain reads of each")


def unseen_recorders(sets, competition, truth, work, settings):
    competition = kitlib.read_competition(competition)
    study = Study(gather_clips(read_labelled(sets), [competition], settings, work), settings)
    model, table = study.model(), study.ranking().to_frame()
    paths = audio.find_audio(competition.folder / competition.edition.test_dir)
    clips = Extractor(model.features, WHOLE_FILE_S)(paths, work)
    hasbird = pd.read_csv(truth, index_col="row_id")["hasbird"][[f"{Path(path).stem}_5" for path in clips["path"]]]
    for name in table.index:
        probabilities = dataclasses.replace(model, keep=name).predict_clips(clips)
        table.loc[name, "AUROC on unseen recorders"] = roc_auc_score(hasbird, probabilities)
        table.loc[name, "bird-free clips above 0.5"] = np.mean(probabilities[hasbird == 0] > 0.5)
    print(f"{len(hasbird)} clips, {hasbird.sum()} with a bird. The kept iterate is {model.keep}.")
    print(table.round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audio", nargs="?")
    parser.add_argument("--sets", nargs="+")
    for option in ("--competition", "--truth", "--work", "--embeddings"):
        parser.add_argument(option, default="")
    parser.add_argument("--max-clips", default=Settings.max_clips)
    given = parser.parse_args()
    if given.sets:
        settings = Settings(embeddings=given.embeddings, max_clips=given.max_clips)
        unseen_recorders(given.sets, given.competition, given.truth, given.work, settings)
    else:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            speed(given.audio or white_noise(scratch / "noise"))
            recordings = audio.find_audio(given.audio) if given.audio else [synthetic_audio(scratch / "a.ogg", 35 / 60)]
            notebook_audio(scratch, recordings)
