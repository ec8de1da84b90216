"""The training loop. `Trainer.batch_loss` and `Trainer.step` are all that one update does."""

import contextlib
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from kitlib.base.errors import KitError
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.model import Model
from kitlib.recipes import Recipe
from kitlib.training import speed
from kitlib.training.augment import Batch, augment
from kitlib.training.average import WeightAverage
from kitlib.training.checkpoint import Checkpoint
from kitlib.training.clock import Clock
from kitlib.training.loader import Loader
from kitlib.training.losses import Loss, held_out_scores, mean_loss
from kitlib.training.student import Student
from kitlib.training.wiring import check_wiring
from kitlib.training.world import World

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # waves and targets
Callback = Callable[[dict[str, float | None]], object]  # a row of the history
CHECKPOINT_EVERY_S = 600
_BAR = "{percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left{postfix}"


class Trainer:
    """One process's part in training a model. It resumes from `checkpoint` if that exists.

    Attributes
    ----------
    model : the network that is trained.
    learner : how a step calls it: with a head for soft targets, as CUDA graphs, and over several GPUs, as each applies.
    first_batch : for trials of the model. It is the same in every process.
    """

    def __init__(
        self,
        model: AnyModel,
        loader: Loader,
        loss: Loss,
        augmentation: Augmentation | None,
        checkpoint: Path,
        world: World,
        callback: Callback | None = None,
    ) -> None:
        self.model = model
        self.loader = loader
        self.recipe = loader.recipe
        self.loss = loss.to(world.device) if isinstance(loss, nn.Module) else loss
        self.augmentation = augmentation
        self.world = world
        self.callback = callback
        self.precision = speed.half_precision(model, world.device)

        soft_targets = loader.dataset.soft_targets
        learner: nn.Module = Student(model, soft_targets.dimensions) if soft_targets else model
        learner.to(world.device).train()
        if world.device.type != "cuda":
            speed.tune_for_cpu(model)
        self.first_batch = loader.batch(0, 0, world.size)
        check_wiring(learner, self.batch_loss, self.first_batch)
        self.optimizer = make_optimizer(learner, model.body_parameters(), self.recipe)
        self.scaler = torch.GradScaler(world.device.type, enabled=self.precision == torch.float16)
        self.average = WeightAverage(model, self.recipe.average_weights) if self.recipe.average_weights else None
        modules = nn.ModuleList([learner, self.average] if self.average else [learner])
        self.checkpoint = Checkpoint(checkpoint, modules, self.optimizer, self.scaler)
        self.state = self.checkpoint.restore()

        # A user's own network may take another way through its code at each step, so it is not recorded.
        if world.device.type == "cuda" and isinstance(model, Model) and isinstance(model.predictor, Predictor):
            learner = self._recorded(learner)
        warnings.filterwarnings("ignore", "Grad strides do not match")  # those of a 1x1 kernel, which mean the same
        self.learner = nn.parallel.DistributedDataParallel(learner) if world.size > 1 else learner

    @property
    def best_model(self) -> AnyModel:
        """The model to validate and export: the moving average, if there is one."""
        return self.average.module if self.average else self.model

    def batch_loss(self, learner: nn.Module, batch: Batch) -> Tensor:
        """The mean loss of a batch, after its augmentation."""
        batch = augment(batch.to(self.world.device), self.recipe)
        waves = batch.waves
        targets = batch.targets
        if self.augmentation:
            # It sees 0 for a NaN target, which stays unknown unless it is given a label.
            waves, augmented = self.augmentation(waves, targets.nan_to_num())
            targets = augmented.masked_fill(targets.isnan() & (augmented == 0), torch.nan)
        with self._autocast():
            if self.loader.dataset.soft_targets:
                logits, further_loss = learner(waves, batch.embeddings)
            else:
                logits = learner(waves)
                further_loss = 0
        copies = len(logits) // len(waves)  # multi-sample dropout
        return mean_loss(self.loss, logits, targets.repeat(copies, 1), batch.weights.repeat(copies)) + further_loss

    def step(self, batch: Batch) -> Tensor:
        """One update. Returns the loss, without waiting for it."""
        recipe = self.recipe
        state = self.state
        # The same step draws the same numbers after a resume.
        torch.manual_seed(np.random.SeedSequence([self.loader.seed, state.step, self.world.rank]).generate_state(1)[0])
        body_share = recipe.pretrained_rate if state.step >= recipe.freeze_steps else 0
        for group in self.optimizer.param_groups:
            group["lr"] = state.learning_rate(recipe) * (body_share if group["pretrained"] else 1)
        loss = self.batch_loss(self.learner, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if recipe.clip_gradients:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.learner.parameters(), recipe.clip_gradients)
        self.scaler.step(self.optimizer)  # which skips a step that overflowed
        self.scaler.update()
        state.step += 1
        if recipe.steps:
            state.done = max(state.done, state.step / recipe.steps)
        if self.average:
            self.average.update(state.step)
        return loss.detach()

    def fit(self, deadline: float, session_end: float = math.inf) -> None:
        """Train until the schedule ends or the time is up, and leave a checkpoint. Times are `time.monotonic`'s.

        A schedule that goes by time is fitted to `deadline`. `session_end` only ever interrupts it.
        """
        recipe = self.recipe
        state = self.state
        world = self.world
        validation_batches = len(self.loader.dataset.validation.clips) / recipe.batch_size * world.size
        clock = Clock(deadline, session_end, validation_batches)
        may_shorten = not recipe.steps or (recipe.finish_in_time and recipe.schedule == "cosine")
        goes_by_time = may_shorten and deadline < math.inf
        left_at_start = 1 - state.done
        saved_at = time.monotonic()
        bar = tqdm(
            total=1000,
            initial=int(1000 * state.done),
            disable=world.rank > 0,
            mininterval=5,
            smoothing=0,
            bar_format=_BAR,
        )
        with contextlib.closing(self.batches()) as batches, bar:
            while True:
                now = time.monotonic()
                if goes_by_time and clock.knows_pace:
                    state.done = max(state.done, 1 - left_at_start * clock.share_left())
                can_validate, state.done = world.broadcast((clock.can_validate(), state.done))
                is_due = state.validation_is_due(recipe)
                if is_due and not can_validate:
                    break  # resuming starts with this validation
                if is_due:
                    self.validate()
                    clock.validation_s = time.monotonic() - now
                if state.done >= 1 or not world.broadcast(clock.can_step()):
                    break
                if world.rank == 0 and (is_due or now - saved_at > CHECKPOINT_EVERY_S):
                    self.checkpoint.save(state)
                    saved_at = now
                loss = self.timed_steps(batches, clock)
                bar.set_postfix_str(f"step {state.step}, loss {loss:.3f}", refresh=False)
                bar.update(int(1000 * state.done) - bar.n)
            if goes_by_time and clock.knows_pace and deadline <= session_end:
                state.done = 1.0  # its time is up, which is all that its schedule asks
            bar.update(int(1000 * state.done) - bar.n)
        if world.rank == 0:
            self.checkpoint.save(state)

    def batches(self) -> Generator[Batch, None, None]:
        """This process's, from the next step on."""
        rank, size, device = self.world
        return self.loader.batches(self.state.step, speed.reader_count(device, size), rank, size, device.type == "cuda")

    def timed_steps(self, batches: Iterator[Batch], clock: Clock) -> float:
        """One step, or under fp16 or on a GPU a stretch of them. Returns their mean loss."""
        state = self.state
        began = time.monotonic()
        undo_overflow = speed.norm_snapshot(self.checkpoint.modules) if self.scaler.is_enabled() else None
        queues = (self.world.device.type == "cuda" or undo_overflow) and clock.knows_pace
        queued = []
        for _ in range(speed.GPU_STRETCH if queues else 1):
            asked = time.monotonic()
            batch = next(batches)
            state.waited += time.monotonic() - asked
            with speed.cudnn_tuning():
                queued.append(self.step(batch))
            if state.validation_is_due(self.recipe):
                break
        losses = self.world.mean(torch.stack(queued))
        finite = losses[np.isfinite(losses)]
        if len(finite) < len(losses):
            if not undo_overflow or len(losses) - len(finite) == speed.GPU_STRETCH:
                raise KitError(f"The loss became {losses.sum()} by step {state.step}. Try a lower learning_rate.")
            undo_overflow()
        seconds = time.monotonic() - began
        loss = float(finite.sum() / max(1, len(finite)))
        clock.count_step(seconds / len(losses))
        state.seconds += seconds
        state.loss_sum += loss * len(losses)
        return loss

    def validate(self) -> None:
        """Add a row to the history."""
        scores = self._held_out_scores() if self.world.rank == 0 else (None, None)
        self.state.record(self.recipe, *self.world.broadcast((self.state.mean_loss, *scores)))
        if self.callback and self.world.rank == 0:
            self.callback(dict(self.state.history[-1]))

    @torch.no_grad()
    def _held_out_scores(self) -> tuple[float | None, float | None]:
        model = self.best_model.eval()
        logits = []
        targets = []
        for batch in self.loader.validation_batches(speed.reader_count(self.world.device, self.world.size)):
            batch = batch.to(self.world.device)
            with self._autocast() if self.precision != torch.float16 else contextlib.nullcontext():
                # In parts, since recorded graphs do not give back the memory of training.
                logits += [model(waves) for waves in batch.waves.chunk(4)]
            targets.append(batch.targets)
        self.model.train()
        if not logits:
            return None, None
        return held_out_scores(self.loss, torch.cat(logits), torch.cat(targets), self.recipe.batch_size)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.precision, self.precision is not None, cache_enabled=False)

    def _recorded(self, learner: nn.Module) -> nn.Module:
        batch = self.first_batch.to(self.world.device)
        inputs = (batch.waves, batch.embeddings) if self.loader.dataset.soft_targets else (batch.waves,)
        with speed.cudnn_tuning():
            return speed.Replayed(learner, inputs, self._autocast())


def make_optimizer(learner: nn.Module, body: list[nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    """Adam, in groups by whether a weight is of the pretrained body, and whether it decays. Norms and biases do not."""
    in_body = set(map(id, body))
    by_kind = defaultdict(list)
    for parameter in learner.parameters():
        if parameter.requires_grad:
            by_kind[id(parameter) in in_body, parameter.ndim > 1].append(parameter)
    groups = [
        {"params": parameters, "pretrained": is_pretrained, "weight_decay": recipe.weight_decay if decays else 0.0}
        for (is_pretrained, decays), parameters in sorted(by_kind.items(), reverse=True)  # as checkpoints count them
    ]
    return torch.optim.Adam(groups, decoupled_weight_decay=recipe.optimizer == "adamw", fused=True)
