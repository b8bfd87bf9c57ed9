"""Input past a stated limit is refused before anything is allocated, and a container's limits count."""

import io
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL

import vcc_lightning as vcc
from vcc_lightning._utils.resources import cpu_quota, memory_limit


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model.vocabulary_size 100000", "model.vocabulary_size is 100,000, and the limit is 20,000"),
        ("--data.batch_size 1000000000", "data.batch_size is 1,000,000,000, and the limit is 10,000,000"),
        ("--model.teacher.width 1000000", "model.teacher.width is 1,000,000, and the limit is 50,000"),
        ("--model.learner.depth 100000", "model.learner.depth is 100,000, and the limit is 1,000"),
        ("--model.teacher.depth 1000 --model.teacher.width 50000", "lower model.teacher.width or model.teacher.depth"),
        ("--model.vocabulary_size 20000 --data.batch_size 10000000 --trainer.accelerator cpu", "lower data.batch_size"),
        ("--model.epsilon 1e300", "model.epsilon is 1e+300, and the limit is 1,000,000,000"),
    ],
)
def test_an_oversized_fit_is_refused_by_its_setting(vcc_command, flags, cause):
    outcome = vcc_command(f"fit --config gaussian3 {flags}")
    assert outcome.status == 2 and cause in outcome.err and not Path("logs").exists()


def test_an_oversized_batch_from_python_is_refused():
    with pytest.raises(ValueError, match=r"entries in lexicon is 10,000,000,000"):
        vcc.solve(np.broadcast_to(1.0, (10**6, 100, 100)))
    with pytest.raises(ValueError, match=r"the batch \(.*epsilon \(1000000,\)"):
        vcc.solve(np.ones((100, 100)), epsilon=np.ones(10**6))
    with pytest.raises(ValueError, match=r"epsilon is 1e\+300"):
        vcc.solve([[1, 2], [2, 1]], epsilon=1e300)


def test_an_oversized_sweep_is_refused(vcc_command):
    names = ("model.epsilon", "model.delta", "data.batch_size", "trainer.max_steps")
    Path("s.yaml").write_text("grid:\n" + "".join(f"  {name}: {list(range(1, 101))}\n" for name in names))
    outcome = vcc_command("sweep --config s.yaml")
    assert outcome.status == 2 and "100,000,000 runs, and the limit is 100,000" in outcome.err


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1048576", "job/step/memory.max": "max", "job/step/cpu.max": "50 100"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "1048576",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
            }
            | {"cpu/job/cpu.cfs_quota_us": "50", "cpu/job/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_a_control_groups_limits_are_found(tmp_path, groups, files):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (memory_limit(tmp_path), cpu_quota(tmp_path)) == (2**20, 0.5)
    assert cpu_quota(tmp_path / "elsewhere") == math.inf


def test_escape_codes_in_a_name_are_spelt_out(vcc_command, clusters, no_figures):
    Path("t.csv").write_text(",a\x1b[2J,b\nx,1,2\ny,2,1\n")
    clusters.rename(columns={"x": "x\x1b[2J"}).to_csv("c.csv", index=False)
    for line in ("solve t.csv", "rsa t.csv", "fit --config points --data.path c.csv --trainer.max_steps 1"):
        outcome = vcc_command(line)
        assert r"\x1b[2J" in outcome.out and "\x1b" not in outcome.out + outcome.err


def test_fit_survives_a_console_without_greek(clusters, monkeypatch, no_figures):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    vcc.fit("points", table=clusters.rename(columns={"x": "λ"}), model=SMALL, trainer={"max_steps": 2})
    assert rb"'\u03bb'" in console.buffer.getvalue()
