"""The training loop."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from tqdm import tqdm

from kitlib.base.errors import KitError, listing
from kitlib.base.parallel import usable_cores
from kitlib.competition.metrics import macro_auc
from kitlib.models.fast_step import speed_up
from kitlib.models.model import Model
from kitlib.training.augment import Batch, augment
from kitlib.training.checkpoint import TrainingState, restore_checkpoint, save_checkpoint
from kitlib.training.clock import Clock
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.losses import Loss

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # waves and targets
CHECKPOINT_EVERY_S = 600
_PRETRAINED = ("predictor.body.", "frontend.band_norm.")


class Trainer:
    """One process's model and optimiser. Resumes from `checkpoint` if that exists."""

    def __init__(
        self,
        model: Model,
        loader: Loader,
        loss: Loss,
        extra: Augmentation | None,
        checkpoint: Path,
        world: World,
    ) -> None:
        self.loader, self.recipe, self.loss, self.extra = loader, loader.recipe, loss, extra
        self.checkpoint, self.world, self.on_gpu = checkpoint, world, world.device.type == "cuda"
        self.readers = usable_cores() if self.on_gpu else 1  # threads; on a CPU, the cores are for the model
        self.model = model.to(world.device).train()
        if not self.on_gpu:
            speed_up(model)
        self.check_wiring()
        recipe, learnt = self.recipe, [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        groups = [
            {"params": params, "pretrained": pretrained, "weight_decay": recipe.weight_decay * decays}
            for pretrained in (True, False)
            for decays in (True, False)
            if (params := [p for n, p in learnt if n.startswith(_PRETRAINED) == pretrained and (p.ndim > 1) == decays])
        ]
        self.optimizer = torch.optim.Adam(groups, decoupled_weight_decay=recipe.optimizer == "adamw", fused=True)
        self.scaler = torch.GradScaler(enabled=self.on_gpu)
        # The average takes in the norms' statistics too, so they need no second pass.
        self.average = ModelEmaV3(model, recipe.average_weights, use_warmup=True) if recipe.average_weights else None
        self.stored = (nn.ModuleList([model, *filter(None, [self.average])]), self.optimizer, self.scaler)
        self.state = restore_checkpoint(checkpoint, *self.stored) if checkpoint.exists() else TrainingState()
        self.synced = nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    @property
    def result(self) -> Model:
        """The model to validate and export."""
        return self.average.module if self.average else self.model

    def batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        batch = batch.to(self.world.device)
        waves, targets = augment(batch, self.recipe)
        if self.extra:
            waves, targets = self.extra(waves, targets)
        with torch.autocast(self.world.device.type, torch.float16, enabled=self.on_gpu):
            logits = model(waves)
        copies = len(logits) // len(waves)  # multi-sample dropout
        return (self.loss(logits, targets.repeat(copies, 1)) * batch.weights.repeat(copies)).mean()

    def step(self, batch: Batch) -> Tensor:
        """One update. Returns the loss."""
        recipe, state = self.recipe, self.state
        torch.manual_seed(np.random.SeedSequence([self.loader.seed, state.step, self.world.rank]).generate_state(1)[0])
        pretrained_rate = recipe.pretrained_rate * (state.step >= recipe.freeze_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = state.learning_rate(recipe) * (pretrained_rate if group["pretrained"] else 1)
        loss = self.batch_loss(self.synced, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        state.step += 1
        if self.average:
            self.average.update(self.model, state.step)
        return loss.detach()

    def fit(self, deadline: float) -> None:
        """Train until the schedule ends, or up to `deadline` on the monotonic clock, and leave a checkpoint."""
        recipe, state, (rank, world_size, _) = self.recipe, self.state, self.world
        validation_batches = len(self.loader.dataset.validation.clips) / recipe.batch_size * world_size
        clock = Clock(time.monotonic(), deadline, validation_batches)
        saved, left_before = clock.began, 1 - state.done
        batches = self.loader.batches(state.step, self.readers, rank, world_size)
        bar = tqdm(total=1000, initial=int(1000 * state.done), disable=rank > 0, mininterval=5, smoothing=0,
                   bar_format="{percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left{postfix}")  # fmt: skip
        with contextlib.closing(batches), bar:
            while True:
                now = time.monotonic()
                if not recipe.steps and clock.steps > 1:
                    state.done = max(state.done, 1 - left_before * clock.share_left())
                can_validate, state.done = self.world.broadcast((clock.can_validate(), state.done))
                if due := state.validation_is_due(recipe):
                    if not can_validate:
                        break  # resuming starts with this validation
                    self.validate()
                    clock.validation_s = time.monotonic() - now
                if state.done >= 1 or not self.world.broadcast(clock.can_step()):
                    break
                if rank == 0 and (due or now - saved > CHECKPOINT_EVERY_S):
                    save_checkpoint(self.checkpoint, state, *self.stored)
                    saved = now
                loss = self._timed_step(batches, clock)
                bar.set_postfix_str(f"step {state.step}, loss {loss:.3f}", refresh=False)
                bar.update(int(1000 * state.done) - bar.n)
            if not recipe.steps and clock.steps > 1:
                state.done = 1.0  # its time is up, which is all that its schedule asks
            bar.update(int(1000 * state.done) - bar.n)
        if rank == 0:
            save_checkpoint(self.checkpoint, state, *self.stored)

    def _timed_step(self, batches: Iterator[Batch], clock: Clock) -> float:
        state, asked = self.state, time.monotonic()
        batch = next(batches)
        state.waited += time.monotonic() - asked
        loss = self.world.mean(self.step(batch))
        if not math.isfinite(loss):
            raise KitError(f"The loss became {loss} at step {state.step}. Try a lower learning_rate.")
        seconds = time.monotonic() - asked
        clock.count_step(seconds)
        state.seconds, state.loss_sum = state.seconds + seconds, state.loss_sum + loss
        if self.recipe.steps:
            state.done = state.step / self.recipe.steps
        return loss

    def validate(self) -> None:
        """Add a row to the history. Without held-out recordings the schedule watches the training loss."""
        state = self.state
        loss, auc = self.world.broadcast(self._held_out_scores() if self.world.rank == 0 else (None, None))
        train_loss = self.world.broadcast(state.loss_sum / (state.step - state.validated_at))
        state.loss_sum = 0.0
        state.history.append(
            {"step": state.step, "learning_rate": state.learning_rate(self.recipe), "train_loss": train_loss}
            | {"validation_loss": loss, "validation_auc": auc}
        )
        state.watch(train_loss if loss is None else loss, self.recipe)

    @torch.no_grad()
    def _held_out_scores(self) -> tuple[float | None, float | None]:
        model, outputs = self.result.eval(), []
        for batch in self.loader.validation_batches(self.readers):
            batch = batch.to(self.world.device)
            with torch.autocast(self.world.device.type, torch.float16, enabled=self.on_gpu):
                outputs.append((model(batch.waves), batch.targets))
        self.model.train()
        if not outputs:
            return None, None
        logits, targets = map(torch.cat, zip(*outputs))
        auc = macro_auc(targets.cpu().numpy() > 0, logits.cpu().numpy())
        return self.loss(logits, targets).mean().item(), None if math.isnan(auc) else auc

    def check_wiring(self) -> None:
        """Before time is spent: the loss is finite, and every weight that inference uses gets a gradient."""
        batch, model = Batch(*(part[:2] for part in self.loader.batch(0))), copy.deepcopy(self.model)
        names, parameters = zip(*((name, p) for name, p in model.named_parameters() if p.requires_grad))
        used = set[int]()
        for module in model.modules():
            module.register_forward_hook(lambda module, *_: used.update(map(id, module.parameters(recurse=False))))
        with torch.no_grad():
            model.eval()(batch.waves[:1].to(self.world.device))
        at_inference = [id(parameter) in used for parameter in parameters]
        loss = self.batch_loss(model.train(), batch)
        if not loss.isfinite():
            raise KitError(f"The loss of the first batch is {loss.item()}. Check the loss and the augmentation.")
        gradients = (
            torch.autograd.grad(loss, parameters, allow_unused=True) if loss.requires_grad else [None] * len(names)
        )
        if dead := [name for name, used, gradient in zip(names, at_inference, gradients) if used and gradient is None]:
            raise KitError(
                f"These weights are used at inference, but training gives them no gradient: {listing(dead)}."
            )
        for name, gradient in zip(names, gradients):
            self.model.get_parameter(name).requires_grad_(gradient is not None)
