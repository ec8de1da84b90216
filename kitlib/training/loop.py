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

from kitlib.competition.metrics import macro_auc
from kitlib.errors import KitError, listing
from kitlib.models.model import Model
from kitlib.parallel import usable_cores
from kitlib.training.augment import Batch, augment
from kitlib.training.clock import Clock
from kitlib.training.examples import Examples
from kitlib.training.fast_step import speed_up
from kitlib.training.losses import Loss
from kitlib.training.progress import Progress, restore_checkpoint, save_checkpoint
from kitlib.training.replicas import Replica

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # waves and targets
CHECKPOINT_EVERY_S = 600
_PRETRAINED = ("predictor.body.", "frontend.band_norm.")


class Trainer:
    """One replica's model and optimiser. Resumes from `checkpoint` if that exists."""

    def __init__(
        self,
        model: Model,
        examples: Examples,
        loss: Loss,
        extra: Augmentation | None,
        checkpoint: Path,
        replica: Replica,
    ) -> None:
        self.examples, self.recipe, self.loss, self.extra = examples, examples.recipe, loss, extra
        self.checkpoint, self.replica, self.on_gpu = checkpoint, replica, replica.device.type == "cuda"
        self.readers = usable_cores() if self.on_gpu else 1  # threads; on a CPU, the cores are for the model
        self.model = model.to(replica.device).train()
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
        self.progress = restore_checkpoint(checkpoint, *self.stored) if checkpoint.exists() else Progress()
        self.synced = nn.parallel.DistributedDataParallel(model) if replica.total > 1 else model

    @property
    def result(self) -> Model:
        """The model to validate and export."""
        return self.average.module if self.average else self.model

    def batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        batch = batch.to(self.replica.device)
        waves, targets = augment(batch, self.recipe)
        if self.extra:
            waves, targets = self.extra(waves, targets)
        with torch.autocast(self.replica.device.type, torch.float16, enabled=self.on_gpu):
            logits = model(waves)
        copies = len(logits) // len(waves)  # multi-sample dropout
        return (self.loss(logits, targets.repeat(copies, 1)) * batch.weights.repeat(copies)).mean()

    def step(self, batch: Batch) -> Tensor:
        """One update. Returns the loss."""
        recipe, progress = self.recipe, self.progress
        torch.manual_seed(
            np.random.SeedSequence([self.examples.seed, progress.step, self.replica.rank]).generate_state(1)[0]
        )
        pretrained_rate = recipe.pretrained_rate * (progress.step >= recipe.freeze_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = progress.learning_rate(recipe) * (pretrained_rate if group["pretrained"] else 1)
        loss = self.batch_loss(self.synced, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        progress.step += 1
        if self.average:
            self.average.update(self.model, progress.step)
        return loss.detach()

    def fit(self, deadline: float) -> None:
        """Train until the schedule ends, or up to `deadline` on the monotonic clock, and leave a checkpoint."""
        recipe, progress, (rank, replicas, _) = self.recipe, self.progress, self.replica
        validation_batches = len(self.examples.material.validation.clips) / recipe.batch_size * replicas
        clock = Clock(time.monotonic(), deadline, validation_batches)
        saved, left_before = clock.began, 1 - progress.done
        batches = self.examples.batches(progress.step, self.readers, rank, replicas)
        bar = tqdm(total=1000, initial=int(1000 * progress.done), disable=rank > 0, mininterval=5, smoothing=0,
                   bar_format="{percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left{postfix}")  # fmt: skip
        with contextlib.closing(batches), bar:
            while True:
                now = time.monotonic()
                if not recipe.steps and clock.steps > 1:
                    progress.done = max(progress.done, 1 - left_before * clock.share_left())
                can_validate, progress.done = self.replica.agree((clock.can_validate(), progress.done))
                if due := progress.validation_is_due(recipe):
                    if not can_validate:
                        break  # resuming starts with this validation
                    self.validate()
                    clock.validation_s = time.monotonic() - now
                if progress.done >= 1 or not self.replica.agree(clock.can_step()):
                    break
                if rank == 0 and (due or now - saved > CHECKPOINT_EVERY_S):
                    save_checkpoint(self.checkpoint, progress, *self.stored)
                    saved = now
                loss = self._timed_step(batches, clock)
                bar.set_postfix_str(f"step {progress.step}, loss {loss:.3f}", refresh=False)
                bar.update(int(1000 * progress.done) - bar.n)
            if not recipe.steps and clock.steps > 1:
                progress.done = 1.0  # its time is up, which is all that its schedule asks
            bar.update(int(1000 * progress.done) - bar.n)
        if rank == 0:
            save_checkpoint(self.checkpoint, progress, *self.stored)

    def _timed_step(self, batches: Iterator[Batch], clock: Clock) -> float:
        progress, asked = self.progress, time.monotonic()
        batch = next(batches)
        progress.waited += time.monotonic() - asked
        loss = self.replica.mean(self.step(batch))
        if not math.isfinite(loss):
            raise KitError(f"The loss became {loss} at step {progress.step}. Try a lower learning_rate.")
        seconds = time.monotonic() - asked
        clock.count_step(seconds)
        progress.seconds, progress.loss_sum = progress.seconds + seconds, progress.loss_sum + loss
        if self.recipe.steps:
            progress.done = progress.step / self.recipe.steps
        return loss

    def validate(self) -> None:
        """Add a row to the history. Without held-out recordings the schedule watches the training loss."""
        progress = self.progress
        loss, auc = self.replica.agree(self._held_out_scores() if self.replica.rank == 0 else (None, None))
        train_loss = self.replica.agree(progress.loss_sum / (progress.step - progress.validated_at))
        progress.loss_sum = 0.0
        progress.history.append(
            {"step": progress.step, "learning_rate": progress.learning_rate(self.recipe), "train_loss": train_loss}
            | {"validation_loss": loss, "validation_auc": auc}
        )
        progress.watch(train_loss if loss is None else loss, self.recipe)

    @torch.no_grad()
    def _held_out_scores(self) -> tuple[float | None, float | None]:
        model, outputs = self.result.eval(), []
        for batch in self.examples.validation_batches(self.readers):
            batch = batch.to(self.replica.device)
            with torch.autocast(self.replica.device.type, torch.float16, enabled=self.on_gpu):
                outputs.append((model(batch.waves), batch.targets))
        self.model.train()
        if not outputs:
            return None, None
        logits, targets = map(torch.cat, zip(*outputs))
        auc = macro_auc(targets.cpu().numpy() > 0, logits.cpu().numpy())
        return self.loss(logits, targets).mean().item(), None if math.isnan(auc) else auc

    def check_wiring(self) -> None:
        """Before time is spent: the loss is finite, and every weight that inference uses gets a gradient."""
        batch, model = Batch(*(part[:2] for part in self.examples.batch(0))), copy.deepcopy(self.model)
        names, parameters = zip(*((name, p) for name, p in model.named_parameters() if p.requires_grad))
        used = set[int]()
        for module in model.modules():
            module.register_forward_hook(lambda module, *_: used.update(map(id, module.parameters(recurse=False))))
        with torch.no_grad():
            model.eval()(batch.waves[:1].to(self.replica.device))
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
