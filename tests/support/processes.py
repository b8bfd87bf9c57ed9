"""Commands in processes of their own: as a user starts them, or forked, which spares each the imports."""

import gc
import multiprocessing
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import skip_figures

from vcc_lightning.cli import main

PATIENCE = 240  # seconds, after which a process counts as hung
ON_LOOPBACK_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["vcc_lightning.runs.api", "torch._dynamo", "torch.utils.tensorboard"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Forked:
    """`size` ranks, with the variables that torchrun would give. Each calls `prepare` first."""

    def __init__(self, line, size=1, prepare=None, draws=False):
        self._logs = [Path(tempfile.mkstemp(dir=".", suffix=".log")[1]) for _ in range(size)]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "test"}
        shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        self.processes = []
        for rank, log in enumerate(self._logs):
            variables = ON_LOOPBACK_CPU | (shared | {"RANK": rank, "LOCAL_RANK": rank} if size > 1 else {})
            arguments = (line.replace("{rank}", str(rank)), variables, log, prepare, draws)
            self.processes.append(FORKS.Process(target=_run_rank, args=arguments, daemon=True))
            self.processes[-1].start()

    def send(self, number, rank=0):
        if self.processes[rank].is_alive():
            os.kill(self.processes[rank].pid, number)

    def wait(self):
        try:
            wait_for(lambda: not any(process.is_alive() for process in self.processes))
        finally:
            for process in self.processes:
                process.kill()
        self.statuses = [process.exitcode for process in self.processes]
        # In torch 2.8 Gloo itself prints a line on each rank.
        self.outputs = [re.sub(r"\[Gloo\] Rank .*\n", "", log.read_text()) for log in self._logs]
        return self

    def succeed(self):
        """The first rank's output. The others must have none."""
        assert not any(self.wait().statuses) and not any(self.outputs[1:]), self.outputs
        return self.outputs[0]


def _run_rank(line, variables, log, prepare, draws):
    # A collection would copy every page that the fork shares.
    gc.freeze()
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if not draws:
        skip_figures()
    if prepare:
        prepare()
    sys.exit(main(shlex.split(line)))


def started(line, variables=ON_LOOPBACK_CPU, **options):
    """`python -m` and `line`, in a process group of its own. Its output ends only when all its children have."""
    return subprocess.Popen(
        [sys.executable, "-m", *shlex.split(line)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def on_two_nodes(line, variables=(ON_LOOPBACK_CPU, ON_LOOPBACK_CPU)):
    """Two torchrun agents on loopback, with one process each."""
    torchrun = f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    return [started(f"{torchrun} --node-rank {node} -m vcc_lightning {line}", variables[node]) for node in (0, 1)]


def finished(process):
    """Its status and its output."""
    try:
        output = process.communicate(timeout=PATIENCE)[0]
    finally:
        process.kill()
    return process.returncode, output
