"""One table, saved as spreadsheets, R and NumPy would save it."""

import re
from pathlib import Path

from openpyxl import Workbook

TITLE = "Study 2, as it was run"


def text(rows, delimiter=",", decimal=".", quote=""):
    def cell(value):
        if isinstance(value, str):
            return f'"{value}"' if quote or (delimiter == " " and " " in value) else value
        return "NA" if value is None else str(value).upper().replace(".", decimal)

    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


def without_corner(rows):
    return [rows[0][1:], *rows[1:]]


TEXTS = {
    "clean": text,
    "tabs": lambda rows: text(rows, "\t"),
    "whitespace": lambda rows: text(rows, " "),
    "aligned": lambda rows: "".join(f"  {line} \n" for line in text(rows, " \t ", quote='"').splitlines()),
    "crlf": lambda rows: text(rows).replace("\n", "\r\n"),
    "bare cr": lambda rows: text(rows).replace("\n", "\r").rstrip(),
    "decimal commas": lambda rows: text(rows, ";", ","),
    "decimal commas and tabs": lambda rows: text(rows, "\t", ","),
    "decimal commas and whitespace": lambda rows: text(rows, " ", ","),
    "sep line": lambda rows: "sep=;\n" + text(rows, ";"),
    "title": lambda rows: "My table\n" + text(rows),
    "titles with a comma": lambda rows: f"{TITLE}\nVersion 3\n\n" + text(rows),
    "padded title": lambda rows: "My table" + "," * (len(rows[0]) - 1) + "\n" + text(rows),
    "title over whitespace": lambda rows: f"{TITLE}\n" + text(rows, " "),
    "title over semicolons": lambda rows: f"{TITLE}\n" + text(rows, ";", ","),
    "comments": lambda rows: "# from the pilot, run 2, day 3\n#\n" + text(rows) + "# the end\n",
    "commented header": lambda rows: "#" + text(rows),
    "commented header over whitespace": lambda rows: "# notes\n# " + text(rows, " "),
    "blank rows": lambda rows: "\n" + text(rows).replace("\n", "\n\n,,\n"),
    "spaces": lambda rows: text(rows, " , "),
    "trailing commas": lambda rows: text(rows).replace("\n", ",,\n"),
    "no leading zero": lambda rows: re.sub(r"(?<=[,-])0\.", ".", text(rows)),
    "write.csv": lambda rows: text([["", *rows[0][1:]], *rows[1:]], quote='"'),
    "write.csv2": lambda rows: text([["", *rows[0][1:]], *rows[1:]], ";", ",", '"'),
    "write.table": lambda rows: text(without_corner(rows), " ", quote='"'),
    "write.table, unquoted": lambda rows: text(without_corner(rows), "\t"),
    "write.table under a title": lambda rows: "Results\n" + text(without_corner(rows), " ", quote='"'),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"]
FORMS = [*TEXTS, *ENCODINGS, "xlsx", "xlsx with a title and a margin"]


def saved(rows, form):
    if not form.startswith("xlsx"):
        Path("t.csv").write_bytes(TEXTS.get(form, text)(rows).encode(form if form in ENCODINGS else "utf-8"))
        return Path("t.csv")
    book = Workbook()
    for row in rows if form == "xlsx" else [[TITLE], [], *([None, *row] for row in rows)]:
        book.active.append(row)
    book.save("t.xlsx")
    return Path("t.xlsx")
