"""Build feature rows, each from the data available at its own origin."""

from itertools import product

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.calendar import build_calendar_features
from backtest_pipeline.features.lags import FeatureCells, LagFeatures
from backtest_pipeline.features.rows import Feature, FeatureRows, Rows
from backtest_pipeline.features.user_functions import call_feature_function, record_feature_function
from backtest_pipeline.history.labels import Cells
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.history.snapshot_batch import OriginIndex, SnapshotBatch


def build_serving_features(
    snapshot: Snapshot,
    rows: Rows,
    config: Features,
    difference: int | None = None,
    cross_series: dict[str, Cells] | None = None,
) -> FeatureRows:
    """Return the features of `rows` at the snapshot's origin, excluding the user's feature
    function.
    """
    if not len(rows):
        return FeatureRows(rows, {})
    lag_features = LagFeatures(snapshot.study, snapshot.labels, rows, int(rows.periods.max()))
    lags, config = (
        lag_features.compute_features(config, difference, cross_series),
        expand_all_columns(snapshot, config),
    )
    return assemble_features(snapshot.batch, 0, rows, config, lag_features, lags)


def assemble_features(
    batch: SnapshotBatch,
    origin_index: OriginIndex,
    rows: Rows,
    config: Features,
    lag_features: LagFeatures,
    lags: FeatureCells,
) -> FeatureRows:
    """Return `lags` plus the freshness, calendar and covariate features of `rows`.

    `config` must come from `expand_all_columns`. The user's feature function is excluded.
    """
    lags = lags | lag_features.compute_freshness(batch, origin_index, rows.series, config)
    features, availability = {}, []

    def add_features(source: str, columns: FeatureCells) -> None:
        origins = batch.get_validation_cutoffs(source)[origin_index]
        for name, (kind, (values, known_at)) in columns.items():
            features[name] = Feature("category" if values.dtype == object else kind, values)
            availability.append(
                AvailabilityRecord.from_cells(f"feature {name}", source, known_at, origins)
            )

    add_features(batch.study.target_source, lags)
    features |= build_calendar_features(batch.grid, rows, config)
    for name, cells in read_covariate_features(batch, origin_index, rows, config).items():
        add_features(name.removeprefix("latest:").partition(".")[0], {name: ("covariate", cells)})
    comparison_periods = (
        lag_features.get_comparison_periods(config)
        if config.column_changes and config.columns
        else {}
    )
    for reference, (period_name, periods) in product(config.columns, comparison_periods.items()):
        if features[reference].kind == "covariate" and batch.is_dated(reference):
            comparison_values, known_at = batch.get_values(
                reference, origin_index, rows.series, periods
            )
            change = features[reference].values - comparison_values, known_at
            add_features(
                reference.partition(".")[0], {f"{reference} less {period_name}": ("number", change)}
            )
    return FeatureRows(rows, features, tuple(availability))


def build_function_features(
    snapshot: Snapshot, rows: Rows, reference: str, record_arguments: bool
) -> FeatureRows:
    """Return the features that the user's function `reference` computes for `rows`.

    With `record_arguments`, a digest of its arguments replaces its output.
    """
    if not len(rows):
        return FeatureRows(rows, {})
    call = record_feature_function if record_arguments else call_feature_function
    features = {
        f"function:{name}": Feature("category" if values.dtype == object else "covariate", values)
        for name, values in call(snapshot, rows, reference).items()
    }
    read_at = max(
        [
            to_tick(snapshot.origin),
            *(bulk_history.cutoff for bulk_history in snapshot.bulk_histories.values()),
        ]
    )
    availability = AvailabilityRecord(
        "the function's features", "function", snapshot.get_latest_available_at(), read_at
    )
    return FeatureRows(rows, features, (availability,))


def read_covariate_features(
    batch: SnapshotBatch, origin_index: OriginIndex, rows: Rows, config: Features
) -> dict[str, Cells]:
    """Return the features read from source columns. `config` must come from
    `expand_all_columns`.
    """
    coordinates = origin_index, rows.series, rows.periods
    columns = {reference: batch.get_values(reference, *coordinates) for reference in config.columns}
    return columns | {
        f"latest:{reference}": batch.get_latest_values(reference, *coordinates)
        for reference in config.latest
    }


def expand_all_columns(snapshot: Snapshot, config: Features) -> Features:
    """Return a copy of `config` whose `columns` include those that `all_columns` selects."""
    return config.model_copy(update={"columns": tuple(select_feature_columns(snapshot, config))})


def select_feature_columns(snapshot: Snapshot, config: Features) -> list[str]:
    """Return the "source.column" names whose value in the target period is a feature."""
    implicit_columns = [
        f"{name}.{column}"
        for name, source in snapshot.study.sources.items()
        if config.all_columns
        for column in snapshot.list_value_columns(name)
        if name != snapshot.study.target_source or column in source.known_ahead
        if not _is_finer_than_target(snapshot, name) or source.get_rule(column)
        if not snapshot.study.has_forecasts(name, column)
    ]
    return list(dict.fromkeys([*config.columns, *implicit_columns]))


def list_feature_sources(snapshot: Snapshot, config: Features) -> set[str]:
    """Return the names of the sources that the features in `config` can read."""
    if config.function:
        return set(snapshot.study.sources)
    references = [snapshot.study.target, *select_feature_columns(snapshot, config), *config.latest]
    return {reference.partition(".")[0] for reference in references}


def _is_finer_than_target(snapshot: Snapshot, name: str) -> bool:
    grid = snapshot.get_source_grid(name)
    return grid is not None and grid.step.seconds < snapshot.grid.step.seconds
