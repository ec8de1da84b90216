"""Starting the processes that train one model together, or joining those that torchrun has started."""

import atexit
import contextlib
import gc
import math
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import distributed

from kitlib.base.errors import KitError
from kitlib.base.parallel import usable_cores
from kitlib.training.loop import Callback
from kitlib.training.world import World

Result = TypeVar("Result")
Work = Callable[[World, Callback | None], Result]
_PATIENCE = timedelta(minutes=30)  # while rank 0 validates alone. NCCL would wait ten
_parent: Connection  # in a process that `run_distributed` has started


def default_processes(batch_size: int) -> int:
    """One per GPU, as far as they can share a batch evenly."""
    return math.gcd(max(1, torch.cuda.device_count()), batch_size)


def run_distributed(work: Work[Result], processes: int, callback: Callback | None = None) -> Result:
    """Call `work` in each process, and return the first one's result. The `callback` is always called in this one.

    Of several processes, this is none. One that waits under NCCL never learns that another has failed, and cannot
    be woken. So this one watches, and kills them all at the first error.
    """
    if processes == 1:
        return work(World(0, 1, _device(0)), callback)
    if torch.cuda.is_available() and processes > torch.cuda.device_count():
        raise KitError(f"processes={processes} does not fit this machine's {torch.cuda.device_count()} GPUs.")
    try:
        pickled = cloudpickle.dumps(work)  # with what was defined in a notebook's cells
    except Exception as error:  # pickling runs the objects' own code
        raise KitError(f"Your own parts cannot be sent to other processes: {error}. Pass processes=1.") from error
    ours, theirs = multiprocessing.Pipe()
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    pool = ProcessPoolExecutor(processes, initializer=_attach, initargs=(theirs,), env=threads)
    with ours, theirs, tempfile.TemporaryDirectory() as folder, pool:
        address = f"file://{folder}/store"
        try:
            ranks = [pool.submit(_join, pickled, rank, processes, address) for rank in range(processes)]
            _watch(ranks, ours, callback)
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
    return ranks[0].result()


def _watch(ranks: list[Future], rows: Connection, callback: Callback | None) -> None:
    """Pass on the rows of the history until all `ranks` are done, or one has failed."""
    running = set(ranks)
    while running:
        done, running = wait(running, 0.2, FIRST_EXCEPTION)
        while rows.poll():
            row = rows.recv()
            if callback:
                callback(row)
        for rank in done:
            rank.result()


def _attach(parent: Connection) -> None:
    """A process must not go on training when its notebook's kernel is gone."""
    global _parent
    _parent = parent

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            parent.poll(None)  # the parent sends nothing, so this returns when its end is closed
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _join(pickled_work: bytes, rank: int, count: int, address: str) -> Any:
    world = World(rank, count, _device(rank))
    distributed.init_process_group(_backend(), address, _PATIENCE, count, rank)
    result = cloudpickle.loads(pickled_work)(world, _parent.send)
    _leave()
    return result


@contextlib.contextmanager
def torchrun_world() -> Iterator[World]:
    """This process among those that torchrun has started. Without torchrun it is alone, and claims no GPU."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(0, 1, torch.device("cpu"))
        return
    device = _device(int(os.environ["LOCAL_RANK"]))
    if not distributed.is_initialized():  # it stays up: torchrun's store cannot start a second group
        distributed.init_process_group(_backend(), timeout=_PATIENCE)
    atexit.unregister(_leave)
    yield World(distributed.get_rank(), distributed.get_world_size(), device)
    atexit.register(_leave)


def gather(value: Result, world: World) -> list[Result]:
    """Every process's value, on every process."""
    values = [value] * world.size
    if world.size > 1:
        distributed.all_gather_object(values, value)
    return values


def _leave() -> None:
    """Stop the group's threads. One that frees a tensor while Python shuts down aborts the process.

    Never after an error: under NCCL this waits for the others, which are waiting for this process's gradients.
    """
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
