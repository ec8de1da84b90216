"""How far a run has come, the learning rate that follows from it, and the checkpoint that holds it."""

import contextlib
import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from kitlib.base.errors import KitError
from kitlib.files.storage import atomic_file
from kitlib.recipes import Recipe

WARM_UP, LOWEST_RATE = 0.05, 1e-6


@dataclass
class TrainingState:
    step: int = 0
    done: float = 0.0  # the share of the schedule
    plateau_factor: float = 1.0
    best_loss: float | None = None
    stale: int = 0  # validations since the best
    loss_sum: float = 0.0  # since the last validation
    seconds: float = 0.0
    waited: float = 0.0
    history: list[dict[str, float | None]] = field(default_factory=list)

    @property
    def validated_at(self) -> int:
        return int(self.history[-1]["step"] or 0) if self.history else 0

    @property
    def mean_loss(self) -> float:
        """In training, since the last validation."""
        return self.loss_sum / (self.step - self.validated_at)

    def record(self, recipe: Recipe, train_loss: float, loss: float | None, auc: float | None) -> None:
        """Add a validation to the history. Without held-out recordings the schedule watches the training loss."""
        row = {"step": self.step, "learning_rate": self.learning_rate(recipe), "train_loss": train_loss}
        self.history.append(row | {"validation_loss": loss, "validation_auc": auc})
        self.loss_sum = 0.0
        self.watch(train_loss if loss is None else loss, recipe)

    def validation_is_due(self, recipe: Recipe) -> bool:
        return self.step > self.validated_at and (self.done >= 1 or self.step % recipe.validate_every == 0)

    def learning_rate(self, recipe: Recipe) -> float:
        if recipe.schedule == "plateau":
            return recipe.learning_rate * self.plateau_factor
        return recipe.learning_rate * min(1, self.done / WARM_UP + 0.01) * (1 + math.cos(math.pi * self.done)) / 2

    def watch(self, loss: float, recipe: Recipe) -> None:
        """The paper's schedule: a tenth of the rate after `patience` validations without a new best, down to 1e-6."""
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.stale = loss, 0
        else:
            self.stale += 1
        if recipe.schedule == "plateau" and self.stale >= recipe.patience:
            self.plateau_factor, self.stale = self.plateau_factor / 10, 0
            if self.learning_rate(recipe) <= LOWEST_RATE * 1.001:
                self.done = 1.0


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    """Replace `path` in one step, or leave it as it was."""
    try:
        with atomic_file(path) as scratch:
            safetensors.torch.save_file(
                {k: v.detach().cpu().contiguous() for k, v in tensors.items()}, scratch, metadata
            )
    except (OSError, safetensors.SafetensorError) as error:
        raise KitError(f"{path} could not be written: {error}. The run resumes from its last checkpoint.") from error


def save_checkpoint(
    path: Path, state: TrainingState, models: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler
) -> None:
    """Everything that resuming needs is one file, so that its parts cannot disagree."""
    tensors = {f"models.{key}": value for key, value in models.state_dict().items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{key}": value for key, value in moments.items()}
    metadata = {"progress": json.dumps(dataclasses.asdict(state)), "scaler": json.dumps(scaler.state_dict())}
    save_tensors(path, tensors, metadata)


def seen_by_weights(path: Path | None) -> frozenset[str]:
    """What a run's model.safetensors has seen, wherever it was copied. Other files do not say."""
    if not path or path.suffix != ".safetensors":
        return frozenset()
    with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        return frozenset(json.loads((file.metadata() or {}).get("kitlib_seen", "[]")))
    return frozenset()  # loading it names the fault


def checkpoint_step(path: Path) -> int:
    """The step that a checkpoint was written at; 0 if there is none."""
    return _metadata(path)["progress"]["step"] if path.exists() else 0


def restore_checkpoint(
    path: Path, models: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler
) -> TrainingState:
    metadata, tensors = _metadata(path), safetensors.torch.load_file(path)
    models.load_state_dict({key.removeprefix("models."): v for key, v in tensors.items() if key.startswith("models.")})
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in tensors.items():
        if key.startswith("optimizer."):
            _, index, name = key.split(".")
            # The fused optimizer walks through memory, so its state must be laid out like the parameter.
            laid_out = torch.empty_like(parameters[int(index)]).copy_(value) if name != "step" else value.clone()
            states.setdefault(int(index), {})[name] = laid_out
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    if metadata["scaler"]:
        scaler.load_state_dict(metadata["scaler"])
    return TrainingState(**metadata["progress"])


def _metadata(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: json.loads(value) for key, value in file.metadata().items()}
    except safetensors.SafetensorError as error:
        raise KitError(f"The checkpoint {path} is damaged: {error}. Delete it to start the run again.") from error
