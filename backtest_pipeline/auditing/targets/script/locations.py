"""Source locations of statements in scripts and notebooks."""

import os
import re
from dataclasses import dataclass

Site = tuple[str, int]  # an absolute path, with `#cell` after a notebook's, and a line


def shorten_path(path: str) -> str:
    try:
        return min(os.path.relpath(path), path, key=len)
    except ValueError:  # `path` is on another Windows drive
        return path


@dataclass(frozen=True)
class SourceLocation:
    file: str  # relative to the working directory
    cell: int | None
    line: int

    @classmethod
    def from_site(cls, site: Site) -> SourceLocation:
        file, line = site
        cell_match = re.fullmatch(r"(.*\.ipynb)#(\d+)", file)
        path, cell = (cell_match[1], int(cell_match[2])) if cell_match else (file, None)
        return cls(shorten_path(path), cell, line)

    def __str__(self) -> str:
        cell = "" if self.cell is None else f", cell {self.cell}"
        return f"{self.file}{cell}, line {self.line}"
