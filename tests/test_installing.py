"""The package, built and installed into a new environment, and used from an empty folder.

The environment borrows this one's dependencies, so nothing is downloaded.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

import vcc_lightning as vcc

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def wheel(source):
    output_of(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def sdist(source):
    output_of(sys.executable, "-c", "from setuptools.build_meta import *; build_sdist('dist')", cwd=source)
    return next(source.glob("dist/*.tar.gz"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Add the source"]):
        output_of("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(
    scope="module", params=[wheel, *(pytest.param(form, marks=pytest.mark.slow) for form in (sdist, git_url))]
)
def installed(request, tmp_path_factory):
    """The new environment's folders."""
    source, home = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("environment")
    for name in ("vcc_lightning", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    package = request.param(source)
    venv.create(home, symlinks=True)
    folders = {key: Path(path) for key, path in sysconfig.get_paths("venv", {"base": home, "platbase": home}).items()}
    # The editable install's own .pth file is not read from a folder that is added in this way.
    (folders["purelib"] / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output_of(folders["scripts"] / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package)
    shutil.rmtree(source)
    return folders


def test_an_installed_copy_is_whole_and_runs_its_commands(installed):
    package, command = installed["purelib"] / "vcc_lightning", installed["scripts"] / "vcc"
    presets = {"configs" / path for path in files_under(ROOT / "configs")}
    assert files_under(package) == files_under(ROOT / "vcc_lightning") | presets
    assert (package / "py.typed").exists()
    where = output_of(installed["scripts"] / "python", "-c", "import vcc_lightning; print(vcc_lightning.__file__)")
    assert Path(where.strip()).parent == package

    assert output_of(command, "--version") == f"vcc {vcc.__version__}\n"
    assert json.loads(output_of(command, "solve", "--json"))["converged"]

    output_of(command, "fit", "--config", "gaussian1", "--trainer.max_steps", "100")
    assert abs(json.loads(Path("logs/gaussian1/version_0/summary.json").read_text())["cc"]) < 0.05


@pytest.mark.slow
def test_an_installed_copy_starts_a_sweeps_workers(installed):
    command = installed["scripts"] / "vcc"
    with subprocess.Popen([command, "sweep", "--config", "discrete-capacity", "--workers", "1"]) as sweep:
        while sweep.poll() is None and not (has_begun := any(Path("logs/sweeps").rglob("last.ckpt"))):
            time.sleep(0.1)
        sweep.terminate()
    assert has_begun
