"""A sweep's page, and the same in short for the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from vcc_lightning import __version__
from vcc_lightning.reports.grids import grid_figure
from vcc_lightning.reports.page import Picture, Section, Table, write_report
from vcc_lightning.reports.plots import Plot, shown_number
from vcc_lightning.studies.sweep.claims import NOISE_NATS, better_learners, claims
from vcc_lightning.studies.sweep.grid import Sweep
from vcc_lightning.studies.sweep.table import RUNS_FILE, cell_means, with_values
from vcc_lightning.studies.sweep.trial import OUTPUT_FILE, Trial

_MOST_PRINTED_CELLS = 60
# An earlier report may have left them, and they would speak of runs that have since been mended.
_OCCASIONAL_TABLES = ("failed", "unconverged", "better_learners", "claims")
_POINTS_AND_BARS = "Points are means over the seeds, and bars reach one standard deviation each way."


def report(plan: Sweep, trials: Sequence[Trial], runs: pd.DataFrame, out: Path) -> str:
    """Write the page, with its figures and tables. Returns what to print."""
    axes, finished = list(plan.axes), runs[runs["status"] == "finished"]
    for name in _OCCASIONAL_TABLES:
        (out / f"{name}.csv").unlink(missing_ok=True)
    # These come first, since they bear on all that follows.
    sections = [*_failed(runs, axes), *_unconverged(runs, axes)]
    printed = [section.text for section in sections]
    if len(finished):
        cells, judged = cell_means(finished, axes), claims(with_values(finished, trials, axes), axes)
        main = [name for name in ("cc" if "cc" in cells else "loss", "l1_to_exact") if name in cells]
        plots = plan.plots or [Plot(name) for name in (*main, "mutual_information")]
        drawn = [plot for plot in plots if plot.y in cells and (plot.x is None or plot.x in cells)]
        missing = [f"No run has the metrics for the figure {plot.name}." for plot in plots if plot not in drawn]
        pictures = [Picture(plot.name, plot.caption(cells), grid_figure(cells, plan.labels, plot)) for plot in drawn]
        shown = _shown(cells, axes, [*main, *(plot.y for plot in drawn)])
        table = Table("cells", "Mean ± standard deviation over the seeds.", cells, shown)
        sections += [
            Section("Figures", " ".join([_POINTS_AND_BARS, *missing]), pictures, judged),
            Section("Cells", f"Every run's settings and summary are in {RUNS_FILE}.", [table]),
            *_better_learners(finished, axes),
        ]
        brief = _shown(cells, axes, main).to_string(index=False, max_rows=_MOST_PRINTED_CELLS)
        printed = [brief, "\n".join(map(str, judged)), *missing, *printed]
    text = (
        f"{plan.description.strip()} {len(finished):,} of {len(runs):,} runs finished, with the seeds "
        f"{', '.join(map(str, plan.seeds))}, in vcc_lightning {__version__}. Each has its own folder under runs/."
    )
    write_report(out, f"Sweep: {plan.name}", text.strip(), sections)
    return "".join(f"\n{part}\n" for part in printed if part).rstrip()


def _shown(cells: pd.DataFrame, axes: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """The first metric has its reference beside it."""
    shown = cells[[*axes, "runs"]].copy()
    for metric in dict.fromkeys(metrics):
        pairs = zip(cells[metric], cells[f"{metric}_sd"], strict=True)
        shown[metric] = [
            shown_number(metric, mean) + ("" if pd.isna(sd) else f" ± {shown_number(metric, sd)}") for mean, sd in pairs
        ]
        for reference in Plot(metric).references(cells) if metric == metrics[0] else ():
            shown[reference] = [shown_number(metric, value) for value in cells[reference]]
    return shown


def _failed(runs: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    failed = runs.loc[runs["status"] == "failed", [*axes, "seed", "error"]]
    if len(failed):
        text = (
            f"The means leave out the runs that failed. The {OUTPUT_FILE} in each one's folder has all that it printed."
        )
        yield Section("Failed runs", text, [Table("failed", "Why each failed.", failed, failed)])


def _unconverged(runs: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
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
