"""The marginals of the paper's Table 2, each with its trained agents."""

from pathlib import Path

import pandas as pd

from vcc_lightning.callbacks.figures import FIGURE_FILE
from vcc_lightning.reports.page import Picture, Section, Table
from vcc_lightning.studies.jobs import Job, preset_for

COMPONENTS = (1, 3, 5)
_COLUMNS = {
    "cc": "Trained cc",
    "best_teacher_cc": "Best teacher for this learner",
    "best_gaussian_cc": "Best Gaussian pair found",
    "mutual_information": "Mutual information",
}


def jobs(recipe: str) -> list[Job]:
    steps, seconds = (2_000, 22) if recipe == "fast" else (20_000, 170)
    names = (f"gaussian{count}" for count in COMPONENTS)
    return [Job(name, preset_for(name, recipe), (FIGURE_FILE,), steps, seconds) for name in names]


def section(recipe: str, root: Path) -> Section:
    rows, pictures = [], []
    for count, job in zip(COMPONENTS, jobs(recipe), strict=True):
        summary = job.summary(root)
        rows.append({"gaussians": count, "vocabulary_size": len(summary["data_use"])})
        rows[-1] |= {name: summary[name] for name in _COLUMNS}
        caption = " ".join([f"{count} {'Gaussian' if count == 1 else 'Gaussians'}.", *summary["notes"]])
        pictures.append(Picture(job.name, caption, job.file(root, FIGURE_FILE).read_bytes()))
    table = pd.DataFrame(rows)
    shown = table.assign(**{name: table[name].map("{:z.4f}".format) for name in _COLUMNS})
    shown = shown.rename(columns={"gaussians": "Gaussians", "vocabulary_size": "Data, K", **_COLUMNS})
    return Section(
        "Table 2: mixtures of Gaussians",
        "Hypotheses are points in the plane, and each datum means a Gaussian with a diagonal covariance. The "
        "supplement gives these marginals and the training settings but no results, so it has no claim to test here. "
        "Each run stands beside two exact references instead.",
        [Table("table2", "In nats, on 100,000 fresh points.", table, shown), *pictures],
    )
