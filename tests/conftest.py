import gc
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import skip_figures
from hypothesis import settings

from vcc_lightning.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise each full collection walks all that torch and Lightning imported.
    gc.freeze()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def folder(self):
        """The folder of the newest run."""
        return max(
            (path.parent for path in Path().glob("**/version_*/config.yaml")),
            key=lambda path: (path / "config.yaml").stat().st_mtime_ns,
        ).resolve()

    @property
    def summary(self):
        assert self.status == 0, self.err
        return json.loads((self.folder / "summary.json").read_text())


@pytest.fixture
def real_data():
    if "VCC_REAL_DATA" not in os.environ:
        pytest.skip("set VCC_REAL_DATA to the folder with the real data sets (docs/background/results.md)")
    return Path(__file__).parents[1] / os.environ["VCC_REAL_DATA"]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_figures(monkeypatch):
    skip_figures(monkeypatch.setattr)


@pytest.fixture
def vcc_command(capsys):
    """Runs a command line through the real entry point."""

    def run(line):
        capsys.readouterr()
        status = main(shlex.split(line))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def clusters():
    """Three round clusters far apart, in columns of very different scales."""
    rng = np.random.default_rng(0)
    label = np.arange(300) % 3
    points = np.array([[0, 0], [10, 0], [0, 10]])[label] + rng.normal(size=(300, 2))
    return pd.DataFrame({"kind": np.array(list("abc"))[label], "x": points[:, 0] / 100, "y": 5000 + 100 * points[:, 1]})
