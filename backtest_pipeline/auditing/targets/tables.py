"""Audit code whose tables lack `available_at`: add the column for the audit, then remove it."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import pandas as pd
from pandas.tseries.api import guess_datetime_format
from pydantic import Field, ValidationError

from backtest_pipeline.auditing.algorithm import AuditResult, audit, parse_origin
from backtest_pipeline.auditing.probes.frames import (
    contains_times,
    infer_period_length,
    is_time,
    to_column_time_zone,
)
from backtest_pipeline.config.availability import Availability
from backtest_pipeline.config.settings import Names
from backtest_pipeline.errors import InputError, describe_error, suggest_closest
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT

type Table = pd.DataFrame | pd.Series
# A temporary name for a user column that is called `available_at` but has another meaning.
_USER_AVAILABLE_AT = "available_at "


class TableAvailability(Availability):
    """The availability of an in-memory table, which has no file name and is not recorded."""

    _AVAILABLE_OPTIONS: ClassVar = "`available: always`"

    available: Literal["always"] | None = None
    record_keys: Names | None = Field(default=None, alias="keys")

    @classmethod
    def parse(cls, name: str, availability: str | Mapping[str, Any]) -> Self:
        availability = (
            {"available_at": availability}
            if isinstance(availability, str)
            else dict(availability or {})
        )
        try:
            return cls.model_validate(availability)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f'"{name}": {cause}') from None


def audit_tables(
    run: Callable[[dict[str, Table]], Any],
    tables: Mapping[str, tuple[Table, TableAvailability]],
    origin: pd.Timestamp | str,
    **options: Any,
) -> AuditResult:
    """Audit `run(tables)`, which receives each probed table in its original layout."""
    origin = parse_origin(origin)
    layouts = {name: _TableLayout(name, *tables[name], origin) for name in tables}

    def call_run(sources: dict[str, pd.DataFrame], _origin: pd.Timestamp) -> Any:
        return run({name: layouts[name].to_user_table(frame) for name, frame in sources.items()})

    sources = {name: layout.to_source_frame(tables[name][0]) for name, layout in layouts.items()}
    keys = {name: layout.keys for name, layout in layouts.items() if layout.keys is not None}
    unrevised = [name for name, layout in layouts.items() if layout.unrevised]
    return audit(call_run, sources, origin, keys, unrevised=unrevised, **options)


class _TableLayout:
    """Converts one table between the user's layout and the audit's."""

    def __init__(
        self, name: str, table: Table, availability: TableAvailability, origin: pd.Timestamp
    ) -> None:
        if not isinstance(table, pd.DataFrame | pd.Series):
            raise InputError(f'"{name}" gave a {type(table).__name__}, not a DataFrame or Series.')
        self.name, self.availability, self.origin = name, availability, origin
        self.series_name = [table.name] if isinstance(table, pd.Series) else None
        has_default_index = table.index.name is None and table.index.dtype.kind in "iu"
        self.index_names = [] if has_default_index else list(table.index.names)
        frame = self._flatten_index(table)
        self.columns = list(frame)
        for column in filter(
            None, (availability.available_at, availability.time, *(availability.record_keys or ()))
        ):
            if column not in frame:
                raise InputError(
                    f'"{name}" has no column "{column}". Its columns are '
                    f"{', '.join(map(str, frame))}.{suggest_closest(column, frame)}"
                )
        availability_column = availability.available_at
        time_columns = [
            column for column in availability.record_keys or frame if contains_times(frame[column])
        ]
        # If the availability column is also the period, a record cannot have a later version.
        self.unrevised = (
            availability_column is None
            or availability_column == availability.time
            or time_columns == [availability_column]
        )
        self.keys = (
            None
            if availability.record_keys is None
            else [key for key in availability.record_keys if key != availability_column]
        )
        if self.unrevised:
            labels = [column for column in frame if frame[column].dtype.kind == "O"]
            time_keys = [column for column in [availability_column or availability.time] if column]
            self.keys = list(
                dict.fromkeys([*(labels if self.keys is None else self.keys), *time_keys])
            )
        self.original_values = pd.Series()

    def to_source_frame(self, table: Table) -> pd.DataFrame:
        frame = self._flatten_index(table)
        available_at = self._compute_available_at(frame)
        if not self.unrevised:
            original_values = frame.pop(self.availability.available_at)
            self.original_values = original_values.set_axis(available_at)[
                ~available_at.duplicated().to_numpy()
            ]
        renames = {AVAILABLE_AT: _USER_AVAILABLE_AT}
        self.keys = self.keys and [renames.get(key, key) for key in self.keys]
        return frame.rename(columns=renames).assign(**{AVAILABLE_AT: available_at})

    def to_user_table(self, frame: pd.DataFrame) -> Table:
        available_at = frame[AVAILABLE_AT]
        frame = frame.drop(columns=AVAILABLE_AT).rename(columns={_USER_AVAILABLE_AT: AVAILABLE_AT})
        if not self.unrevised:
            frame[self.availability.available_at] = self._format_available_at(available_at)
        frame = frame[self.columns]
        if self.index_names:
            levels = self.columns[: len(self.index_names)]
            frame = frame.set_index(levels).rename_axis(self.index_names)
            if isinstance(frame.index, pd.DatetimeIndex) and self.had_frequency:
                frame.index = pd.DatetimeIndex(frame.index, freq="infer")
        return frame.iloc[:, 0].rename(self.series_name[0]) if self.series_name else frame

    def _flatten_index(self, table: Table) -> pd.DataFrame:
        self.had_frequency = getattr(table.index, "freq", None) is not None
        frame = pd.DataFrame(table)
        return frame.reset_index(allow_duplicates=True) if self.index_names else frame.copy()

    def _compute_available_at(self, frame: pd.DataFrame) -> pd.Series:
        availability = self.availability
        if availability.available:
            return pd.Series(pd.Timestamp("1700-01-01", tz=self.origin.tz), index=frame.index)
        column = frame[availability.available_at or availability.time]
        times = self._parse_times(column)
        if availability.available_before:
            return pd.Series(
                availability.available_before.subtract_from(pd.DatetimeIndex(times)), frame.index
            )
        if availability.available_after:
            ends = pd.DatetimeIndex(times + self._infer_period(times))
            return pd.Series(availability.available_after.add_to(ends), frame.index)
        # A date with no time of day means the end of that day.
        return times + pd.Timedelta("1 day") - pd.Timedelta("1us") if _is_dates(column) else times

    def _parse_times(self, column: pd.Series) -> pd.Series:
        if is_time(column):
            return column
        try:
            text = column.astype(str)
            has_offset = text.str.contains(r"\d:\d\d.*(?:Z|[+-]\d\d:?\d\d)$").any()
            return pd.to_datetime(text, format="ISO8601", utc=bool(has_offset))
        except ValueError as error:
            raise InputError(
                f'"{self.name}": column "{column.name}" does not hold times such as 2026-03-01 '
                f"06:00 ({describe_error(error)[:80]}). Name a function that returns them parsed."
            ) from None

    def _format_available_at(self, available_at: pd.Series) -> pd.Series:
        """Return `available_at` in the representation of the user's column."""
        if is_time(self.original_values):
            return available_at
        values = available_at.map(self.original_values).astype(object)
        is_synthetic, example = values.isna(), self.original_values.iloc[0]
        if isinstance(example, str):
            new = available_at[is_synthetic].dt.strftime(guess_datetime_format(example))
        else:
            new = (
                available_at[is_synthetic].dt.date
                if _is_dates(self.original_values)
                else available_at[is_synthetic]
            )
        values[is_synthetic] = new.astype(object)
        return values.astype(self.original_values.dtype)

    def _infer_period(self, times: pd.Series) -> pd.Timedelta | pd.offsets.BaseOffset:
        distinct = times.drop_duplicates().sort_values()
        if len(distinct) < 2:
            raise InputError(f'"{self.name}" has too few periods to tell their length.')
        return infer_period_length(pd.DatetimeIndex(distinct))


def _is_dates(column: pd.Series) -> bool:
    return not is_time(column) and bool((column.astype(str).str.len() <= len("2026-03-01")).all())


def has_future_rows(
    name: str, table: Table, availability: TableAvailability, origin: pd.Timestamp
) -> bool:
    """Return whether any row of `table` was not known at `origin`."""
    available_at = _TableLayout(name, table, availability, origin).to_source_frame(table)[
        AVAILABLE_AT
    ]
    return bool((available_at >= to_column_time_zone(available_at, origin)).any())
