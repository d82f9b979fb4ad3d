"""Describe a study's folds and sources for the terminal, before anything is fitted."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.horizon import compute_horizon_ends, get_horizon_duration
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.config.timing.training_origins import compute_training_window
from backtest_pipeline.config.training import Training
from backtest_pipeline.engine.audits.series_sample import count_audited_series
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.plan import Plan
from backtest_pipeline.formatting import MISSING, format_count, format_list
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.publication_stats import (
    DATED_END_HINT,
    is_published_early,
    list_publication_times,
)
from backtest_pipeline.reporting.text.feature_descriptions import iter_feature_lines
from backtest_pipeline.reporting.text.source_descriptions import (
    format_period,
    iter_source_facts,
    to_timestamp,
)
from backtest_pipeline.runtime.workers.resources import get_core_count, get_free_memory

_FOLDS_SHOWN_PER_END = 5  # when the list is truncated


def format_overview(archive: Archive, plan: Plan) -> str:
    study, duration = archive.study, get_horizon_duration(archive.study.horizon)
    horizon_text = f"{duration} in periods" if duration else format_count(study.horizon, "period")
    return (
        f"{study.name}: {format_count(len(archive.series), 'series')}, "
        f"{format_count(len(plan.origins), 'origin')}, {horizon_text} of {study.frequency} from "
        f"each. Times are in {study.timezone}."
    )


def iter_plan_lines(backtest: Backtest, show_all_folds: bool = False) -> Iterator[str]:
    """Yield the plan as plain text. User-defined names are not escaped."""
    study, archive, plan = backtest.study, backtest.archive, backtest.plan
    yield format_overview(archive, plan)
    yield f"Models: {format_list(list(study.models), 20)}. The baseline is {study.baseline_model}."
    for name, model in study.models.items():
        if description := model.describe_model(study):
            yield f"{name} is {description}."
    models_by_training: dict[Training, list[str]] = {}
    for name, model in study.models.items():
        if training := model.get_training(study):
            models_by_training.setdefault(training, []).append(name)
    for training, names in (models_by_training or {Training(): []}).items():
        yield ""
        yield f"Folds of {format_list(names)}" if len(models_by_training) > 1 else "Folds"
        yield from _iter_fold_lines(archive, plan.origins, training, show_all_folds)
    for reason, skipped in groupby(plan.skipped, plan.skipped.get):
        yield f"Skipped {_format_origin_range(list(skipped))}: {reason}"
    if study.holdout:
        yield "The figures below leave out the periods of the locked holdout."
    yield from iter_feature_lines(archive.get_snapshot(plan.origins[-1]))
    yield ""
    yield "Size"
    for label, text in _iter_size_estimates(backtest):
        yield f"  {label:<11}{text}"
    for name in study.sources:
        yield ""
        yield f"Source {name}{' (the target)' if name == study.target_source else ''}"
        for label, text in iter_source_facts(archive, name, plan.origins):
            yield f"  {label:<11}{text}"
    for warning in _iter_warnings(archive, plan.origins):
        yield ""
        yield f"Warning: {warning}"


def _iter_size_estimates(backtest: Backtest) -> Iterator[tuple[str, str]]:
    folds, memory, free_bytes = backtest.folds, backtest.memory, get_free_memory()
    last_fold, series_count = (
        folds.get_fold(backtest.plan.origins[-1]),
        len(backtest.archive.series),
    )
    yield (
        "Forecasts",
        f"{format_count(len(last_fold.rows), 'row')} for each model at the last origin",
    )
    models_by_size: dict[str, list[str]] = {}
    for name in backtest.models:
        if spec := folds.forecasters[name].features:
            available_rows = last_fold.count_max_training_rows(spec.training)
            sample_size = max(spec.max_rows, (spec.rows_per_series or 0) * len(last_fold.series))
            sample = f"a sample of {sample_size:,.0f} of " if sample_size < available_rows else ""
            models_by_size.setdefault(
                f"{sample}about {format_count(available_rows, 'row')}", []
            ).append(name)
    for rows, names in models_by_size.items():
        yield "Training", f"{rows} for {format_list(names)}"
    audited_series_count = count_audited_series(backtest.archive)
    yield (
        "Audit",
        "every series"
        if audited_series_count == series_count
        else f"{audited_series_count:,} series, a different sample at each origin",
    )
    worker_count = min(get_core_count(), memory.count_workers(free_bytes))
    yield (
        "Memory",
        (
            f"about {memory.compute_total(worker_count) / 1e9:,.1f} GB with "
            f"{format_count(worker_count, 'worker')} of {memory.worker / 1e9:,.1f} GB; "
            f"{(free_bytes + memory.data) / 1e9:,.1f} GB is available"
        ),
    )


def _iter_fold_lines(
    archive: Archive, origins: list[pd.Timestamp], training: Training, show_all_folds: bool
) -> Iterator[str]:
    hidden_count = len(origins) - 2 * _FOLDS_SHOWN_PER_END
    should_truncate = hidden_count > 2 and not show_all_folds
    shown = (
        origins[:_FOLDS_SHOWN_PER_END] + origins[-_FOLDS_SHOWN_PER_END:]
        if should_truncate
        else origins
    )
    rows = [["Origin", "Trains on", "Values", "Forecasts", "Series"]]
    rows += [_format_fold_row(archive, origin, training) for origin in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for position, row in enumerate(rows):
        cells = zip(row, "<<><>", widths, strict=True)
        yield "".join(f"  {cell:{alignment}{width}}" for cell, alignment, width in cells)
        if should_truncate and position == _FOLDS_SHOWN_PER_END:
            yield f"  ... {hidden_count:,} more, which --all shows"


def _format_fold_row(archive: Archive, origin: pd.Timestamp, training: Training) -> list[str]:
    study, grid, snapshot = archive.study, archive.grid, archive.get_snapshot(origin)
    window = compute_training_window(grid, origin, training)
    training_labels = snapshot.labels.select_periods(window.first, window.last)
    first_period = snapshot.period + study.lead

    def format_range(start: int, end: int) -> str:
        return f"{format_period(grid, start)} to {format_period(grid, end)}"

    return [
        format_origin(origin),
        format_range(training_labels.earliest_periods.min(), training_labels.latest_periods.max())
        if len(training_labels)
        else MISSING,
        f"{len(training_labels):,}",
        format_range(first_period, first_period + snapshot.study.horizon - 1),
        f"{len(snapshot.labels.present_series):,}",
    ]


def _iter_warnings(archive: Archive, origins: list[pd.Timestamp]) -> Iterator[str]:
    study, now = archive.study, to_tick(pd.Timestamp.now(tz="UTC"))
    for name, versions in archive.versions.items():
        if versions.grid is None or versions.source.available == "always":
            continue
        # Ignore availability times in the future: they do not extend the archive.
        publication_times = list_publication_times(archive.tables[name])
        last = int(
            publication_times.max(
                where=publication_times <= now, initial=versions.first_available_at
            )
        )
        latest_time = to_timestamp(last, study.timezone)
        # With a stated delay nothing is missing until the next period would have been known.
        due = versions.grid.step.add_to(latest_time) if versions.source.assumption else latest_time
        if later_origins := [origin for origin in origins if origin > due]:
            yield (
                f'the last version of "{name}" is from {format_origin(latest_time)}, and nothing '
                f"newer reaches {_format_origin_range(later_origins)}. End the origins sooner, or "
                "bring newer data."
            )
    target = archive.target
    assert target.grid
    if is_published_early(target, study.target_column):
        yield f"the target is usually published before its period ends. {DATED_END_HINT}"
    observed_periods = target.periods[target.frame[study.target_column].notna().to_numpy()]
    ends = compute_horizon_ends(
        study, archive.grid, archive.grid.locate_instants(pd.DatetimeIndex(origins))
    )
    unscored = np.flatnonzero(
        archive.grid.get_starts(ends) > target.grid.get_start(observed_periods.max() + 1)
    )
    if len(unscored):
        yield (
            f"the target {'is locked after' if study.holdout else 'ends with'} "
            f"{format_period(target.grid, observed_periods.max())}, within or before the horizon "
            f"of {_format_origin_range([origins[index] for index in unscored])}. Later periods are "
            "not scored."
        )


def _format_origin_range(origins: list[pd.Timestamp]) -> str:
    ends = dict.fromkeys(map(format_origin, (origins[0], origins[-1])))
    return f"{format_count(len(origins), 'origin')} ({' to '.join(ends)})"
