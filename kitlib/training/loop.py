"""The training loop."""

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from kitlib.base.errors import KitError, listing
from kitlib.base.parallel import usable_cores
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.fast_step import speed_up
from kitlib.training.augment import Batch, augment
from kitlib.training.average import WeightAverage
from kitlib.training.checkpoint import TrainingState, restore_checkpoint, save_checkpoint
from kitlib.training.clock import Clock
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.losses import Loss, held_out_scores, ignoring_unknown
from kitlib.training.replay import Replayed
from kitlib.training.student import Student

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # waves and targets
Callback = Callable[[dict[str, float | None]], object]  # a row of the history
CHECKPOINT_EVERY_S = 600
GPU_STRETCH = 20  # steps that are queued on a GPU before the host waits for their losses
_MOST_READERS = 12
_PRETRAINED = ("predictor.body.", "frontend.band_norm.")


def half_precision(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """What the predictor is trained in: bf16 where that is faster, or else fp16 on a GPU."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # On a CPU it pays only for wide, dense convolutions: ResNet-18's step takes 0.6 of the time, EfficientNet's 1.2.
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    is_dense = all(layer.groups == 1 for layer in layers) and any(layer.in_channels >= 128 for layer in layers)
    return torch.bfloat16 if is_dense and torch.cpu._is_avx512_bf16_supported() else None


def _tuning() -> contextlib.AbstractContextManager:
    """cuDNN's search for its fastest kernels. It is for training's one shape, since each takes up to half a minute."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


class Trainer:
    """One process's model and optimiser. Resumes from `checkpoint` if that exists."""

    def __init__(
        self,
        model: AnyModel,
        loader: Loader,
        loss: Loss,
        extra: Augmentation | None,
        checkpoint: Path,
        world: World,
        callback: Callback | None = None,
    ) -> None:
        self.loader, self.recipe, self.extra, self.callback = loader, loader.recipe, extra, callback
        self.checkpoint, self.world, self.on_gpu = checkpoint, world, world.device.type == "cuda"
        self.loss = loss.to(world.device) if isinstance(loss, nn.Module) else loss
        cores = usable_cores() // world.size  # without a GPU, most are for the model
        self.readers = min(_MOST_READERS, max(2, cores) if self.on_gpu else max(1, cores // 4))
        self.precision, teacher = half_precision(model, world.device), loader.dataset.teacher
        self.model = model
        self.learner = (Student(model, len(teacher.mean_direction)) if teacher else model).to(world.device).train()
        if not self.on_gpu:
            speed_up(model)
        self.check_wiring()
        recipe = self.recipe
        learnt = [(name.removeprefix("model."), p) for name, p in self.learner.named_parameters() if p.requires_grad]
        groups = [
            {"params": params, "pretrained": pretrained, "weight_decay": recipe.weight_decay * decays}
            for pretrained in (True, False)
            for decays in (True, False)
            if (params := [p for n, p in learnt if n.startswith(_PRETRAINED) == pretrained and (p.ndim > 1) == decays])
        ]
        self.learnt = [parameter for _, parameter in learnt]
        self.optimizer = torch.optim.Adam(groups, decoupled_weight_decay=recipe.optimizer == "adamw", fused=True)
        self.scaler = torch.GradScaler(world.device.type, enabled=self.precision == torch.float16)
        self.average = WeightAverage(model, recipe.average_weights) if recipe.average_weights else None
        self.models = nn.ModuleList([self.learner, *filter(None, [self.average])])
        self.stored = (self.models, self.optimizer, self.scaler)
        self.state = restore_checkpoint(checkpoint, *self.stored) if checkpoint.exists() else TrainingState()
        # A user's own predictor may take another way through its code at each step.
        fastest = self._recorded() if self.on_gpu and isinstance(model.predictor, Predictor) else self.learner
        warnings.filterwarnings("ignore", "Grad strides do not match")  # those of a 1x1 kernel, which mean the same
        self.synced = nn.parallel.DistributedDataParallel(fastest) if world.size > 1 else fastest

    def _recorded(self) -> nn.Module:
        batch = self.loader.batch(0, self.world.rank, self.world.size).to(self.world.device)
        inputs = (batch.waves, batch.embeddings) if self.loader.dataset.teacher else (batch.waves,)
        with _tuning():
            return Replayed(self.learner, inputs, self._autocast())

    @property
    def result(self) -> AnyModel:
        """The model to validate and export."""
        return self.average.module if self.average else self.model

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.precision, self.precision is not None, cache_enabled=False)

    def batch_loss(self, learner: nn.Module, batch: Batch) -> Tensor:
        batch = augment(batch.to(self.world.device), self.recipe)
        waves, targets = batch.waves, batch.targets
        if self.extra:
            waves, known = self.extra(waves, targets.nan_to_num())
            targets = known.masked_fill(targets.isnan() & (known == 0), torch.nan)
        with self._autocast():
            logits, distance = learner(waves, batch.embeddings) if self.loader.dataset.teacher else (learner(waves), 0)
        copies = len(logits) // len(waves)  # multi-sample dropout
        losses = ignoring_unknown(self.loss, logits, targets.repeat(copies, 1))
        return (losses * batch.weights.repeat(copies)).mean() + distance

    def step(self, batch: Batch) -> Tensor:
        """One update. Returns the loss, without waiting for it."""
        recipe, state = self.recipe, self.state
        torch.manual_seed(np.random.SeedSequence([self.loader.seed, state.step, self.world.rank]).generate_state(1)[0])
        pretrained_rate = recipe.pretrained_rate * (state.step >= recipe.freeze_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = state.learning_rate(recipe) * (pretrained_rate if group["pretrained"] else 1)
        loss = self.batch_loss(self.synced, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if recipe.clip_gradients:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.learnt, recipe.clip_gradients)
        self.scaler.step(self.optimizer)  # which skips a step that overflowed
        self.scaler.update()
        state.step += 1
        state.done = max(state.done, state.step / recipe.steps) if recipe.steps else state.done
        if self.average:
            self.average.update(state.step)
        return loss.detach()

    def batches(self) -> Generator[Batch, None, None]:
        """This process's, from the next step on."""
        return self.loader.batches(self.state.step, self.readers, self.world.rank, self.world.size, self.on_gpu)

    def fit(self, deadline: float) -> None:
        """Train until the schedule ends, or up to `deadline` on the monotonic clock, and leave a checkpoint."""
        recipe, state, (rank, world_size, _) = self.recipe, self.state, self.world
        validation_batches = len(self.loader.dataset.validation.clips) / recipe.batch_size * world_size
        clock = Clock(time.monotonic(), deadline, validation_batches)
        saved, left_before = clock.began, 1 - state.done
        by_time = (not recipe.steps or (recipe.finish_in_time and recipe.schedule == "cosine")) and deadline < math.inf
        batches = self.batches()
        bar = tqdm(total=1000, initial=int(1000 * state.done), disable=rank > 0, mininterval=5, smoothing=0,
                   bar_format="{percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left{postfix}")  # fmt: skip
        with contextlib.closing(batches), bar:
            while True:
                now = time.monotonic()
                if by_time and clock.steps > 1:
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
                loss = self.timed_steps(batches, clock)
                bar.set_postfix_str(f"step {state.step}, loss {loss:.3f}", refresh=False)
                bar.update(int(1000 * state.done) - bar.n)
            if by_time and clock.steps > 1:
                state.done = 1.0  # its time is up, which is all that its schedule asks
            bar.update(int(1000 * state.done) - bar.n)
        if rank == 0:
            save_checkpoint(self.checkpoint, state, *self.stored)

    def timed_steps(self, batches: Iterator[Batch], clock: Clock) -> float:
        """One step, or under fp16 or on a GPU a stretch of them. Returns their mean loss."""
        state, began, losses = self.state, time.monotonic(), list[Tensor]()
        may_overflow = self.scaler.is_enabled()
        statistics = [buffer.clone() for buffer in self.models.buffers()] if may_overflow else []
        most = GPU_STRETCH if (self.on_gpu or may_overflow) and clock.steps > 1 else 1
        while len(losses) < most and not (losses and state.validation_is_due(self.recipe)):
            asked = time.monotonic()
            batch = next(batches)
            state.waited += time.monotonic() - asked
            with _tuning():
                losses.append(self.step(batch))
        values = self.world.mean(torch.stack(losses))
        finite = values[np.isfinite(values)]
        if len(finite) < len(values):
            if not may_overflow or (len(values) == GPU_STRETCH and not len(finite)):
                raise KitError(f"The loss became {values.sum()} by step {state.step}. Try a lower learning_rate.")
            for buffer, before in zip(self.models.buffers(), statistics):  # the norms took in the overflow
                buffer.copy_(before)
        seconds, loss = time.monotonic() - began, float(finite.sum() / max(1, len(finite)))
        clock.count_step(seconds / len(losses))
        state.seconds, state.loss_sum = state.seconds + seconds, state.loss_sum + loss * len(losses)
        return loss

    def validate(self) -> None:
        """Add a row to the history."""
        scores = self._held_out_scores() if self.world.rank == 0 else (None, None)
        self.state.record(self.recipe, *self.world.broadcast((self.state.mean_loss, *scores)))
        if self.callback and self.world.rank == 0:
            self.callback(dict(self.state.history[-1]))

    @torch.no_grad()
    def _held_out_scores(self) -> tuple[float | None, float | None]:
        model, outputs = self.result.eval(), []
        for batch in self.loader.validation_batches(self.readers):
            batch = batch.to(self.world.device)
            with self._autocast() if self.precision != torch.float16 else contextlib.nullcontext():
                # In parts, since recorded graphs do not give back the memory of training.
                outputs.append((torch.cat([model(part) for part in batch.waves.chunk(4)]), batch.targets))
        self.model.train()
        return held_out_scores(self.loss, *map(torch.cat, zip(*outputs))) if outputs else (None, None)

    def check_wiring(self) -> None:
        """Before time is spent: the loss is finite, and every weight that inference uses gets a gradient."""
        batch, model = Batch(*(part[:2] for part in self.loader.batch(0))), copy.deepcopy(self.learner)
        names, parameters = zip(*((name, p) for name, p in model.named_parameters() if p.requires_grad))
        used = set[int]()
        for module in model.modules():
            module.register_forward_hook(lambda module, *_: used.update(map(id, module.parameters(recurse=False))))
        with torch.no_grad():
            (model.model if isinstance(model, Student) else model).eval()(batch.waves[:1].to(self.world.device))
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
            self.learner.get_parameter(name).requires_grad_(gradient is not None)
