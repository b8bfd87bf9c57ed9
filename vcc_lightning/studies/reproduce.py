"""`vcc reproduce`: the runs behind the paper's supplement, and a report on its claims."""

import time
from pathlib import Path

from vcc_lightning import __version__
from vcc_lightning.errors import RunError, Stopped
from vcc_lightning.files import shown_path
from vcc_lightning.reports.page import REPORT_FILE, write_report
from vcc_lightning.studies import figure6, gaussians, table1, theorems
from vcc_lightning.studies.folder import claimed_folder
from vcc_lightning.studies.jobs import Job
from vcc_lightning.studies.progress import StudyProgress, duration

_PARTS = {"table1": [table1], "perturbation": [figure6], "gaussians": [gaussians]}
_PARTS["all"] = [table1, figure6, gaussians, theorems]
_RECIPES = {
    "fast": "the fast recipe, which solves for what it can and takes gradient steps for the rest",
    "paper": "the paper's own recipe of gradient steps",
}


def reproduce(study: str, recipe: str, out: Path) -> None:
    with claimed_folder(out, {"study": study, "recipe": recipe}):
        _reproduce(study, recipe, out)


def _reproduce(study: str, recipe: str, out: Path) -> None:
    root, started = out / "runs", time.monotonic()
    jobs = [job for part in _PARTS[study] for job in part.jobs(recipe)]
    waiting = [job for job in jobs if not job.is_finished(root)]
    finished = f", of which {len(jobs) - len(waiting)} finished earlier" if len(waiting) < len(jobs) else ""
    print(f"{len(jobs)} runs in {shown_path(out)}{finished}.", flush=True)
    _run(waiting, root)

    sections = [part.section(recipe, root) for part in _PARTS[study]]
    text = (
        "The supplement of Hao, Jhaveri and Shafto, “Common Ground in Cooperative Communication” (NeurIPS 2023), "
        f"reproduced by vcc_lightning {__version__} with {_RECIPES[recipe]}. The claims are in our words, and so are "
        "the rules that judge them. The folder runs/ holds each run's settings, summary and curves."
    )
    write_report(out, "Common Ground in Cooperative Communication, reproduced", text, sections)
    claims = [claim for section in sections for claim in section.claims]
    for claim in claims:
        print(claim)
    print(f"\nDone in {duration(time.monotonic() - started)}. The report is {shown_path(out / REPORT_FILE)}")


def _run(jobs: list[Job], root: Path) -> None:
    try:
        with StudyProgress(jobs) as progress:
            for job in jobs:
                progress.begin(job)
                job.run(root, progress)
    except (KeyboardInterrupt, Stopped) as error:
        raise RunError("interrupted. The same command picks up where it stopped") from error
    except RunError as error:
        raise RunError(f"{job.name}: {error}. The same command picks up where it stopped") from error
