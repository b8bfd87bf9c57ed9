import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vcc_lightning as vcc

PACKAGE = Path(vcc.__file__).parent
MANUAL = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
# The diagram's names, top floor first.
ON_LIGHTNING, BELOW_LIGHTNING = (
    ", ".join(re.findall(r"^[│▼] (.*?)  ", half, re.MULTILINE)).split(", ") for half in MANUAL.split("├")
)
FLOORS = ON_LIGHTNING + BELOW_LIGHTNING
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}


def files_of(floor):
    return sorted((PACKAGE / floor).rglob("*.py")) or [PACKAGE / f"{floor}.py"]


def imports_of(path):
    """As lists of names, those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def modules_loaded_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_every_part_has_a_floor():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"__init__", "__main__"} == set(FLOORS)


@pytest.mark.parametrize("floor", FLOORS)
def test_imports_point_down(floor):
    allowed = {"__version__", *FLOORS[FLOORS.index(floor) :]}
    for path in files_of(floor):
        for top, *rest in imports_of(path):
            assert top != "vcc_lightning" or (rest and rest[0] in allowed), f"{path} imports {'.'.join(rest)}"
            assert top not in LIGHTNING or floor in ON_LIGHTNING, f"{path} imports {top}"


def test_the_lower_floors_load_no_lightning():
    files = [path.relative_to(PACKAGE.parent) for floor in BELOW_LIGHTNING for path in files_of(floor)]
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in files]
    loaded = modules_loaded_by(f"import {', '.join(names)}")
    assert "vcc_lightning.exact.em" in loaded and not LIGHTNING & set(loaded)


def test_the_package_and_its_help_load_no_torch():
    assert "torch" not in modules_loaded_by("from vcc_lightning.cli import main; main(['--help'])")


def test_every_public_name_resolves():
    assert [getattr(vcc, name).__name__ for name in vcc.__all__] == vcc.__all__


def test_lightnings_private_names_are_in_one_file():
    private = re.compile(r"\b(trainer|strategy|loop|connector|given|parser)\)?\._(?!_)|from lightning\S* import .*\b_")
    files = [path for floor in ON_LIGHTNING for path in files_of(floor)]
    # help.py reaches into argparse, and not into Lightning.
    assert {path.name for path in files if private.search(path.read_text("utf-8"))} == {"internals.py", "help.py"}
