"""Recipes: every setting that decides what a run learns. docs/settings.md explains each."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from kitlib.backgrounds import SNR_DB
from kitlib.base.errors import KitError, check_choice
from kitlib.base.settings import Amount, Checked, Count, Name, Positive, Share, Whole
from kitlib.files.audio import RATE
from kitlib.spectrogram import Spectrogram

# These have no group norm or squeeze-excitation: without the median, the length of a chunk does not matter to them.
_LOCAL_PREDICTORS = ("cnn14", "resnet38")
OWN_PREDICTORS = ("vanilla", "resnet", *_LOCAL_PREDICTORS, "tiny", "probe")
_PROBE_SETTINGS = {
    *("predictor", "secondary_target", "n_folds", "classes", "taxa", "backgrounds", "validation_clips"),
    *("place", "radius_km", "distance_power"),
}


@dataclass(frozen=True)
class Recipe(Checked):
    """The defaults are the Vanilla ConvNet's in Schlüter 2021, but for `context_s`.

    A stored run takes the default of any setting that is newer than it. So a new setting is off by default, and the
    named recipes turn it on.
    """

    # Front end
    n_fft: Annotated[int, 64, 16384] = 1486
    hop: Count = 457
    bands: Annotated[int, 8, 512] = 80
    fmin: Amount = 27.5
    fmax: Annotated[float, 1, RATE / 2] = 10_000.0
    compression: Literal["power", "log"] = "power"
    compression_a: Annotated[float, -10, 10] = 0.0
    learn_compression: bool = True
    median: Literal["on", "off", "offset"] = "on"
    steady_head: bool = False
    band_statistics: bool = False
    # Predictor and pooling
    predictor: str = "vanilla"
    pretrained: bool = False
    stages: Whole = 0
    head_width: Whole = 0
    dropout: Share = 0.5
    dropout_samples: Count = 1
    drop_path: Share = 0.0
    pooling: Literal["lme", "max", "mean", "attention"] = "lme"
    sharpness: Positive = 1.0
    learn_sharpness: Literal["fixed", "learned", "per_species"] = "fixed"
    context_s: Annotated[float, 1, 3600] = 30.0  # the paper has 600, which costs group norm and the median score
    margins: bool = True
    caution: Annotated[float, 0, 10] = 0.0
    # Loader
    excerpt_s: Annotated[float, 1, 600] = 30.0
    secondary_target: Share = 1.0
    balance: Share = 0.0
    salient: bool = False
    echo: Count = 1
    presence_guided: bool = False
    soundscape_share: Share = 0.0
    pseudo_share: Share = 0.0
    pseudo_balance: Share = 0.0
    n_folds: Annotated[int, 0, 100] = 0  # 0: the work folder's
    classes: tuple[Name, ...] = ()
    taxa: tuple[Name, ...] = ()
    # Augmentation
    noise_mix: Share = 1.0
    snr_db: tuple[Annotated[float, -60, 60], ...] = ()  # lowest and highest
    backgrounds: Whole = 0
    strange_calls: Annotated[int, 0, 100] = 0
    window_noise: Share = 0.5
    noise_only: Share = 0.0
    noise_rescale: bool = False
    site_noise: Share = 0.0
    equal_levels: bool = False
    random_downmix: bool = True
    pitch_shift: Annotated[float, 0, 0.5] = 0.0
    magnitude_warp: Share = 0.0
    damping: Share = 0.0
    mixup: Share = 0.0
    time_mask: Share = 0.0
    band_mask: Share = 0.0
    # Optimisation
    loss: Literal["bce", "focal", "softmax", "softmax_bce"] = "bce"
    optimizer: Literal["adam", "adamw"] = "adam"
    schedule: Literal["plateau", "cosine"] = "plateau"
    steps: Whole = 1_000_000  # 0: as many as fit into max_minutes
    epochs: Amount = 0.0  # if above 0, they set the steps
    finish_in_time: bool = False
    batch_size: Count = 16
    learning_rate: Positive = 1e-3
    weight_decay: Amount = 0.0
    clip_gradients: Amount = 0.0
    pretrained_rate: Amount = 1.0
    freeze_steps: Whole = 0
    average_weights: Share = 0.0
    validate_every: Count = 1000
    validation_clips: Count = 6400
    patience: Count = 10
    # Geography
    place: tuple[Annotated[float, -180, 180], ...] = ()  # latitude and longitude
    radius_km: Amount = 0.0
    distance_power: Amount = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = {
            "fmin must be below fmax": self.fmin < self.fmax,
            "snr_db must be the lowest and the highest ratio": not self.snr_db
            or (len(self.snr_db) == 2 and self.snr_db[0] <= self.snr_db[1]),
            "n_folds must be at least 2, or 0 for the work folder's": self.n_folds != 1,
            "hop must not exceed n_fft": self.hop <= self.n_fft,
            "soundscape_share and pseudo_share must add up to at most 1": self.soundscape_share + self.pseudo_share
            <= 1,
            "steps=0, sized by time, needs schedule='cosine'": self.steps or self.epochs or self.schedule == "cosine",
            "radius_km and distance_power need a place": self.place or not (self.radius_km or self.distance_power),
            "a place needs radius_km or distance_power": not self.place or self.radius_km or self.distance_power,
            "magnitude_warp scales compression_a, which is 0": not self.magnitude_warp or self.compression_a,
        }
        for rule, holds in rules.items():
            if not holds:
                raise KitError(f"In this recipe, {rule}.")

    def replace(self, **changes: Any) -> Self:
        """A copy with `changes`. Settings that depend on them follow, and one that would do nothing is refused."""
        new = super().replace(**changes)
        following: dict[str, Any] = {}
        if new.predictor != self.predictor:  # the cut and the head were chosen for another network
            following |= {"stages": 0, "head_width": 0} | ({"drop_path": 0} if new.predictor in OWN_PREDICTORS else {})
        if new.median == "off":
            following["steady_head"] = False
        changed = any(getattr(new, name) != getattr(self, name) for name in ("excerpt_s", "median", "predictor"))
        if changed and not (new.predictor in _LOCAL_PREDICTORS and new.median == "off"):
            following["context_s"] = new.excerpt_s
        new = super().replace(**following | changes)
        for name, lacks in new.idle_settings().items():
            unasked = following.get(name, getattr(self, name))
            if name in changes and getattr(new, name) not in (unasked, getattr(Recipe, name)):
                raise KitError(f"{name} does nothing in this recipe: it needs {lacks}.")
        return new

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with what it lacks."""
        has_length = self.steps or self.epochs
        needs = [
            ("pooling='lme'", self.pooling == "lme", ["sharpness", "learn_sharpness"]),
            ("a dropout above 0", self.dropout, ["dropout_samples"]),
            ("schedule='plateau'", self.schedule == "plateau", ["patience"]),
            ("schedule='cosine' and a number of steps", self.schedule == "cosine" and has_length, ["finish_in_time"]),
            ("a pseudo_share", self.pseudo_share, ["pseudo_balance"]),
            ("epochs=0", not self.epochs, ["steps"]),
            (
                "a noise_mix above 0",
                self.noise_mix,
                ["snr_db", "backgrounds", "noise_only", "noise_rescale", "site_noise"],
            ),
            ("backgrounds and a noise_mix above 0", self.backgrounds and self.noise_mix, ["strange_calls"]),
            ("snr_db and a noise_mix above 0", self.snr_db and self.noise_mix, ["window_noise"]),
            ("the paper's mixing, snr_db=[]", not self.snr_db, ["noise_rescale"]),
            (
                "median='off', since the median of logarithms cancels it",
                self.median == "off" or self.compression == "power",
                ["damping"],
            ),
            ("a median that is subtracted", self.median != "off", ["steady_head"]),
            ("a steady_head", self.steady_head, ["band_statistics"]),
            ("a timm model as predictor", self.predictor not in OWN_PREDICTORS, ["stages", "head_width", "drop_path"]),
            ("a network, and this is a probe", self.predictor != "probe", set(self.names()) - _PROBE_SETTINGS),
        ]
        return {name: what for what, holds, names in needs if not holds for name in names}

    @property
    def spectrogram(self) -> Spectrogram:
        return Spectrogram(self.n_fft, self.hop, self.bands, self.fmin, self.fmax)

    def __str__(self) -> str:
        name, changes = nearest_recipe(self.to_json())
        return ", ".join([f"Recipe {name}", *(f"{setting}={value!r}" for setting, value in changes.items())])

    def changes(self) -> dict[str, Any]:
        """The settings that are not at their default. They name a recipe, whatever settings are added later."""
        return {name: value for name, value in self.to_json().items() if getattr(self, name) != getattr(Recipe, name)}

    def to_json(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}


_PANNS = Recipe(
    n_fft=1024,
    hop=320,
    bands=64,
    fmin=50,
    compression="log",
    compression_a=5,
    median="off",
    pretrained=True,
    context_s=600,
    backgrounds=500,
)
_B0 = Recipe(
    n_fft=2048, hop=512, bands=128, fmin=20, fmax=16_000,
    predictor="tf_efficientnet_b0.ns_jft_in1k", pretrained=True, dropout=0.2,
    compression="log", compression_a=5, learn_compression=False, steady_head=True,
    excerpt_s=5, context_s=5, margins=False,
    balance=0.5, soundscape_share=0.1, equal_levels=True, noise_mix=0.9, snr_db=SNR_DB, backgrounds=2000, mixup=0.5,
    optimizer="adamw", schedule="cosine", weight_decay=0.01, steps=20_000, batch_size=32, validation_clips=2000,
)  # fmt: skip
_CPU = _B0.replace(
    n_fft=1024, hop=640, bands=64, fmin=150, fmax=12_000, stages=4, head_width=512, dropout=0.3,
    loss="softmax_bce", caution=1.2, balance=1, salient=True, secondary_target=0, backgrounds=500, noise_only=0.05,
    soundscape_share=0.4, window_noise=0, band_statistics=True, strange_calls=3,
    steps=0, batch_size=16, learning_rate=2e-3, validate_every=200, validation_clips=48,
)  # fmt: skip
RECIPES = {
    "vanilla": Recipe(backgrounds=500),
    "resnet": Recipe(predictor="resnet", fmax=15_000, backgrounds=500),
    "cnn14": _PANNS.replace(predictor="cnn14", fmax=8000),
    "resnet38": _PANNS.replace(predictor="resnet38", fmax=14_000),
    "b0": _B0,
    "cpu": _CPU,
    "gpu": _CPU.replace(
        predictor="tf_efficientnetv2_s.in21k", backgrounds=4000, echo=2, clip_gradients=10,
        n_fft=2048, hop=512, bands=128, fmin=40, fmax=15_000,
        balance=0.5, secondary_target=0.5, soundscape_share=0.1, window_noise=0.5, time_mask=0.1, band_mask=0.1,
        drop_path=0.15, dropout=0.2,
        steps=30_000, finish_in_time=True, batch_size=64, learning_rate=1e-3, average_weights=0.999,
        validate_every=1000, validation_clips=2000,
    ),
    "demo": _CPU.replace(
        predictor="tiny", pretrained=False, bands=48, dropout=0.1, loss="bce",
        band_statistics=False, soundscape_share=0.15, window_noise=0.5,
        snr_db=(-5, 15), backgrounds=24, strange_calls=0, caution=0,
        steps=400, learning_rate=5e-3, validate_every=50,
    ),
    # Any share lets all labelled windows in, and the shortest excerpt keeps their labels apart.
    "probe": Recipe(
        predictor="probe", secondary_target=0, soundscape_share=0.15, excerpt_s=1, backgrounds=1000,
        validation_clips=2000,
    ),
}  # fmt: skip


def get_recipe(name: str, **overrides: Any) -> Recipe:
    """A named recipe, with some settings changed."""
    check_choice("recipe", name, RECIPES)
    return RECIPES[name].replace(**overrides)


def nearest_recipe(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The named recipe that is most like a run's `settings`, and those of them that differ from it."""
    changes = {
        name: {key: settings[key] for key, value in recipe.to_json().items() if value != settings[key]}
        for name, recipe in RECIPES.items()
    }
    return min(changes.items(), key=lambda pair: len(pair[1]))


def apply_variation(parameters: dict[str, Any], variation: dict[str, Any]) -> dict[str, Any]:
    """The training notebook's `parameters` for one run of a sweep. A recipe's settings go into `overrides`."""
    settings = {name: value for name, value in variation.items() if name in Recipe.names()}
    overrides = (parameters.get("overrides") or {}) | variation.get("overrides", {}) | settings
    return (
        parameters
        | {name: value for name, value in variation.items() if name not in settings}
        | {"overrides": overrides}
    )
