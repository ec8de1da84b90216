"""A probe: a linear head on a teacher's stored embeddings. It starts as the teacher's own, and decays towards that."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.inference.network import NetworkSpec
from kitlib.recipes import Recipe
from kitlib.teachers.teacher import TeacherOutputs
from kitlib.training.checkpoint import TrainingState
from kitlib.training.clips import Clip
from kitlib.training.dataset import Dataset, Pool
from kitlib.training.losses import Loss, held_out_scores, mean_loss, softmax

_BAG = 4  # windows of a recording that share its label, pooled by log-mean-exp
_VALIDATIONS = 6
_MOST_WINDOWS = 30_000  # for finding the teacher's head
_RIDGE = 0.01
_KNOWN_PACE = 0.2  # how fast a class moves that the teacher knows already


class _Windows:
    """All of a teacher's windows in one table. Embeddings are standardised as they are drawn."""

    def __init__(self, teacher: TeacherOutputs) -> None:
        self.teacher = teacher
        counts = list(map(len, teacher.embeddings.values()))
        self.spans = dict(zip(teacher.embeddings, zip(np.cumsum([0, *counts]), counts)))
        self.embeddings = torch.from_numpy(np.concatenate(list(teacher.embeddings.values())))
        sample = self.embeddings[:: 1 + len(self.embeddings) // _MOST_WINDOWS].float()
        self.mean = sample.mean(0)
        self.scale = sample.var(0, correction=0).mean().sqrt().clamp(min=1e-6)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return (self.embeddings[rows].float() - self.mean) / self.scale

    def of(self, clips: Sequence[Clip]) -> Tensor:
        """(clips, 2): the first row of each, and how many it has; none if its file could not be read."""
        spans = []
        window_s = self.teacher.window_s
        for path, start, end in clips:
            first, count = self.spans.get(path, (0, 0))
            skipped = min(count, round(start / window_s))
            spans.append((first + skipped, math.ceil(min(count, end / window_s)) - skipped))
        return torch.tensor(spans, dtype=torch.long).reshape(-1, 2).clamp(min=0)

    def bags(self, spans: Tensor) -> Tensor:
        """(clips, _BAG, dimensions): random windows of each clip."""
        return self[spans[:, :1] + (torch.rand(len(spans), _BAG) * spans[:, 1:]).long()]

    def teachers_head(self, clips: Sequence[Clip]) -> tuple[Tensor, Tensor]:
        """(dimensions, classes) weights and (classes,) biases that give the teacher's logits, by ridge regression."""
        rows = torch.cat([torch.arange(first, first + count) for first, count in self.of(clips).tolist()])
        rows = rows[torch.randperm(len(rows))[:_MOST_WINDOWS]]
        known = torch.from_numpy(self.teacher.known)
        inputs = self[rows]
        logits = torch.from_numpy(np.concatenate(list(self.teacher.logits.values())))[rows].float()
        centred = inputs - inputs.mean(0)
        covariance = centred.T @ centred + _RIDGE * len(rows) * torch.eye(len(self.mean))
        weights = torch.linalg.solve(covariance, centred.T @ logits) * known
        return weights, (logits.mean(0) - inputs.mean(0) @ weights).where(known, -math.log(len(known)))


def fit_probe(
    dataset: Dataset, teacher: TeacherOutputs, reader: NetworkSpec, recipe: Recipe, loss: Loss, seed: int
) -> tuple[NetworkSpec, TrainingState]:
    """The probe, as a way to read the embedding that `reader` describes, and its history."""
    torch.manual_seed(seed)
    began = time.monotonic()
    state = TrainingState()
    windows = _Windows(teacher)
    pools = dataset.pools
    clips = [clip for pool in pools for clip in pool.clips]
    spans = windows.of(clips)
    targets = torch.from_numpy(np.concatenate([pool.targets for pool in pools], dtype=np.float32))
    weights = torch.from_numpy(np.concatenate([pool.weights for pool in pools], dtype=np.float32))
    chances = np.concatenate([share * pool.chances / pool.chances.sum() for pool, share in zip(pools, dataset.shares)])
    drawable = torch.from_numpy(chances) * (spans[:, 1] > 0)
    pace = torch.where(torch.from_numpy(teacher.known), _KNOWN_PACE, 1)
    start, start_bias = windows.teachers_head(clips + dataset.noise.soundscapes)
    change = nn.Parameter(torch.zeros_like(start))
    bias = nn.Parameter(start_bias)
    groups: list[dict] = [{"params": change}, {"params": bias, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay)

    def logits_of(bags: Tensor, dropout: float = 0) -> Tensor:
        local = bags @ start + nn.functional.dropout(bags, dropout) @ (pace * change) + bias
        return local.logsumexp(1) - math.log(_BAG)

    @torch.no_grad()
    def validate(pool: Pool) -> tuple[float | None, float | None]:
        held_out = windows.of(pool.clips)
        readable = held_out[:, 1] > 0
        logits = logits_of(windows.bags(held_out[readable]))
        return held_out_scores(loss, logits, torch.from_numpy(pool.targets)[readable], recipe.batch_size)

    while state.done < 1:
        drawn = drawable.multinomial(recipe.batch_size, replacement=True)
        logits = logits_of(windows.bags(spans[drawn]), recipe.dropout)
        value = mean_loss(loss, logits, targets[drawn], weights[drawn])
        if not value.isfinite():
            raise KitError(f"The loss became {value.item()} at step {state.step}. Try a lower learning_rate.")
        for group in optimizer.param_groups:
            group["lr"] = state.learning_rate(recipe)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        state.step += 1
        state.loss_sum += value.item()
        state.done = state.step / recipe.steps
        if state.done >= 1 or state.step % math.ceil(recipe.steps / _VALIDATIONS) == 0:
            state.record(recipe, state.mean_loss, *validate(dataset.validation))
    state.seconds = time.monotonic() - began
    linear = (start + pace * change.detach()) / windows.scale
    offsets = bias.detach() - windows.mean @ linear
    return reader.as_probe(dataset.classes, linear.T.numpy(), offsets.numpy(), loss is softmax), state
