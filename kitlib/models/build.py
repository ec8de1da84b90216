"""From a recipe to a model."""

import math
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import nn
from torchaudio.transforms import FrequencyMasking, TimeMasking

from kitlib.base.errors import KitError, check_choice
from kitlib.files.audio import RATE
from kitlib.models import backbones, panns
from kitlib.models.frontend import FrontEnd
from kitlib.models.model import Model
from kitlib.models.pooling import Pooling
from kitlib.models.steady import SteadyHead
from kitlib.models.weights import load_checkpoint
from kitlib.recipes import Recipe, get_recipe

MakePredictor = Callable[[int, int], nn.Module]  # (bands, outputs)
# Each with the fewest bands that it can reduce to a row.
PREDICTORS = {
    "vanilla": (backbones.vanilla, 79),
    "resnet": (backbones.resnet, 80),
    "cnn14": (panns.cnn14, 32),
    "resnet38": (panns.resnet38, 32),
    "tiny": (backbones.tiny, 33),
}


def build_model(
    recipe_name: str | Recipe,
    n_classes: int,
    pretrained: bool | None = None,
    predictor: MakePredictor | None = None,
    **overrides: Any,
) -> Model:
    """A model that turns waveforms (batch, samples) at 32 kHz into pooled logits (batch, classes).

    `pretrained` is the recipe's unless given; weights that cannot be had are an error.
    `predictor(bands, outputs)` makes a local predictor of your own, in place of the recipe's.
    """
    recipe = (get_recipe(recipe_name) if isinstance(recipe_name, str) else recipe_name).replace(**overrides)
    pretrained = (recipe.pretrained if pretrained is None else pretrained) and not predictor
    published = None if predictor else panns.PUBLISHED.get(recipe.predictor)
    frontend = FrontEnd(
        recipe.spectrogram,
        recipe.compression,
        recipe.compression_a,
        recipe.learn_compression,
        recipe.median,
        published.rescale if published else (1, 0),
        recipe.pitch_shift,
        recipe.magnitude_warp,
        recipe.damping,
    )
    outputs = n_classes * (2 if recipe.pooling == "attention" else 1)
    local = predictor(recipe.bands, outputs) if predictor else _build_predictor(recipe, outputs, pretrained)
    pooling = Pooling(recipe.pooling, n_classes, recipe.sharpness, recipe.learn_sharpness)
    steady = SteadyHead(recipe.bands, n_classes) if recipe.steady_head else None
    model = Model(frontend, _masking(recipe), local, pooling, steady)
    if published and pretrained:
        load_checkpoint(model, recipe.predictor, panns.download(recipe.predictor))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _build_predictor(recipe: Recipe, outputs: int, pretrained: bool) -> backbones.Predictor:
    name = recipe.predictor
    if name in PREDICTORS:
        make, fewest_bands = PREDICTORS[name]
        if recipe.bands < fewest_bands:
            raise KitError(f"The predictor {name} needs at least {fewest_bands} bands, not {recipe.bands}.")
        if pretrained and name not in panns.PUBLISHED:
            raise KitError(f"There are no pretrained weights for {name}. Set pretrained=False.")
        predictor = make(outputs, recipe.dropout)
    else:
        check_choice("predictor", name.split(".")[0], [*PREDICTORS, *timm.list_models()])
        predictor = backbones.timm_backbone(
            name, outputs, recipe.bands, pretrained, recipe.dropout, recipe.drop_path, recipe.stages, recipe.head_width
        )
    if name not in PREDICTORS or name == "tiny":  # the paper's networks keep PyTorch's initialisation
        nn.init.constant_(predictor.classifier.bias, -math.log(outputs))  # type: ignore[arg-type]
    predictor.dropout_samples = recipe.dropout_samples
    return predictor


def _masking(recipe: Recipe) -> nn.Module:
    frames, bands = int(recipe.time_mask * recipe.excerpt_s * RATE / recipe.hop), int(recipe.band_mask * recipe.bands)
    masks = [mask(width, iid_masks=True) for mask, width in [(TimeMasking, frames), (FrequencyMasking, bands)] if width]
    return nn.Sequential(*masks)
