"""What the front end and each augmentation do to a clip."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kitlib.base.errors import KitError
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.models.build import build_model
from kitlib.models.frontend import FrontEnd
from kitlib.models.model import Model
from kitlib.plots.canvas import canvas, text
from kitlib.plots.sound import draw_bands, draw_spectrogram, player
from kitlib.recipes import Recipe
from kitlib.training import augment

CLIP_S = 5
# The front end's augmentations, at strengths that are easy to see.
_SPECTRAL = {"pitch_shift": 0.15, "magnitude_warp": 0.5, "damping": 1.0, "time_mask": 0.2, "band_mask": 0.2}
_DRAWS = 8
_SHOWN = (0.01, 0.999)  # the quantiles that a colour scale spans


def loudest_clip(path: StrPath) -> np.ndarray:
    """The loudest 5 s in a file's first minute, looped if it is shorter."""
    samples = audio.read_excerpt(path, 0, 60)
    length = CLIP_S * audio.RATE
    starts = range(0, max(1, len(samples) - length + 1), audio.RATE // 2)
    return audio.loop(max((samples[start : start + length] for start in starts), key=np.std), length)


def example_clips(competition: Competition, files: pd.DataFrame, example: str = "") -> dict[str, np.ndarray]:
    """Clips of two well-rated recordings of different classes, by title. The first is of the class or file `example`.

    `files` is from `scan_files`. Without audio there are none.
    """
    recordings = competition.recordings[competition.recordings["path"].isin(files["path"][files["seconds"] > 0])]
    wanted = (recordings[["primary_label", "filename", "id"]] == example).any(axis=1)
    if example and not wanted.any():
        raise KitError(f"The example {example!r} is not the class, file name or id of a readable recording.")
    silent = recordings["path"].isin(files["path"][files["problem"] == "silent file"])
    ranked = recordings.assign(wanted=wanted, audible=~silent).sort_values(
        ["wanted", "audible", "rating"], ascending=False
    )
    chosen = ranked.drop_duplicates("primary_label")[:2]
    names = competition.taxonomy["common_name"]
    return {
        f"{names[row.primary_label]} ({', '.join(filter(None, [row.id, row.author]))})": loudest_clip(row.path)
        for row in chosen.itertuples()
    }


def _panel(
    axes: Axes, image: torch.Tensor, recipe: Recipe, title: str, limits: Sequence[float], cmap: str = "magma"
) -> None:
    draw_bands(axes, image.numpy(), recipe.spectrogram, limits, cmap=cmap)
    axes.set(title=title, xlabel="seconds")
    axes.label_outer()


def _parts(recipe: Recipe, **overrides: float) -> tuple[FrontEnd, torch.nn.Module]:
    """An untrained front end and its masking, with no augmentation but those given."""
    settings = dict.fromkeys(_SPECTRAL, 0.0) | overrides
    plain = recipe.replace(excerpt_s=CLIP_S, **settings)
    model = build_model(plain, 1, predictor=lambda bands, outputs: torch.nn.Conv2d(1, outputs, 1))
    assert isinstance(model, Model)
    return model.frontend, model.masking


@torch.no_grad()
def front_end_stages(clip: np.ndarray, recipe: Recipe, title: str) -> Figure:
    """The clip after each stage. The bands are standardised by this clip, and in training by all the data."""
    frontend, _ = _parts(recipe)
    mel = frontend.mel(torch.tensor(clip)[None])
    images = {
        "1. Mel magnitudes": mel,
        f"2. Compressed ({recipe.compression})": frontend.compress(mel, frontend.a),
        f"3. Median subtracted ({recipe.median})": frontend.denoise(mel),
        "4. Each band standardised": frontend(mel),
    }
    figure, panels = canvas(2, 2, (11, 4.5), sharex=True, sharey=True)
    for axes, (name, (image,)) in zip(panels.flat, images.items()):
        _panel(axes, image, recipe, name, np.quantile(image, _SHOWN).tolist())
    figure.suptitle(text(title))
    return figure


@torch.no_grad()
def spectral_augmentations(clip: np.ndarray, recipe: Recipe, title: str) -> Figure:
    """The compressed spectrogram under each augmentation alone (the strongest of a few draws), and what changed."""
    recipe = recipe.replace(median="off", compression_a=recipe.compression_a or -0.5)  # 0 cannot be warped

    def draws(**setting: float) -> torch.Tensor:
        frontend, masking = _parts(recipe, **setting)
        torch.manual_seed(0)
        return masking(frontend.denoise(frontend.mel(torch.tensor(clip).expand(_DRAWS, -1)))[:, None])[:, 0]

    plain = draws()[0]
    limits = np.quantile(plain, _SHOWN).tolist()
    figure, panels = canvas(1 + len(_SPECTRAL), 2, (11, 10), sharex=True, sharey=True)
    _panel(panels[0, 0], plain, recipe, "None", limits)
    panels[0, 1].remove()
    for (left, right), (name, value) in zip(panels[1:], _SPECTRAL.items()):
        change = max(draws(**{name: value}) - plain, key=torch.norm)
        _panel(left, plain + change, recipe, f"{name} = {value}", limits)
        # On a scale of its own: beside a call's 60 dB, the 6 dB of damping cannot be seen.
        most = max(float(change.abs().quantile(0.98)), 1e-6)
        _panel(
            right, change, recipe, f"The change, from {-most:.2g} (blue) to {most:+.2g} (red)", (-most, most), "RdBu_r"
        )
    figure.suptitle(text(title))
    return figure


def show_mixes(clips: dict[str, np.ndarray], noise_dir: StrPath | None = None) -> None:
    """Display the first clip alone, mixed with the last, and in noise (white without a folder), each with a player."""
    torch.manual_seed(0)
    titles = list(clips)
    waves = augment.equal_level(torch.tensor(np.stack(list(clips.values()))))
    noise = torch.tensor(loudest_clip(audio.find_audio(noise_dir)[0])) if noise_dir else torch.randn(waves.shape[1])
    mixes = {
        titles[0]: waves[0],
        f"mixup with {titles[-1]}": waves[0] + 0.65 * waves[-1],
        "noise at 0 dB" if noise_dir else "white noise at 0 dB": waves[0].lerp(
            augment.equal_level(noise[None])[0], 0.5
        ),
    }
    for title, wave in mixes.items():
        figure, axes = canvas(size=(9, 2.2))
        draw_spectrogram(axes, wave.numpy())
        axes.set(title=text(title), xlabel="seconds")
        display(figure, player(wave.numpy()))
