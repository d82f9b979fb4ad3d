"""The building blocks of report sections. All text is plain, and the template escapes it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Tone = Literal["good", "caution", "bad", "plain"]
_MAX_WORD_LENGTH = 20  # A longer word may wrap, or it would push the numeric columns out of view.


@dataclass(frozen=True)
class Answer:
    """The answer to one question of the report's summary."""

    question: str
    headline: str
    details: list[str]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Text:
    kind: ClassVar = "text"
    text: str


@dataclass(frozen=True)
class Message:
    """A finding or an error, with its line breaks kept."""

    kind: ClassVar = "message"
    heading: str
    text: str
    tone: Tone = "bad"


@dataclass(frozen=True)
class TableBlock:
    kind: ClassVar = "table"
    title: str
    headers: list[str]
    rows: list[list[str]]
    note: str = ""
    words: tuple[int, ...] = (0,)  # the text columns, which align left
    tones: dict[int, Tone] = field(default_factory=dict)  # by row; its last cell gives the reason
    of_series: bool = False  # its first column names series, and opens their charts

    def classes(self, column: int, cell: str) -> str:
        """Return the report.css classes of `cell` in `column`."""
        applies = {
            "words": column in self.words,
            "sentence": column in self.words and len(cell) > _MAX_WORD_LENGTH,
            "long": any(len(word) > _MAX_WORD_LENGTH for word in cell.split()),
        }
        return " ".join(name for name in applies if applies[name])

    def format_lines(self) -> list[str]:
        """Return the table as lines of plain text, with aligned columns."""
        rows = [self.headers, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            "  ".join(
                cell.ljust(width) if index in self.words else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]


@dataclass(frozen=True)
class Chart:
    """Traces and a layout for plotly.js. Names in them must go through `charts.escape_label`."""

    kind: ClassVar = "chart"
    title: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    half: bool = False  # half width, so that two charts share a row
    height: int = 320


@dataclass(frozen=True)
class Picker:
    """The forecast-against-actual chart, with a series selector."""

    data: dict[str, Any]
    note: str


Block = Text | Message | TableBlock | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]

    @property
    def anchor(self) -> str:
        return "-".join(self.title.lower().split())
