import subprocess
import sys
from pathlib import Path

import vcc_lightning as vcc

BELOW_LIGHTNING = [
    "objective.py",
    "ranks.py",
    "devices.py",
    "marginals.py",
    "lexicons.py",
    "comparison.py",
    "perturbation.py",
    "pairings.py",
    "usage.py",
    "exact/*",
    "solver/*",
    "calibration/*",
    "agents/*",
    "recipes/*",
    "tables/*",
    "reports/*",
]


def modules_loaded_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_the_package_and_its_help_load_no_torch():
    assert "torch" not in modules_loaded_by("from vcc_lightning.cli import main; main(['--help'])")


def test_the_lower_floors_load_no_lightning():
    root = Path(vcc.__file__).parent
    files = [path for pattern in BELOW_LIGHTNING for path in root.glob(pattern) if not path.name.startswith("_")]
    names = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in files]
    loaded = modules_loaded_by(f"import {', '.join(names)}")
    assert "vcc_lightning.exact.em" in loaded and "lightning" not in loaded


def test_every_public_name_resolves():
    assert [getattr(vcc, name).__name__ for name in vcc.__all__] == vcc.__all__
