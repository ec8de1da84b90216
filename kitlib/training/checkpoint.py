"""How far a run has come, the learning rate that follows from it, and the checkpoint that holds it."""

import dataclasses
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from kitlib.base.errors import KitError
from kitlib.files.storage import atomic_file
from kitlib.recipes import Recipe

WARM_UP = 0.05  # of a cosine schedule
LOWEST_RATE = 1e-6  # ends a plateau schedule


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
        warm_up = min(1, self.done / WARM_UP + 0.01)
        return recipe.learning_rate * warm_up * (1 + math.cos(math.pi * self.done)) / 2

    def watch(self, loss: float, recipe: Recipe) -> None:
        """The paper's schedule: a tenth of the rate after `patience` validations without a new best, down to 1e-6."""
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss = loss
            self.stale = 0
        else:
            self.stale += 1
        if recipe.schedule == "plateau" and self.stale >= recipe.patience:
            self.plateau_factor /= 10
            self.stale = 0
            if self.learning_rate(recipe) <= LOWEST_RATE * 1.001:
                self.done = 1.0


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    """Replace `path` in one step, or leave it as it was."""
    # Copies, since safetensors refuses tensors that share memory, as tied weights and those of a GRU do.
    copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    with atomic_file(path) as scratch:
        safetensors.torch.save_file(copies, scratch, metadata)


@dataclass(frozen=True)
class Checkpoint:
    """Everything that resuming needs is one file, so that its parts cannot disagree."""

    path: Path
    modules: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler

    def save(self, state: TrainingState) -> None:
        tensors = {f"models.{key}": value for key, value in self.modules.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{key}": value for key, value in moments.items()}
        metadata = {"progress": json.dumps(dataclasses.asdict(state)), "scaler": json.dumps(self.scaler.state_dict())}
        save_tensors(self.path, tensors, metadata)

    def restore(self) -> TrainingState:
        """Fill the modules and the optimiser from the file, if there is one."""
        if not self.path.exists():
            return TrainingState()
        metadata = _metadata(self.path)
        tensors = safetensors.torch.load_file(self.path)
        self.modules.load_state_dict({key: tensors[f"models.{key}"] for key in self.modules.state_dict()})
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        moments = defaultdict[int, dict[str, torch.Tensor]](dict)
        for key, value in tensors.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                # The fused optimiser walks through memory, so its state must be laid out like the parameter.
                like = value if name == "step" else parameters[int(index)]
                moments[int(index)][name] = torch.empty_like(like).copy_(value)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(moments)})
        if metadata["scaler"]:
            self.scaler.load_state_dict(metadata["scaler"])
        return TrainingState(**metadata["progress"])


def checkpoint_step(path: Path) -> int:
    """The step that a checkpoint was written at; 0 if there is none."""
    return _metadata(path)["progress"]["step"] if path.exists() else 0


def _metadata(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: json.loads(value) for key, value in file.metadata().items()}
    except safetensors.SafetensorError as error:
        raise KitError(f"The checkpoint {path} is damaged: {error}. Delete it to start the run again.") from error
