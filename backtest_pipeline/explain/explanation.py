"""An explained forecast: its frames, and how they display."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.formatting import MISSING, format_number, format_percent
from backtest_pipeline.reporting.blocks import TableBlock

_MAX_HISTORY_PERIODS, _MAX_FORECAST_PERIODS, _MAX_FEATURE_PERIODS = 14, 48, 7


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One model's forecast for one series from one origin. Each frame has a row for each period.

    | Frame | Holds |
    |---|---|
    | `history` | `known` at the origin, `known_since`, the `latest` version, and a `note` |
    | `features` | what the model was given, under plain names and in the units of the data |
    | `forecast` | `horizon`, `forecast`, its quantiles, `actual`, `error`, and a `note` |
    | `members` | the forecasts of the models that it was made from |
    """

    model: str
    series: str
    origin: pd.Timestamp
    notes: list[str]
    history: pd.DataFrame
    features: pd.DataFrame
    forecast: pd.DataFrame
    members: pd.DataFrame

    @property
    def title(self) -> str:
        return f"{self.model} for {self.series}, from {format_origin(self.origin)}"

    def tables(self, whole: bool = False) -> list[TableBlock]:
        """Return the non-empty tables. Long ones are truncated unless `whole` is true."""
        history = self.history if whole else self.history.tail(_MAX_HISTORY_PERIODS)
        forecast_slice = slice(None if whole else _MAX_FORECAST_PERIODS)
        features = self.features if whole else self.features.head(_MAX_FEATURE_PERIODS)
        headers = {"known": "Known then", "known_since": "Known since", "latest": "Known now"}
        tables = [
            _build_period_table(
                "History", history.rename(columns=headers), "newest", len(self.history)
            ),
            _build_feature_table(features, len(self.features)),
            _build_period_table(
                "Made from", self.members[forecast_slice], "first", len(self.members)
            ),
            _build_period_table(
                "Forecast",
                _capitalize_columns(self.forecast[forecast_slice]),
                "first",
                len(self.forecast),
            ),
        ]
        return [table for table in tables if table.rows and len(table.headers) > 1]

    def to_text(self, whole: bool = False) -> str:
        lines = [self.title, *self.notes]
        for table in self.tables(whole):
            lines += ["", f"{table.title}{f' ({table.note})' if table.note else ''}"]
            lines += [f"  {line}" for line in table.format_lines()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        loader = PackageLoader("backtest_pipeline.reporting")
        templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        return templates.get_template("explanation.html").render(explanation=self)


def _capitalize_columns(forecast: pd.DataFrame) -> pd.DataFrame:
    return forecast.rename(
        columns=lambda name: name if name[0] == "q" or name == "note" else name.title()
    )


def _build_period_table(
    title: str, frame: pd.DataFrame, visible_end: str, period_count: int
) -> TableBlock:
    notes = ["note"] if "note" in frame and frame["note"].any() else []
    visible = frame[[*frame.columns.drop("note", errors="ignore"), *notes]]
    cells = [_format_cells(name, column) for name, column in visible.items()]
    return TableBlock(
        title,
        ["Period", *visible.columns[: len(cells) - len(notes)], *("" for _ in notes)],
        list(map(list, zip(_format_times(visible.index, "%a "), *cells, strict=True))),
        _format_truncation_note(visible_end, len(frame), period_count),
        words=(0, len(cells) if notes else 0),
    )


def _build_feature_table(features: pd.DataFrame, period_count: int) -> TableBlock:
    rows = [
        [str(name).removesuffix(", %"), *_format_cells(name, column)]
        for name, column in features.items()
    ]
    pattern = "%a %H:%M" if _has_time_of_day(features.index) else "%Y-%m-%d"
    headers = ["", *features.index.strftime(pattern)]
    return TableBlock(
        "What the model was given",
        headers,
        rows,
        _format_truncation_note("first", len(features), period_count),
    )


def _format_truncation_note(visible_end: str, visible_count: int, period_count: int) -> str:
    return (
        f"the {visible_end} {visible_count} of {period_count:,} periods"
        if visible_count < period_count
        else ""
    )


def _format_times(times: pd.DatetimeIndex, prefix: str = "") -> list[str]:
    """Format `times` as dates, with the time of day if any has one."""
    time_format = " %H:%M" if _has_time_of_day(times.dropna()) else ""
    return list(times.strftime(f"{prefix}%Y-%m-%d{time_format}").fillna(MISSING))


def _has_time_of_day(times: pd.DatetimeIndex) -> bool:
    return bool((times.hour + times.minute).any())


def _format_cells(name: Any, column: pd.Series) -> list[str]:
    if column.dtype.kind == "M":
        return _format_times(pd.DatetimeIndex(column))
    if column.dtype.kind != "f":
        return [MISSING if pd.isna(cell) else str(cell) for cell in column]
    if str(name).endswith(", %"):
        return [format_percent(value / 100, "+") for value in column]
    if (column.dropna() % 1 == 0).all() and not (column.abs() >= 1e12).any():
        return [MISSING if pd.isna(value) else f"{value:,.0f}" for value in column]
    return [format_number(value) for value in column]
