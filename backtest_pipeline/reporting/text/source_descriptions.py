"""Text descriptions of a source: what is known at a typical origin, and how it is published."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.formatting import format_count, format_list, format_percent
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.publication_stats import (
    PublicationStats,
    compute_typical_latest_period,
    list_publication_times,
)
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.validation.schema import get_used_columns

Fact = tuple[str, str]  # (label, text)

_MAX_COLUMNS = 4


def iter_source_facts(archive: Archive, name: str, origins: list[pd.Timestamp]) -> Iterator[Fact]:
    versions, study = archive.versions[name], archive.study
    source, frame = versions.source, versions.frame
    series = (
        format_count(len(versions.index), "series") if source.series_columns else "no series column"
    )
    yield "Holds", f"{format_count(len(frame), 'row')}, {series}"
    if source.declared_availability:
        yield "Assumed", f"{source.declared_availability}. No audit can test this."
    if name != study.target_source and (is_missing := archive.map_series(name) < 0).any():
        yield "Lacks", f"the target's series {format_list(list(archive.series[is_missing]))}"
    columns = list(get_used_columns(study, name)) or [c for c in frame if c not in source.keys]
    columns.sort(key=lambda column: f"{name}.{column}" != study.target)
    columns = [c for c in columns if c != AVAILABLE_AT and frame[c].notna().any()]
    if versions.grid is None or not columns:
        return
    statistics = PublicationStats(versions, columns[0])
    yield from _describe_known_periods(statistics, origins)
    if not source.assumption:
        yield from _describe_publication(statistics, list_publication_times(archive.tables[name]))
        for column in columns[:_MAX_COLUMNS]:
            yield "Revisions", _describe_revisions(PublicationStats(versions, column))
    if len(statistics.spans):
        yield from _describe_coverage(statistics)


def format_period(grid: PeriodGrid, number: int) -> str:
    """Format the period `number` as its source dates it."""
    date = grid.to_dates(np.array([number]))[0]
    return f"{date:%Y-%m-%d %H:%M}" if grid.is_sub_daily else f"{date:%Y-%m-%d}"


def to_timestamp(microseconds: int, zone: str) -> pd.Timestamp:
    return pd.Timestamp(microseconds, unit="us", tz="UTC").tz_convert(zone)


def _format_duration(microseconds: float) -> str:
    minutes = abs(microseconds) / 60e6
    if minutes < 59.5:
        return format_count(round(minutes), "minute")
    hours = minutes / 60
    return (
        format_count(round(hours), "hour") if hours < 72 else format_count(round(hours / 24), "day")
    )


def _format_offset(microseconds: float) -> str:
    return f"{_format_duration(microseconds)} {'before' if microseconds < 0 else 'after'}"


def _describe_known_periods(
    statistics: PublicationStats, origins: list[pd.Timestamp]
) -> Iterator[Fact]:
    origin, grid = statistics.choose_typical_origin(origins), statistics.grid
    latest_periods = statistics.get_latest_periods(origin)
    if not len(latest_periods):
        yield "Known", f"nothing at {format_origin(origin)}, a typical origin"
        return
    typical_period = compute_typical_latest_period(latest_periods)
    end_offset = _format_offset((grid.get_start(typical_period + 1) - origin).total_seconds() * 1e6)
    day = f"{grid.to_dates(np.array([typical_period]))[0]:%a} {format_period(grid, typical_period)}"
    yield (
        "Known",
        f"at {format_origin(origin)}, a typical origin: up to {day}, which ends {end_offset} that "
        "origin",
    )
    lagging = latest_periods[latest_periods < typical_period].sort_values()
    if len(lagging) and not statistics.versions.source.is_sparse:
        yield "Behind", f"at that origin: {_format_series_periods(lagging, grid, 'up to')}"


def _describe_publication(
    statistics: PublicationStats, publication_times: np.ndarray
) -> Iterator[Fact]:
    def format_day(microseconds: int) -> str:
        return f"{to_timestamp(microseconds, statistics.grid.zone):%Y-%m-%d}"

    span = (
        f"{len(publication_times):,}, from {format_day(publication_times[0])} to "
        f"{format_day(publication_times[-1])}"
    )
    yield (
        "Versions",
        span
        + (
            f"; the first holds {statistics.bulk_load_size:,} values"
            if statistics.bulk_load_size
            else ""
        ),
    )
    if len(delays := statistics.delays):
        yield "Delay", _describe_delay(*map(_format_offset, np.quantile(delays, [0.5, 0.9, 1])))
    if pauses := statistics.find_pauses(publication_times):
        yield (
            "Pauses",
            format_list(
                [
                    f"{format_day(pause_start)} to {format_day(pause_end)}"
                    for pause_start, pause_end in pauses
                ],
                4,
            ),
        )
    if statistics.withdrawal_count:
        yield "Withdrawn", format_count(statistics.withdrawal_count, "value")


def _describe_delay(median: str, p90: str, maximum: str) -> str:
    phrase = f"first published {median} the period ends"
    if median == maximum:
        return f"{phrase}, and never later"
    p90_phrase = f"9 in 10 by {p90}, and " if p90 not in (median, maximum) else ""
    return f"usually {phrase}; {p90_phrase}at the latest {maximum}"


def _describe_revisions(statistics: PublicationStats) -> str:
    revisions = statistics.revisions
    if revisions is None:
        return f"{statistics.column}: none seen"
    text = (
        f"{statistics.column}: {format_percent(revisions.share, digits=0)} of first reports are "
        "revised"
    )
    text += f", usually after {_format_duration(revisions.first_revision_delay)}"
    if np.isnan(revisions.size):
        return text
    upward = format_percent(revisions.upward_share, digits=0)
    return (
        f"{text}. They typically change by {format_percent(revisions.size)} in all, and {upward} "
        "go up."
    )


def _describe_coverage(statistics: PublicationStats) -> Iterator[Fact]:
    spans, grid = statistics.spans, statistics.grid
    first, last = (
        format_period(grid, spans["first"].min()),
        format_period(grid, spans["last"].max()),
    )
    values = format_count(int(spans["size"].sum()), "value")
    yield "Periods", f"{grid.step} each, {first} to {last}; {values}"
    if statistics.versions.source.is_sparse:
        return  # A period without a row is no gap.
    gaps = spans["gaps"][spans["gaps"] > 0].sort_values(ascending=False, kind="stable")
    text = format_count(int(gaps.sum()), "period") if len(gaps) else "none"
    if len(gaps) and len(spans) > 1:
        text += ": " + format_list([f"{name} ({gap_count:,})" for name, gap_count in gaps.items()])
    yield "Gaps", text
    if len(late := statistics.late_starts):
        yield "Start late", _format_series_periods(late, grid, "from")
    if len(ended := statistics.early_ends):
        yield "Ended", _format_series_periods(ended, grid, "up to")


def _format_series_periods(periods: pd.Series, grid: PeriodGrid, preposition: str) -> str:
    dates = {number: format_period(grid, number) for number in periods.iloc[:5]}
    return format_list(
        [f"{name} ({preposition} {dates.get(number)})" for name, number in periods.items()]
    )
