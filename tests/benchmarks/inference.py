"""CPU inference from Ogg files to scores: the kit beside the usual ways. Weights are random, start-up is not timed.

python tests/benchmarks/inference.py [FOLDER_OF_ONE_MINUTE_OGG_FILES]

With PEER in the environment, that script is timed too. Given a folder, it prints JSON whose `tuned` is its seconds per
minute of audio.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kitlib  # isort: skip  (before onnxruntime, whose telemetry it turns off)
import librosa
import numpy as np
import onnxruntime
import soundfile
import timm
import torch
import torchaudio
from timing import medians, synthetic_audio
from torch.utils.flop_counter import FlopCounterMode

from kitlib.base.parallel import for_each_file, usable_cores
from kitlib.competition.editions import Edition
from kitlib.export.to_onnx import export
from kitlib.files.audio import RATE, audio_in, load
from kitlib.inference.blend import Blend, Member
from kitlib.inference.bundle import Bundle, Scorer
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.postprocessing import PostProcessing, Stage

sys.path.append(str(Path(__file__).parents[1]))
import own_models  # noqa: E402

CLASSES = [str(number) for number in range(21)]
FIVE_S = 5 * RATE
CORES = usable_cores()


def kit(name, scratch, members=1, make=None, **overrides):
    """A recipe's model, and the scorer of some such, each with weights of its own."""
    recipe = kitlib.get_recipe(name, **overrides)
    networks = []
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make an export take minutes
    clip = np.random.default_rng(0).normal(0, 0.05, 4 * RATE).astype("f4")
    for _ in range(members):
        model = kitlib.build_model(recipe, len(CLASSES), False, model=make).eval()
        folder = Path(tempfile.mkdtemp(dir=scratch))
        spec = export(model, recipe, CLASSES, folder, clip)
        networks.append([(folder / "model.onnx", spec)])
    torch.set_num_threads(CORES)
    stages = [Stage([1.0] * (count + 1)) for count in range(members)]
    rule = PostProcessing(two_level=name == "vanilla")
    blend = Blend(Edition(), CLASSES, CLASSES, [Member(name, {})] * members, stages, rule)
    return model, Scorer(Bundle(blend, networks))


class AttentionSed(own_models.Sed):
    """As a model of one's own, with the peers' backbone and spectrogram."""

    backbone = "tf_efficientnet_b0"
    spectrogram = {"n_fft": 2048, "hop_length": 512, "n_mels": 128}


def score(scorer, files, members=None):
    by_file = for_each_file(lambda file: scorer(file, members), files, "Scoring")
    return [scorer.blend.answer(scored) for _, scored in by_file]


def networks_alone(scorer, files):
    """What is left of `score` if all that members could share is free: ONNX Runtime on ready spectrograms."""
    features = scorer.members[0][0].spec.features
    samples = load(files[0])[: FIVE_S + features.n_fft - features.hop]
    mel = features(samples)[None]
    feed = {"mel": mel, "median": np.median(mel, axis=2, keepdims=True)}

    def run(file):
        for [network] in scorer.members:
            inputs = {entry.name: feed[entry.name] for entry in network.session.get_inputs()}
            for _ in range(round(soundfile.info(file).duration / 5)):
                network.session.run(["logits"], inputs)

    return lambda: list(for_each_file(run, files, "Scoring"))


class Peers:
    """EfficientNet-B0 on dB mel images of 5 s windows, as public notebooks and top teams run it."""

    def __init__(self, scratch):
        self.network = timm.create_model("tf_efficientnet_b0", in_chans=1, num_classes=len(CLASSES)).eval()
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, n_fft=2048, hop_length=512, n_mels=128)
        path = scratch / "peer.onnx"
        example = torch.zeros(12, 1, 128, 313)
        torch.onnx.export(self.network, (example,), path, dynamo=False, input_names=["in"], dynamic_axes={"in": [0]})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.sessions = [onnxruntime.InferenceSession(path, options) for _ in range(5)]

    def starter(self, files):
        """librosa and eager PyTorch, a window at a time."""
        for file in files:
            samples = librosa.load(file, sr=RATE)[0]
            for start in range(0, len(samples) - FIVE_S + 1, FIVE_S):
                power = librosa.feature.melspectrogram(y=samples[start : start + FIVE_S], sr=RATE, n_mels=128)
                self.network(torch.tensor(librosa.power_to_db(power)[None, None])).sigmoid()

    def tuned(self, files, members=1):
        """One thread prepares the next file's windows with torchaudio while ONNX Runtime scores a batch."""

        def images(file):
            windows = torch.tensor(soundfile.read(file, dtype="float32")[0]).unfold(0, FIVE_S, FIVE_S)
            return self.mel(windows).add_(1e-10).log10_().mul_(10).unsqueeze(1).numpy()

        torch.set_num_threads(1)
        with ThreadPoolExecutor(max_workers=1) as ahead:
            for batch in ahead.map(images, files):
                for session in self.sessions[:members]:
                    session.run(None, {"in": batch})
        torch.set_num_threads(CORES)


def excerpt_by_excerpt(model, files):
    """The two-level rule without a timeline: 30 s excerpts overlapping by half, and 5 s ones."""
    for file in files:
        samples = torch.tensor(soundfile.read(file, dtype="float32")[0])
        species = torch.cat([model(excerpt[None]) for excerpt in samples.unfold(0, 30 * RATE, 15 * RATE)]).amax(0)
        windows = torch.cat([model(excerpt[None]) for excerpt in samples.unfold(0, FIVE_S, FIVE_S)])
        (windows > -1.5).logical_and(species > 0)


def per_minute(contestants, files, repeats=3):
    """Each one's median seconds for a minute of audio."""
    minutes = sum(soundfile.info(file).duration for file in files) / 60
    return {name: seconds / minutes for name, seconds in medians(contestants, repeats).items()}


def report(seconds, pairs):
    for peer, ours in pairs:
        times = f"{seconds[peer]:.3f} against {seconds[ours]:.3f} s per audio minute"
        print(f"{peer} against {ours}: {times}, ratio {seconds[peer] / seconds[ours]:.2f}", flush=True)


def efficientnet(scratch):
    if sys.argv[1:]:
        files = audio_in(sys.argv[1])[: 4 * CORES]
    else:
        files = [synthetic_audio(scratch / f"{seed}.ogg", 1, seed) for seed in range(CORES)] * 4
    peers = Peers(scratch)
    _, five = kit("b0", scratch, members=5)
    _, sed = kit("b0", scratch, make=AttentionSed)
    contestants = {
        "tuned": lambda: peers.tuned(files),
        "kit": lambda: score(five, files, members=1),
        "kit, own SED model": lambda: score(sed, files),
        "tuned, five members": lambda: peers.tuned(files, members=5),
        "kit, five members": lambda: score(five, files),
        "their networks alone": networks_alone(five, files),
    }
    peers.starter(files[:1])
    seconds = per_minute(contestants, files) | per_minute({"starter": lambda: peers.starter(files[:2])}, files[:2])
    report(seconds, [("starter", "kit"), ("tuned", "kit"), ("tuned", "kit, own SED model")])
    report(seconds, [("tuned, five members", ours) for ours in ("kit, five members", "their networks alone")])
    if peer := os.environ.get("PEER"):
        (folder := scratch / "peer").mkdir()
        for number, file in enumerate(files):
            (folder / f"{number}.ogg").symlink_to(file.absolute())
        seconds[peer] = json.loads(subprocess.check_output([sys.executable, peer, folder]))["tuned"]
        report(seconds, [(peer, "kit"), (peer, "kit, own SED model")])


def vanilla(scratch):
    files = [synthetic_audio(scratch / "long.ogg", 10)] * CORES
    model, scorer = kit("vanilla", scratch)
    contestants = {"vanilla by excerpts": lambda: excerpt_by_excerpt(model, files), "kit": lambda: score(scorer, files)}
    report(per_minute(contestants, files, 1), [("vanilla by excerpts", "kit")])


def recipes(scratch):
    minute = np.random.default_rng(0).normal(0, 0.05, 60 * RATE).astype("f4")
    print("The network alone, on one core, per audio minute:")
    for name in ("cpu", "b0", "gpu", "vanilla", "resnet", "cnn14", "resnet38"):
        model, scorer = kit(name, scratch)
        spent = min(compute_timelines(scorer.members[0], [minute])[0].cost_s for _ in range(2))  # the first warms up
        image = model.frontend.mel(torch.tensor(minute)[None])[:, None].to("meta")
        with FlopCounterMode(display=False) as counter:
            model.predictor.to("meta")(image)
        print(f"{name}: {counter.get_total_flops() / 1e9:.1f} GFLOP in {spent:.3f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for part in (efficientnet, vanilla, recipes):
            part(Path(folder))
