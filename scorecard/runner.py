"""Runs one task of one library on fresh processes, and tells an answer from a crash or a hang."""

import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_START_SECONDS = 60
# Ranks that use more than this share of a core are slow, as when they compile a kernel or the
# machine is busy, and not stuck. They get further rounds of the time limit.
_IDLE, _ROUNDS = 0.03, 40


@dataclass(frozen=True)
class Answers:
    """What each rank returned."""

    ranks: list


@dataclass(frozen=True)
class Crash:
    """A rank raised, or died."""

    kind: str
    message: str
    trace: str = ""


@dataclass(frozen=True)
class Hang:
    """These ranks never answered."""

    ranks: list[int]


def preload(modules):
    """Start the server that ranks fork from, so that `modules` are imported only once."""
    _CONTEXT.set_forkserver_preload([__name__, *modules])
    forkserver.ensure_running()


def run(module, task, arguments, worlds, limit):
    """Call `module.task(rank, **arguments)` on `worlds[0]` ranks, then on the next, and so on.

    The last world's answers count. A world hangs if it spends `limit` seconds idle.
    """
    with tempfile.TemporaryDirectory() as folder:
        for restarts, size in enumerate(worlds):
            outcome = _run_world((module, task, arguments), size, restarts, folder, limit)
            if not isinstance(outcome, Answers):
                break
    return outcome


def _run_world(job, size, restarts, folder, limit):
    processes, pipes = [], []
    try:
        for index in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, job, index, size, restarts, folder, limit)
            process = _CONTEXT.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        started = _collect(pipes, processes, _START_SECONDS)
        if not isinstance(started, Answers):  # no fault of the library, so no verdict on it
            raise RuntimeError(f"the ranks for {job[0]} did not start: {started}")
        for pipe in pipes:
            pipe.send("go")
        return _collect(pipes, processes, limit)
    finally:
        for process, pipe in zip(processes, pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _collect(pipes, processes, limit):
    """Wait for a message from each rank. A crash ends the wait: the others may never answer."""
    waiting, messages = {pipe: index for index, pipe in enumerate(pipes)}, [None] * len(pipes)
    for _ in range(_ROUNDS):
        deadline, cpu_before = time.monotonic() + limit, _cpu_seconds(processes)
        while ready := wait(waiting, max(0, deadline - time.monotonic())):
            for pipe in ready:
                index = waiting.pop(pipe)
                messages[index] = _receive(pipe, processes[index], index)
                if isinstance(messages[index], Crash):
                    return messages[index]
            if not waiting:
                return Answers(messages)
        if _cpu_seconds(processes) - cpu_before < _IDLE * limit:
            break
    return Hang(list(waiting.values()))


def _receive(pipe, process, index):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return Crash("died", f"rank {index} ended with status {process.exitcode}")


def _cpu_seconds(processes):
    seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = psutil.Process(process.pid).cpu_times()
            seconds += times.user + times.system
    return seconds


def _serve(pipe, job, index, size, restarts, folder, limit):
    module, task, arguments = job
    gc.freeze()  # a collection would otherwise copy every page that is shared with the server
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        function = getattr(importlib.import_module(module), task)
        rank = _join(index, size, restarts, Path(folder), limit)
        pipe.send("ready")
        pipe.recv()
        pipe.send(function(rank, **arguments))
    except Exception as error:
        pipe.send(Crash(type(error).__name__, str(error), traceback.format_exc()))
    # To leave would close this rank's sockets, and turn another rank's hang into an error.
    with suppress(EOFError):
        pipe.recv()


def _join(index, size, restarts, folder, limit):
    import torch
    import torch.distributed as dist

    from scorecard.inputs import Rank

    torch.set_num_threads(1)
    if size > 1:
        # The trainers find their place in these, as under torchrun, and adopt the open group.
        os.environ.update(
            RANK=str(index),
            LOCAL_RANK=str(index),
            WORLD_SIZE=str(size),
            LOCAL_WORLD_SIZE=str(size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="0",
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )
        dist.init_process_group(
            "gloo",
            init_method=(folder / f"store-{restarts}").as_uri(),
            rank=index,
            world_size=size,
            timeout=timedelta(seconds=_START_SECONDS + _ROUNDS * limit),
        )
    (folder / "run").mkdir(exist_ok=True)
    return Rank(index, size, restarts > 0, folder / "run")
