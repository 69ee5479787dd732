"""The same content, as different people and programs save it."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """One way to save a table or a list."""

    encoding: str = "utf-8"
    line_end: str = "\n"
    separator: str = ","
    decimal: str = "."
    quoting: int = csv.QUOTE_MINIMAL
    sep_line: bool = False
    title: str = ""
    empty_rows: bool = False
    other_header: bool = False  # in capitals, with the columns reversed
    windows_paths: bool = False  # with backslashes, in another case
    mac_accents: bool = False

    def cell(self, value):
        if isinstance(value, float):
            return str(value).replace(".", self.decimal)
        if re.search(r"\.(png|bvh|mp4)$", value := str(value)):
            value = value.replace("/", "\\").upper() if self.windows_paths else value
            return unicodedata.normalize("NFD", value) if self.mac_accents and "utf" in self.encoding else value
        return value

    def save(self, path, rows, header=None):
        rows = [[self.cell(value) for value in row] for row in rows]
        if header:
            rows = [header, *rows]
            if self.other_header:
                rows = [[name.upper() for name in header[::-1]], *(row[::-1] for row in rows[1:])]
        blank = [""] * len(rows[0]) if len(rows[0]) > 1 else []
        rows = [[self.title, *blank[1:]], *rows] if self.title else rows
        rows = [one for row in rows for one in (row, blank, [])] if self.empty_rows else rows
        text = io.StringIO()
        text.write(f"sep={self.separator}{self.line_end}" * self.sep_line)
        csv.writer(text, delimiter=self.separator, quoting=self.quoting, lineterminator=self.line_end).writerows(
            rows
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.getvalue().encode(self.encoding))
        return path


STYLES = {
    "notepad": Style("utf-8-sig", "\r\n", windows_paths=True),
    "powershell": Style("utf-16", "\r\n", quoting=csv.QUOTE_ALL, other_header=True),
    "german excel": Style(
        "utf-8-sig", "\r\n", ";", ",", sep_line=True, title="Aufnahmen März 2024", empty_rows=True
    ),
    "pasted cells": Style("utf-16", "\r\n", "\t", ",", title="My data, v1.2", other_header=True),
    "quoted decimals": Style(decimal=",", empty_rows=True),
    "old mac": Style(line_end="\r", separator=";", mac_accents=True),
}


def litter(root):
    """Leave in each folder what systems and editors do, some of it copies of the data."""
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        files = sorted(path for path in folder.iterdir() if path.is_file())
        for name in (".DS_Store", "Thumbs.db", "desktop.ini"):
            (folder / name).write_bytes(b"\0\1")
        for file in files[:3]:
            (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
            for name in ("{}~", "{}.bak", "#{}#", "~${}", ".ipynb_checkpoints/{}", "__MACOSX/{}"):
                (copy := folder / name.format(file.name)).parent.mkdir(exist_ok=True)
                copy.write_bytes(file.read_bytes())
