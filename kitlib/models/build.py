"""From a recipe, or from a user's own module, to a model that can be trained."""

import functools
import math
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import nn

from kitlib.base.errors import KitError, blaming, check_choice
from kitlib.models import backbones, panns
from kitlib.models.any_model import AnyModel
from kitlib.models.frontend import FrontEnd
from kitlib.models.model import Model
from kitlib.models.own import OwnModel
from kitlib.recipes import Recipe, get_recipe

MakeModel = Callable[[int], nn.Module]  # (classes)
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
    model: MakeModel | None = None,
    **overrides: Any,
) -> AnyModel:
    """A model that turns waveforms (batch, samples) at 32 kHz into pooled logits (batch, classes).

    `pretrained` is the recipe's unless given; weights that cannot be had are an error.
    `predictor(bands, outputs)` makes a local predictor of your own, in place of the recipe's.
    `model(n_classes)` makes the whole model, front end included.
    """
    recipe = (get_recipe(recipe_name) if isinstance(recipe_name, str) else recipe_name).replace(**overrides)
    if pretrained is None:
        pretrained = recipe.pretrained
    if model and predictor:
        raise KitError("Give either `model` or `predictor`: a model of your own has its own predictor.")
    built = OwnModel(_make("model", model, n_classes)) if model else _assemble(recipe, n_classes, pretrained, predictor)
    built.recipe = recipe
    built.n_classes = n_classes
    built.remake = functools.partial(build_model, recipe, pretrained=False, predictor=predictor, model=model)
    if model or predictor:
        with blaming(f"Your {'model' if model else 'predictor'} fails on excerpts of {recipe.excerpt_s:g} s"):
            built.count_features()  # which also gives lazy layers their size
    elif pretrained and recipe.predictor in panns.PUBLISHED:
        panns.load(built, panns.download(recipe.predictor))
    return built


def _make(part: str, make: Callable[..., nn.Module], *sizes: int) -> nn.Module:
    if isinstance(make, nn.Module):
        raise KitError(f"`{part}` must be a class or a function that makes the module, and not the module itself.")
    with blaming(f"Your {part} cannot be made"):
        return make(*sizes).cpu().train()


def _assemble(recipe: Recipe, n_classes: int, pretrained: bool, own_predictor: MakePredictor | None) -> Model:
    outputs = 2 * n_classes if recipe.pooling == "attention" else n_classes
    if own_predictor:
        return Model(recipe, n_classes, FrontEnd(recipe), _make("predictor", own_predictor, recipe.bands, outputs))
    published = panns.PUBLISHED.get(recipe.predictor)
    frontend = FrontEnd(recipe, published.rescale if published else None)
    return Model(recipe, n_classes, frontend, _build_predictor(recipe, outputs, pretrained))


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
        predictor = backbones.timm_backbone(recipe, outputs, pretrained)
    # Each class starts out rare. The paper's networks keep PyTorch's initialisation.
    if name not in PREDICTORS or name == "tiny":
        nn.init.constant_(predictor.classifier.bias, -math.log(outputs))  # type: ignore[arg-type]
    predictor.dropout_samples = recipe.dropout_samples
    # Channels last is faster. A user's predictor does without, since it would break a `view`.
    return predictor.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
