"""A probe: a linear head on a teacher's stored embeddings."""

import dataclasses
import math
import time

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.inference.network import NetworkSpec, pack_head
from kitlib.recipes import Recipe
from kitlib.training.checkpoint import TrainingState
from kitlib.training.clips import Clip
from kitlib.training.dataset import Dataset
from kitlib.training.losses import Loss, held_out_scores, ignoring_unknown, softmax
from kitlib.training.teacher import Teacher

_BAG = 4  # windows of a recording that share its label, pooled by log-mean-exp
_VALIDATIONS = 6


class _Embeddings:
    """All of a teacher's windows in one table, standardised as they are drawn."""

    def __init__(self, teacher: Teacher) -> None:
        self.window_s, counts = teacher.window_s, [len(own) for own in teacher.embeddings.values()]
        self.spans = {
            path: (end - count, count) for path, count, end in zip(teacher.embeddings, counts, np.cumsum(counts))
        }
        self.values = torch.from_numpy(np.concatenate(list(teacher.embeddings.values())))
        sample = self.values[:: 1 + len(self.values) // 20_000].float()
        self.mean, self.scale = sample.mean(0), sample.var(0, correction=0).mean().sqrt().clamp(min=1e-6)

    def rows(self, clips: list[Clip]) -> Tensor:
        """(clips, 2): the first row of each, and how many it has; none if its file could not be read."""
        spans = []
        for path, start, end in clips:
            first, count = self.spans.get(path, (0, 0))
            skipped = min(count, round(start / self.window_s))
            spans.append((first + skipped, math.ceil(min(count, end / self.window_s) - 1e-6) - skipped))
        return torch.tensor(spans, dtype=torch.long).reshape(-1, 2).clamp(min=0)

    def bags(self, rows: Tensor) -> Tensor:
        """(clips, _BAG, dimensions): random windows of each clip."""
        drawn = rows[:, :1] + (torch.rand(len(rows), _BAG) * rows[:, 1:]).long()
        return (self.values[drawn].float() - self.mean) / self.scale


def fit_probe(
    dataset: Dataset, teacher: Teacher, reader: NetworkSpec, recipe: Recipe, loss: Loss, seed: int
) -> tuple[NetworkSpec, TrainingState]:
    """The probe, as a way to read the embedding that `reader` describes, and its history."""
    torch.manual_seed(seed)
    began, state, table = time.monotonic(), TrainingState(), _Embeddings(teacher)
    rows = table.rows([clip for pool in dataset.pools for clip in pool.clips])
    targets, weights = (
        torch.from_numpy(np.concatenate(parts, dtype=np.float32))
        for parts in zip(*((pool.targets, pool.weights) for pool in dataset.pools))
    )
    chances = np.concatenate(
        [share * pool.chances / pool.chances.sum() for pool, share in zip(dataset.pools, dataset.shares)]
    )
    drawable, backgrounds = torch.from_numpy(chances) * (rows[:, 1] > 0), table.rows(dataset.noise.soundscapes)
    backgrounds, is_steady = backgrounds[backgrounds[:, 1] > 0], torch.from_numpy(dataset.noise.steady_classes.copy())
    head = nn.Linear(len(table.mean), len(dataset.classes))
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, -math.log(len(dataset.classes)))
    groups: list[dict] = [{"params": head.weight}, {"params": head.bias, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay)

    def pooled(bags: Tensor) -> Tensor:
        return head(bags).logsumexp(1) - math.log(_BAG)

    while state.done < 1:
        drawn = drawable.multinomial(recipe.batch_size, replacement=True)
        bags, labels = table.bags(rows[drawn]), targets[drawn]
        if len(backgrounds):  # a mixture's embedding lies about between those of its parts
            shares = (2 * torch.rand(len(bags), 1) - 0.5).clamp(min=0) / 1.5 * recipe.noise_mix
            bags = bags.lerp(table.bags(backgrounds[torch.randint(len(backgrounds), (len(bags),))]), shares[..., None])
            labels = labels.masked_fill(is_steady & (labels == 0) & (shares > 0), torch.nan)
        value = (
            ignoring_unknown(loss, pooled(nn.functional.dropout(bags, recipe.dropout)), labels) * weights[drawn]
        ).mean()
        if not value.isfinite():
            raise KitError(f"The loss became {value.item()} at step {state.step}. Try a lower learning_rate.")
        for group in optimizer.param_groups:
            group["lr"] = state.learning_rate(recipe)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        state.step, state.loss_sum, state.done = (
            state.step + 1,
            state.loss_sum + value.item(),
            (state.step + 1) / recipe.steps,
        )
        if state.done >= 1 or state.step % math.ceil(recipe.steps / _VALIDATIONS) == 0:
            held = table.rows(dataset.validation.clips)
            with torch.no_grad(), torch.random.fork_rng([]):
                logits, truth = (
                    pooled(table.bags(held[held[:, 1] > 0])),
                    torch.from_numpy(dataset.validation.targets)[held[:, 1] > 0],
                )
            state.record(recipe, state.mean_loss, *held_out_scores(loss, logits, truth))
    state.seconds = time.monotonic() - began
    linear = (head.weight / table.scale).detach()
    packed = pack_head(linear.numpy(), (head.bias.detach() - linear @ table.mean).numpy())
    return dataclasses.replace(reader, classes=dataset.classes, head=packed, softmax=loss is softmax), state
