"""A report as one HTML file that needs no other, with its tables and figures also saved beside it."""

import base64
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from vcc_lightning.files import replacing
from vcc_lightning.reports.saving import save_png
from vcc_lightning.reports.terminal import wrapped
from vcc_lightning.tables.writing import write_csv

REPORT_FILE = "report.html"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de; }
figure { margin: 1.5rem 0; }
figcaption, small { color: #57606a; }
figcaption { font-size: 0.9rem; margin-top: 0.4rem; }
img { max-width: 100%; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.4rem 0.7rem; text-align: left; vertical-align: top; border-bottom: 1px solid #d0d7de; }
th { background: #f6f8fa; }
.numbers td { white-space: nowrap; }
.claims { min-width: 40rem; }
.claims td:nth-child(2), .claims td:nth-child(3) { width: 38%; }
.verdict { padding: 0.1rem 0.5rem; border-radius: 0.3rem; font-weight: 600; white-space: nowrap; }
.agrees { background: #dafbe1; } .partly { background: #fff8c5; } .differs { background: #ffebe9; }
"""


@dataclass(frozen=True)
class Claim:
    source: str
    says: str
    measured: str
    rule: str  # when a case counts as agreeing
    cases: Sequence[bool]

    @property
    def verdict(self) -> str:
        return "agrees" if all(self.cases) else "partly" if any(self.cases) else "differs"

    def __str__(self) -> str:
        return wrapped(f"{self.verdict:<9}{self.source}: {self.says}\n{'':<9}{self.measured}", indent=9)


@dataclass(frozen=True)
class Table:
    name: str  # of its CSV file
    caption: str
    values: pd.DataFrame  # with every digit, for the file
    shown: pd.DataFrame | None  # as text, for the page. None saves the file alone


@dataclass(frozen=True)
class Picture:
    name: str  # of its PNG file
    caption: str
    image: Figure | bytes


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    exhibits: Sequence[Table | Picture]
    claims: Sequence[Claim] = ()


def span(values: Collection[float], form: str = ".1e") -> str:
    """The range of some measurements, for a claim."""
    return " to ".join(dict.fromkeys(f"{value:{form}}" for value in (min(values), max(values))))


def write_report(folder: Path, title: str, text: str, sections: Sequence[Section]) -> None:
    """The claims of all the sections come first. The page is written last, so that it marks a finished report."""
    body = [f"<h1>{escape(title)}</h1>", f"<p>{escape(text)}</p>"]
    if claims := [claim for section in sections for claim in section.claims]:
        body += ["<h2>Claims</h2>", _claims(claims, folder)]
    for section in sections:
        body += [f"<h2>{escape(section.title)}</h2>", f"<p>{escape(section.text)}</p>"]
        body += [
            _table(item, folder) if isinstance(item, Table) else _picture(item, folder) for item in section.exhibits
        ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    lines = ["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>", ""]
    with replacing(folder / REPORT_FILE) as file:
        file.write("\n".join(lines).encode())


def _claims(claims: Sequence[Claim], folder: Path) -> str:
    columns = ("source", "says", "measured", "rule", "verdict")
    write_csv(
        pd.DataFrame({name: [getattr(claim, name) for claim in claims] for name in columns}), folder / "claims.csv"
    )
    rows = (
        f"<tr><td>{escape(claim.source)}</td><td>{escape(claim.says)}</td>"
        f"<td>{escape(claim.measured)}<br><small>It agrees if {escape(claim.rule)}.</small></td>"
        f'<td><span class="verdict {claim.verdict}">{claim.verdict}</span></td></tr>'
        for claim in claims
    )
    header = "".join(f"<th>{name}</th>" for name in ("Where", "What it says", "What we measured", "Verdict"))
    return f'<div class="scroll"><table class="claims"><tr>{header}</tr>{"".join(rows)}</table></div>'


def _table(table: Table, folder: Path) -> str:
    write_csv(table.values, folder / f"{table.name}.csv")
    cells = "" if table.shown is None else table.shown.to_html(index=False, border=0, classes="numbers", justify="left")
    return f'<figure><div class="scroll">{cells}</div>{_caption(table.caption, f"{table.name}.csv")}</figure>'


def _picture(picture: Picture, folder: Path) -> str:
    path = folder / f"{picture.name}.png"
    if isinstance(picture.image, Figure):
        save_png(picture.image, path)
    else:
        with replacing(path) as file:
            file.write(picture.image)
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return (
        f'<figure><img src="{source}" alt="{escape(picture.caption)}">{_caption(picture.caption, path.name)}</figure>'
    )


def _caption(text: str, file: str) -> str:
    return f"<figcaption>{escape(text)} Saved as <code>{escape(file)}</code>.</figcaption>"
