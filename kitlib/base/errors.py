"""The error that users can mend, and the wording that goes with it."""

import contextlib
import difflib
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

# What competitors' code calls the kit's settings.
_FIELD_WORDS = {
    "bands": "n_mels mels num_mels mel_bins n_mel",
    "hop": "hop_length hop_size",
    "n_fft": "win_length window_size fft_size nfft",
    "fmin": "f_min",
    "fmax": "f_max",
    "compression": "to_db amplitude_to_db top_db log_mel",
    "predictor": "backbone encoder model model_name arch architecture base_model_name",
    "pooling": "sed head pool gem attention global_pool",
    "drop_path": "stochastic_depth drop_path_rate",
    "dropout": "drop_rate",
    "excerpt_s": "duration period clip_length clip_duration crop crop_length chunk_duration train_duration",
    "secondary_target": "secondary_weight secondary_labels secondary_coef use_secondary",
    "balance": "class_weights sampler upsample oversample balanced",
    "pseudo_share": "pseudo_ratio pseudo_prob pseudo_labels_ratio",
    "n_folds": "folds n_splits num_folds kfold",
    "noise_mix": "background_noise noise_prob add_noise",
    "mixup": "mixup_prob mixup_p mixup_alpha",
    "time_mask": "specaugment spec_augment time_mask_param",
    "band_mask": "freq_mask frequency_mask freq_mask_param",
    "loss": "criterion loss_fn",
    "schedule": "scheduler lr_scheduler warmup",
    "learning_rate": "lr max_lr base_lr",
    "weight_decay": "wd",
    "epochs": "n_epochs num_epochs max_epochs",
    "steps": "iterations max_steps iters",
    "batch_size": "bs",
    "clip_gradients": "grad_clip max_grad_norm gradient_clip_val",
    "pretrained_rate": "backbone_lr encoder_lr",
    "average_weights": "ema ema_decay swa",
    "validate_every": "eval_every val_check_interval",
    "overlap": "tta",
}


class KitError(ValueError):
    """Bad input. The message names the file or setting, and the cause."""


class AudioError(KitError):
    """One file cannot be used."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def check_choice(kind: str, name: object, known: Collection[str]) -> None:
    """Raise unless `name` is one of `known`, naming the nearest one."""
    if name in list(known):
        return
    word = str(name).lower()
    nearest = [ours for ours, others in _FIELD_WORDS.items() if ours in known and word in others.split()]
    nearest += difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {listing(known, 12)}."
    raise KitError(f"Unknown {kind} {name!r}. {hint}")


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def listing_causes(failures: Mapping[Any, str]) -> str:
    """The first few files that failed, each with its cause."""
    return listing((f"{file} ({cause})" for file, cause in failures.items()), 3)


@contextlib.contextmanager
def blaming(what_failed: str) -> Iterator[None]:
    """Turns whatever a user's code raises into a `KitError` with the first cause, and their line."""
    try:
        yield
    except KitError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        first_paragraph = str(cause).strip().split("\n\n")[0][:600]
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if _is_users(frame.filename)]
        place = f" at `{frames[-1].line}`" if frames else ""
        raise KitError(f"{what_failed}: {type(cause).__name__}{place}: {first_paragraph}") from error


def _is_users(filename: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")
    return not filename.startswith(libraries) and "-packages" not in filename
