"""Distributed training on several GPUs or machines: started from a notebook, or by torchrun."""

import atexit
import gc
import math
import os
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.synchronize import Semaphore
from typing import NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import distributed
from torch.multiprocessing import ProcessContext

from kitlib.base.errors import KitError
from kitlib.base.parallel import usable_cores
from kitlib.base.settings import Count, checked

Result = TypeVar("Result")
_PATIENCE = timedelta(minutes=30)  # while rank 0 validates alone. NCCL would wait ten


class World(NamedTuple):
    """This process among those that train one model. Rank 0 keeps the clock and writes the files."""

    rank: int
    size: int
    device: torch.device

    def broadcast(self, value: Result) -> Result:
        """Rank 0's value, on every process."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def mean(self, values: torch.Tensor) -> np.ndarray:
        """The mean of `values` over the processes."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values.cpu().numpy().astype(float) / self.size


def default_processes(batch_size: int) -> int:
    """One per GPU, as far as they can share a batch evenly."""
    return math.gcd(max(1, torch.cuda.device_count()), batch_size)


def run_distributed(work: Callable[[World], Result], processes: int) -> Result:
    """Call `work` in each process, and return this process's result. Under torchrun, its processes are the ones."""
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        rank, count, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        if not distributed.is_initialized():  # it stays up: torchrun's store cannot start a second group
            distributed.init_process_group(_backend(), timeout=_PATIENCE)
            atexit.register(_leave)
        return work(World(rank, count, _device(local_rank)))
    if (processes := checked("processes", processes, Count)) == 1:
        return work(World(0, 1, _device(0)))
    if torch.cuda.is_available() and processes > torch.cuda.device_count():
        raise KitError(f"processes={processes} does not fit this machine's {torch.cuda.device_count()} GPUs.")
    with tempfile.TemporaryDirectory() as folder:
        address = f"file://{folder}/store"
        arrivals = torch.multiprocessing.get_context("spawn").Semaphore(0)
        # cloudpickle carries along what was defined in a notebook's cells.
        arguments = (cloudpickle.dumps(work), processes, address, arrivals)
        others = torch.multiprocessing.spawn(_follow, arguments, processes - 1, join=False)
        try:
            _wait_for(others, arrivals)
            return _join(work, 0, processes, address)
        except RuntimeError:
            others.join(10)  # raises the cause, if another process failed first
            raise
        finally:
            for process in others.processes:
                process.join(10)
                process.kill()


def _wait_for(others: ProcessContext, arrivals: Semaphore) -> None:
    """The group itself would wait half an hour for a process that died while starting."""
    for _ in others.processes:
        while not arrivals.acquire(timeout=0.2):
            if not all(process.is_alive() for process in others.processes):
                for process in others.processes:
                    process.kill()
                raise KitError('A training process died at its start. A script needs `if __name__ == "__main__":`.')


def _follow(index: int, pickled_work: bytes, count: int, address: str, arrivals: Semaphore) -> None:
    work = cloudpickle.loads(pickled_work)
    arrivals.release()
    _join(work, index + 1, count, address)


def _join(work: Callable[[World], Result], rank: int, count: int, address: str) -> Result:
    threads = torch.get_num_threads()
    device = _device(rank)
    torch.set_num_threads(max(1, usable_cores() // count))
    distributed.init_process_group(_backend(), address, _PATIENCE, count, rank)
    try:
        return work(World(rank, count, device))
    except Exception:
        if rank and device.type == "cuda":  # under NCCL, rank 0 may never wake to report it
            traceback.print_exc()
        raise
    finally:
        _leave()
        torch.set_num_threads(threads)


def _leave() -> None:
    """Stop the group's threads. One that frees a tensor while Python shuts down aborts the process."""
    if distributed.is_initialized():
        gc.collect()  # a model in a reference cycle would keep the group alive
        distributed.destroy_process_group()


def _backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def _device(index: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:  # a P100 counts as available, and fails at its first operation
        raise KitError(f"torch {torch.__version__} cannot use this GPU. On Kaggle, choose the T4. ({error})") from error
    return torch.device("cuda", index)
