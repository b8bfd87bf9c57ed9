"""How long the command takes to start, against importing torch."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import Race


def main() -> None:
    vcc = Path(sys.executable).with_name("vcc")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lexicon.csv").write_text("word,x,y,z\na,1,1,0\nb,0,1,1\nc,2,0,1\n")
        run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        import_torch = partial(run, [sys.executable, "-c", "import torch"])
        for arguments, target in (("--help", 1), ("solve lexicon.csv", 0.5)):
            race = Race.of(partial(run, [vcc, *arguments.split()]), import_torch)
            race.report(f"vcc {arguments}, against import torch", target)
