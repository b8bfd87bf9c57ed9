"""A sweep's page, and the same in short for the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from vcc_lightning import __version__
from vcc_lightning.reports.grids import METRICS, Plot, grid_figure, shown_number
from vcc_lightning.reports.page import Picture, Section, Table, write_report
from vcc_lightning.studies.sweep.claims import NOISE_NATS, better_learners, claims
from vcc_lightning.studies.sweep.grid import Sweep
from vcc_lightning.studies.sweep.table import RUNS_FILE, cell_means
from vcc_lightning.studies.sweep.trial import OUTPUT_FILE

_MOST_PRINTED_CELLS = 60


def report(plan: Sweep, runs: pd.DataFrame, out: Path) -> str:
    """Write the page, with its figures and tables. Returns what to print."""
    axes, finished = list(plan.axes), runs[runs["status"] == "finished"]
    sections, printed = list(_troubles(runs, axes)), []
    if len(finished):
        cells = cell_means(finished, axes)
        plots = plan.plots or _usual_plots(cells)
        drawn = [plot for plot in plots if plot.y in cells and (plot.x is None or plot.x in cells)]
        judged = claims(finished, axes)
        shown = _shown(cells, axes, [plot.y for plot in drawn or _usual_plots(cells)])
        missing = "".join(f" No run has the metrics of the figure {plot.name}." for plot in plots if plot not in drawn)
        sections += [
            Section(
                "Figures",
                f"Points are means over the seeds, and bars one standard deviation.{missing}",
                [Picture(plot.name, plot.caption(cells), grid_figure(cells, plan.labels, plot)) for plot in drawn],
                judged,
            ),
            Section(
                "Cells",
                f"Every run's settings and summary are in {RUNS_FILE}.",
                [Table("cells", "Mean ± standard deviation over the seeds.", cells, shown)],
            ),
            *_better_learners(finished, axes),
        ]
        if len(cells) <= _MOST_PRINTED_CELLS:
            printed.append(_shown(cells, axes, [(drawn or _usual_plots(cells))[0].y]).to_string(index=False))
        printed.append("\n".join([*map(str, judged), *missing.strip().splitlines()]))
    printed += [section.text for section in sections if section.title == "Not converged"]
    text = (
        f"{plan.description.strip()} {len(finished):,} of {len(runs):,} runs finished, with the seeds "
        f"{', '.join(map(str, plan.seeds))}, in vcc_lightning {__version__}. Each has its own folder under runs/."
    )
    write_report(out, f"Sweep: {plan.name}", text.strip(), sections)
    return "".join(f"\n{part}\n" for part in printed if part).rstrip()


def _usual_plots(cells: pd.DataFrame) -> list[Plot]:
    names = ("cc" if "cc" in cells else "loss", "l1_to_exact", "mutual_information")
    return [Plot(name) for name in names if name in cells]


def _shown(cells: pd.DataFrame, axes: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    shown = cells[[*axes, "runs"]].copy()
    for metric in metrics:
        pairs = zip(cells[metric], cells[f"{metric}_sd"], strict=True)
        shown[metric] = [
            shown_number(metric, mean) + ("" if pd.isna(sd) else f" ± {shown_number(metric, sd)}") for mean, sd in pairs
        ]
        for reference in METRICS[metric].references:
            if reference in cells:
                shown[reference] = [shown_number(metric, value) for value in cells[reference]]
    return shown


def _troubles(runs: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    """These come first on the page, since they bear on all that follows."""
    failed = runs.loc[runs["status"] == "failed", [*axes, "seed", "error"]]
    if len(failed):
        text = f"The figures leave these {len(failed):,} out. Each run's {OUTPUT_FILE} has all that it printed."
        yield Section("Failed runs", text, [Table("failed", "Why each failed.", failed, failed)])
    flags = [name for name in ("converged", "references_converged") if name in runs]
    unconverged = runs.loc[runs[flags].eq(False).any(axis=1), [*axes, "seed", *flags]]
    if len(unconverged):
        text = (
            f"In {len(unconverged):,} of {len(runs):,} runs, the training or a reference had NOT converged. They "
            f"count in the means, and their notes in {RUNS_FILE} say more."
        )
        yield Section("Not converged", text, [Table("unconverged", "Which had not.", unconverged, unconverged)])


def _better_learners(finished: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    table = better_learners(finished)[[*axes, "seed", "margin"]]
    if len(table):
        yield Section(
            "Runs that found a better learner",
            "The best Gaussian pair is the result of a search, which has local minima. Given its best teacher, the "
            f"learner of each of these runs beats that pair by more than {NOISE_NATS} nats on the scored points.",
            [
                Table(
                    "better_learners",
                    "By how much, in nats.",
                    table,
                    table.assign(margin=table["margin"].map("{:.4f}".format)),
                )
            ],
        )
