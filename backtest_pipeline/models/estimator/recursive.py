"""The recursive strategy: a one-step model that is fed its own forecasts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from backtest_pipeline.features.construction import build_function_features, build_serving_features
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.lags import LagFeatures, compute_lookback
from backtest_pipeline.features.rows import Feature, FeatureRows, Rows
from backtest_pipeline.history.labels import NO_PERIOD, Cells, Labels
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.training_set import TrainingSet

# A series more than this many periods staler than most is forecast from that limit only.
_MAX_EXTRA_STEPS = 28


def build_one_step_rows(fold: Fold, spec: FeatureSpec, training_set: TrainingSet) -> FeatureRows:
    """Return the training rows, with lags up to the period before each row.

    Those lags are labels, so they are as known at the fold's origin. All other features remain as
    known at each row's own origin.
    """
    labels, cross_series = fold.snapshot.labels, None
    if spec.config.all_series:
        panel = training_set.panel()
        lag_features = LagFeatures(fold.study, labels, panel, last_period=panel.periods - 1)
        cross_series = lag_features.compute_cross_series_for_periods(
            training_set.feature_rows.rows.periods, spec.config, spec.difference
        )
    return _replace_lags(fold, spec, training_set.feature_rows, labels, cross_series)


def forecast_recursively(
    fold: Fold, spec: FeatureSpec, predict: Callable[[FeatureRows], tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Forecast step by step from each series' latest label to the last horizon.

    `predict` returns the forecast, and the central value that is fed back as the label. Feeding
    back a skewed series' mean would raise the forecast at each step.
    """
    snapshot, study = fold.snapshot, fold.study
    labels, series = snapshot.labels, snapshot.labels.present_series
    latest_periods = labels.get_periods(labels.find_at_or_before(series, fold.rows.periods.max()))
    before_horizon_1 = snapshot.period + study.lead - 1
    earliest_start = snapshot.period - snapshot.staleness - _MAX_EXTRA_STEPS
    horizons = np.arange(
        min(max(latest_periods.min(), earliest_start) + 1 - before_horizon_1, 1), study.horizon + 1
    )
    rows = Rows.from_product(snapshot, series, horizons)
    served = build_serving_features(snapshot, rows, spec.config, spec.difference)
    if spec.config.function:
        served = served.merge_features(
            build_function_features(snapshot, rows, spec.config.function, spec.record_arguments)
        )
    # Trim the labels, since each step copies them.
    labels = labels.select_periods(NO_PERIOD, int(rows.periods.max())).select_latest(
        compute_lookback(study, spec.config, spec.difference) + len(horizons)
    )
    forecasts = np.empty((len(series), len(horizons)))
    for step, horizon in enumerate(horizons):
        step_rows = served[step :: len(horizons)]
        forecasts[:, step], central = predict(_replace_lags(fold, spec, step_rows, labels))
        needs_label = (latest_periods < before_horizon_1 + horizon) & np.isfinite(
            forecasts[:, step]
        )
        needs_label &= ~snapshot.match_zero_when(
            series, step_rows.rows.periods
        ) & ~snapshot.match_exclude(series, step_rows.rows.periods)
        labels = labels.with_appended_values(
            series[needs_label], step_rows.rows.periods[needs_label], central[needs_label]
        )
    return forecasts[:, horizons >= 1].ravel()


def _replace_lags(
    fold: Fold,
    spec: FeatureSpec,
    feature_rows: FeatureRows,
    labels: Labels,
    cross_series: dict[str, Cells] | None = None,
) -> FeatureRows:
    lag_features = LagFeatures(
        fold.study, labels, feature_rows.rows, last_period=feature_rows.rows.periods - 1
    )
    lags = lag_features.compute_features(spec.config, spec.difference, cross_series)
    lag_columns = {name: Feature(kind, values) for name, (kind, (values, _)) in lags.items()}
    return replace(feature_rows, features=feature_rows.features | lag_columns)
