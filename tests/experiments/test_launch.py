"""Two processes on the CPU. One that sleeps stands for one that waits under NCCL, which no error wakes."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from faults import PATIENCE_S, wait_until

import kitlib
from kitlib import KitError
from kitlib.experiments.job import _shared_teacher_pass
from kitlib.experiments.launch import gather, run_distributed
from kitlib.scoring import stored
from kitlib.teachers.teacher import TeacherOutputs
from kitlib.training.checkpoint import checkpoint_step
from kitlib.training.losses import bce

pytestmark = pytest.mark.usefixtures("without_gpu")
BRIEF = kitlib.get_recipe("demo", steps=4, validate_every=2, batch_size=4, validation_clips=2, backgrounds=2)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_error_in_one_process_ends_the_run_with_its_cause_and_checkpoint(demo, tmp_path, capsys, failing_rank):
    checkpoint = tmp_path / "run" / "checkpoint.safetensors"

    def loss(logits, targets):
        if checkpoint.exists():
            if torch.distributed.get_rank() == failing_rank:
                while not list(tmp_path.glob("*.pid")):
                    time.sleep(0.1)
                raise torch.OutOfMemoryError("CUDA out of memory")
            (tmp_path / f"{os.getpid()}.pid").touch()
            time.sleep(PATIENCE_S)
            (tmp_path / "outlived").touch()
            raise TimeoutError
        return bce(logits, targets)

    def augmentation(waves, targets):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # so that both see the checkpoint at the same step
        return waves, targets

    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        kitlib.train(demo, BRIEF, tmp_path / "run", processes=2, loss=loss, augmentation=augmentation)
    (sleeper,) = tmp_path.glob("*.pid")
    assert is_gone(int(sleeper.stem))
    assert not (tmp_path / "outlived").exists()
    assert checkpoint_step(checkpoint) == 2
    assert f"from step 2, in {checkpoint}" in capsys.readouterr().err


def test_a_process_that_is_killed_ends_the_others():
    def work(world, callback):
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(300)

    with pytest.raises(RuntimeError, match="SIGKILL"):
        run_distributed(work, 2)


def test_a_script_needs_no_main_guard_and_its_processes_end_with_it():
    script = """
import os, time
from kitlib.experiments.launch import gather, run_distributed
def work(world, callback):
    pids = gather(os.getpid(), world)
    if world.rank == 0:
        callback(pids)
    time.sleep(300)
run_distributed(work, 2, lambda pids: print(*pids, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        first, second = map(int, parent.stdout.readline().split())
        parent.kill()
    wait_until(lambda: is_gone(first) and is_gone(second))
    assert is_gone(first) and is_gone(second)


def test_under_torchrun_a_process_that_fails_does_not_wait_for_the_others(tmp_path):
    (tmp_path / "script.py").write_text("""
import pathlib, time, torch
from kitlib.experiments.launch import torchrun_world
torch.distributed.destroy_process_group = pathlib.Path("waited").touch
with torchrun_world() as world:
    if world.rank == 1:
        raise ValueError("the cause")
    time.sleep(300)
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "script.py"]
    assert "ValueError: the cause" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert not (tmp_path / "waited").exists()


def test_a_callback_stays_in_this_process(demo, tmp_path):
    lock = threading.Lock()  # as TensorBoard's writer has
    rows = []

    def callback(row):
        with lock:
            rows.append(row)

    run = kitlib.train(demo, BRIEF, tmp_path / "run", processes=2, callback=callback)
    assert len(rows) == 2
    assert rows == run.info["history"]


def test_the_teacher_scores_each_file_once_and_every_process_gets_all(demo, trained, tmp_path, monkeypatch):
    few = dataclasses.replace(demo, recordings=demo.recordings[::8])
    monkeypatch.setattr("kitlib.experiments.train.run_job", lambda job, processes: job)
    job = kitlib.train(few, BRIEF, tmp_path / "run", teacher=trained / "runs/first")

    def work(world, callback):
        with mock.patch.object(stored, "file_timelines", wraps=stored.file_timelines) as network:
            outputs = _shared_teacher_pass(job, job.teachers, world)
        return gather(([call.args[1] for call in network.call_args_list], outputs), world)

    (first_scored, first), (second_scored, second) = run_distributed(work, 2)
    paths = {clip.path for pool in job.dataset.pools for clip in pool.clips}
    alone = TeacherOutputs.compute(job.teachers, paths, job.dataset.classes, None)
    assert sorted(first_scored + second_scored) == sorted(paths)
    assert len(first_scored) - len(second_scored) in (0, 1)
    for outputs in (first, second):
        torch.testing.assert_close([outputs.logits, outputs.embeddings], [alone.logits, alone.embeddings])


def test_own_parts_that_cannot_be_sent_are_named(demo, tmp_path):
    lock = threading.Lock()

    def loss(logits, targets):
        with lock:
            return bce(logits, targets)

    with pytest.raises(KitError, match="cannot be sent to other processes.*lock.*processes=1"):
        kitlib.train(demo, BRIEF, tmp_path / "run", processes=2, loss=loss)
