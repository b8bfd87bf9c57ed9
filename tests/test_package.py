"""The public surface, its docstrings, and what importing loads. import-linter checks the layers."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from parts import IGNORED

import vcc_lightning as vcc


class ProgressAllowed(doctest.OutputChecker):
    """A line that trains may print its progress, which the examples leave out."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def test_the_package_and_its_help_load_no_torch():
    script = "import sys; from vcc_lightning.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_resolves():
    assert [getattr(vcc, name).__name__ for name in vcc.__all__] == vcc.__all__


@pytest.mark.filterwarnings(IGNORED)
@pytest.mark.parametrize("name", vcc.__all__)
def test_a_public_name_explains_its_arguments_and_its_example_runs(name):
    public = getattr(vcc, name)
    text = inspect.getdoc(public)
    arguments = inspect.signature(public).parameters.keys() - {"args", "kwargs"}
    assert arguments <= set(re.findall(r"^    (\w+): ", text, re.MULTILINE))

    names = {"vcc": vcc, "torch": torch, "Trainer": Trainer}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(ProgressAllowed()).run(examples)
    assert attempted and not failed and examples.examples[-1].want


def test_lightnings_private_names_are_in_one_file():
    private = re.compile(r"\b(trainer|strategy|loop|connector|given)\)?\._(?!_)|from lightning\S* import .*\b_")
    files = Path(vcc.__file__).parent.rglob("*.py")
    assert {path.name for path in files if private.search(path.read_text("utf-8"))} == {"_lightning.py"}
