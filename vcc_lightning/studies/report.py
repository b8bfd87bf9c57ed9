"""A report as one HTML file that needs no other, with its tables and figures also saved beside it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from vcc_lightning._utils.files import atomic_write, save_png
from vcc_lightning._utils.terminal import wrap_text
from vcc_lightning.tables.writing import write_csv

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Claim:
    """A statement, beside what was measured to test it."""

    source: str
    says: str
    measured: str
    rule: str  # when a case counts as agreeing
    cases: Sequence[bool]

    @property
    def verdict(self) -> str:
        """Whether all, some or none of the cases agree."""
        return "agrees" if all(self.cases) else "partly" if any(self.cases) else "differs"

    def __str__(self) -> str:
        return wrap_text(f"{self.verdict:<9}{self.source}: {self.says}\n{'':<9}{self.measured}", indent=9)


@dataclass(frozen=True)
class ReportTable:
    name: str  # of its CSV file
    caption: str
    values: pd.DataFrame  # with every digit, for the file
    shown: pd.DataFrame | None  # as text, for the page. None saves the file alone

    @property
    def file(self) -> str:
        return f"{self.name}.csv"

    def save(self, folder: Path) -> None:
        write_csv(self.values, folder / self.file)


@dataclass(frozen=True)
class ReportFigure:
    name: str  # of its PNG file
    caption: str
    image: Figure | bytes  # or the content of a PNG file

    @property
    def file(self) -> str:
        return f"{self.name}.png"

    def save(self, folder: Path) -> None:
        if isinstance(self.image, Figure):
            save_png(self.image, folder / self.file)
        else:
            with atomic_write(folder / self.file) as file:
                file.write(self.image)


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    exhibits: Sequence[ReportTable | ReportFigure]
    claims: Sequence[Claim] = ()


def write_report(folder: Path, title: str, text: str, sections: Sequence[Section]) -> None:
    """Save the tables and figures of `sections` in `folder`, and then the page, which thus marks a finished report."""
    exhibits = [item for section in sections for item in section.exhibits]
    for item in exhibits:
        item.save(folder)
    if claims := [claim for section in sections for claim in section.claims]:
        columns = ("source", "says", "measured", "rule", "verdict")
        table = pd.DataFrame({name: [getattr(claim, name) for claim in claims] for name in columns})
        write_csv(table, folder / "claims.csv")
    figures = (item.file for item in exhibits if isinstance(item, ReportFigure))
    images = {file: base64.b64encode((folder / file).read_bytes()).decode() for file in figures}
    templates = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = templates.get_template(REPORT_FILE).render(
        title=title, text=text, claims=claims, sections=sections, images=images
    )
    with atomic_write(folder / REPORT_FILE) as file:
        file.write(page.encode())
