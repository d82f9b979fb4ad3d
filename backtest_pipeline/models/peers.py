"""Forecasts for series with no history or a short one.

The other models scale a series by its own level, which a new series lacks. Here an estimator
learns the level from the attributes of established series, the peers; the peers in the same region
give the pattern over the periods; and a short history, if there is one, corrects the level.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.features.attributes import build_attribute_table
from backtest_pipeline.features.encoding import Encoder
from backtest_pipeline.features.lags import LagFeatures, forecast_seasonal_naive
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.scaling import compute_log_ratio, compute_log_unit, invert_log_ratio
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.models.estimator.factory import Fitter
from backtest_pipeline.models.intervals.conformal import (
    compute_student_quantiles,
    format_quantile_column,
)
from backtest_pipeline.storage.store import compute_fingerprint

NO_HISTORY, SHORT_HISTORY, NEW = "no history", "short history", "new series"
ATTRIBUTES = "attributes"  # the name of the method, as opposed to its baselines
MIN_PEERS = 3
_CV_FOLDS = 5  # cross-validation folds of the peers, for the intervals
_SEASONS = 4  # over which the peers' level and pattern are taken
_UNIT = 0.01  # of the peers' mean level: below it, logs flatten


def select_held_out_series(snapshot: Snapshot) -> pd.Index:
    """Return a seeded sample of the known series. A series' rank depends only on its name."""
    cold_start, labels = snapshot.study.cold_start, snapshot.labels
    assert cold_start
    names = snapshot.series[labels.present_series]
    ranked = sorted(names, key=lambda name: compute_fingerprint(cold_start.seed, name))
    count = max(1, round(cold_start.share * len(names))) if cold_start.share else 0
    return pd.Index(sorted(ranked[:count]), dtype=object)


def count_short_history_periods(study: Study) -> int:

    assert study.cold_start
    if study.cold_start.history is None:
        return 2 * study.season_length
    return max(1, ceil(study.cold_start.history.seconds / study.frequency.seconds))


def forecast_cold_start(
    snapshot: Snapshot, held_out_names: pd.Index, fitter: Fitter
) -> pd.DataFrame:
    """Return columns case, model, series, period, horizon and forecast; empty without enough peers.

    The method's forecasts for new series also have the study's quantiles.
    """
    labels = snapshot.labels
    table = build_attribute_table(snapshot)
    is_held = snapshot.series.isin(held_out_names)[labels.series]
    labelled = snapshot.series[labels.present_series]
    held_out_names, new = held_out_names.intersection(labelled), table.index.difference(labelled)
    parts = []
    if peers := _Peers.from_labels(snapshot, table, labels[~is_held], fitter):
        short_labels = _select_latest_labels(
            labels[is_held], count_short_history_periods(snapshot.study)
        )
        parts += _build_forecast_frames(
            snapshot, NO_HISTORY, held_out_names, peers.forecast_series(held_out_names)
        )
        parts += _build_forecast_frames(
            snapshot,
            SHORT_HISTORY,
            held_out_names,
            peers.forecast_series(held_out_names, short_labels),
        )
    # For series that are really new, all labelled series are peers.
    if len(new) and (peers := _Peers.from_labels(snapshot, table, labels, fitter)):
        method, *baselines = _build_forecast_frames(snapshot, NEW, new, peers.forecast_series(new))
        parts += [
            method.assign(**peers.estimate_quantiles(new, method["forecast"].to_numpy())),
            *baselines,
        ]
    forecasts = pd.concat(
        parts or _build_forecast_frames(snapshot, NEW, new[:0], {"": np.empty(0)}),
        ignore_index=True,
    )
    return _apply_zero_when(snapshot, forecasts) if snapshot.study.zero_when else forecasts


def _apply_zero_when(snapshot: Snapshot, forecasts: pd.DataFrame) -> pd.DataFrame:
    columns = snapshot.study.sources[snapshot.study.target_source].series_columns
    keys = build_attribute_table(snapshot, columns).loc[forecasts["series"], columns]
    closed = snapshot.match_zero_when_by_name(keys, forecasts["period"].to_numpy())
    value_columns = forecasts.loc[:, "forecast":].items()
    return forecasts.assign(
        **{name: values.mask(closed & values.notna(), 0.0) for name, values in value_columns}
    )


def _select_latest_labels(labels: Labels, count: int) -> Labels:
    latest_periods = labels.latest_periods[np.unique(labels.series, return_inverse=True)[1]]
    return labels[labels.periods > latest_periods - count]


def _build_horizon_rows(snapshot: Snapshot, series: np.ndarray) -> Rows:
    return Rows.from_product(snapshot, series, np.arange(1, snapshot.study.horizon + 1))


def _build_forecast_frames(
    snapshot: Snapshot, case: str, names: pd.Index, forecasts: dict[str, np.ndarray]
) -> list[pd.DataFrame]:
    rows = _build_horizon_rows(snapshot, np.arange(len(names)))
    keys = {"series": names[rows.series], "period": rows.periods, "horizon": rows.horizons}
    return [
        pd.DataFrame({"case": case, "model": model, **keys, "forecast": values.ravel()})
        for model, values in forecasts.items()
    ]


@dataclass(eq=False)
class _Peers:
    """The active series. Matrices have one row per series and one column per period."""

    snapshot: Snapshot
    table: pd.DataFrame
    labels: Labels  # of the peers alone
    series: np.ndarray
    level: np.ndarray
    fitter: Fitter

    @classmethod
    def from_labels(
        cls, snapshot: Snapshot, table: pd.DataFrame, labels: Labels, fitter: Fitter
    ) -> _Peers | None:
        series, latest_periods = labels.present_series, labels.latest_periods
        length = _SEASONS * snapshot.study.season_length
        is_active = latest_periods > latest_periods.max(initial=np.iinfo(int).min + length) - length
        if is_active.sum() < MIN_PEERS:
            return None
        level, _ = labels.get_window(
            series[is_active], latest_periods[is_active], length
        ).compute_mean()
        return cls(snapshot, table, labels, series[is_active], level, fitter)

    def forecast_series(
        self, names: pd.Index, short_labels: Labels | None = None
    ) -> dict[str, np.ndarray]:
        if not len(names):
            return {}
        study, rows = self.snapshot.study, _build_horizon_rows(self.snapshot, self.series)
        season, shape = study.season_length, (len(self.series), study.horizon)
        naive = forecast_seasonal_naive(self.labels, rows, season)[0].reshape(shape)
        lag_features = LagFeatures(study, self.labels, rows, int(rows.periods.max()))
        seasonal_mean = lag_features.compute_seasonal_mean(season, _SEASONS)[0].reshape(shape)
        level = (
            self._predict_level(names)
            if short_labels is None
            else self._blend_level(names, short_labels)
        )
        forecast = level[:, None] * self._compute_regional_profile(
            names, np.where(np.isnan(seasonal_mean), naive, seasonal_mean)
        )
        forecasts = {
            ATTRIBUTES: forecast.clip(min=0 if self.labels.values.min() >= 0 else None),
            "regional_naive": self._compute_regional_mean(names, naive),
            "global_naive": np.tile(naive.mean(axis=0), (len(names), 1)),
        }
        if short_labels is not None:
            forecast_rows = _build_horizon_rows(
                self.snapshot, self.snapshot.series.get_indexer(names)
            )
            forecasts["own_naive"] = forecast_seasonal_naive(short_labels, forecast_rows, season)[0]
        return forecasts

    def estimate_quantiles(self, names: pd.Index, forecast: np.ndarray) -> dict[str, np.ndarray]:
        """Return quantiles from cross-validated errors of forecasting each peer as a new series."""
        study, count = self.snapshot.study, len(self.series)
        if not study.quantiles:
            return {}
        season, predicted_levels = study.season_length, np.empty(count)
        for part in range(min(_CV_FOLDS, count)):
            is_held_out = np.arange(count) % _CV_FOLDS == part
            training_peers = replace(
                self, series=self.series[~is_held_out], level=self.level[~is_held_out]
            )
            predicted_levels[is_held_out] = training_peers._predict_level(self._names[is_held_out])
        periods = self.labels.latest_periods.max() - np.arange(_SEASONS * season)
        actual, previous_season = (
            _pivot_labels(self.labels, self.series, periods - n) for n in (0, season)
        )
        nonpositive_share = np.mean(actual[np.isfinite(actual)] <= 0)
        predicted = predicted_levels[:, None] * self._compute_regional_profile(
            self._names, previous_season
        )
        errors = compute_log_ratio(
            actual,
            predicted,
            compute_log_unit(np.abs(predicted_levels) + self._unit, nonpositive_share)[:, None],
        )
        rms_error = np.sqrt(np.nanmean(errors**2))
        ratios = compute_student_quantiles(rms_error, count, np.array(study.quantiles))
        unit = compute_log_unit(
            np.abs(self._predict_level(names)) + self._unit, nonpositive_share
        ).repeat(study.horizon)
        lower_bound = 0 if self.labels.values.min() >= 0 else -np.inf
        return {
            format_quantile_column(level): np.maximum(
                invert_log_ratio(ratio, forecast, unit), lower_bound
            )
            for level, ratio in zip(study.quantiles, ratios, strict=True)
        }

    def _blend_level(self, names: pd.Index, short_labels: Labels) -> np.ndarray:
        """Blend the attribute-based level with the level of `short_labels`, by inverse errors."""
        series_indices = self.snapshot.series.get_indexer(names)
        periods = np.unique(short_labels.periods)
        peer_values, observed = (
            _pivot_labels(self.labels, self.series, periods),
            _pivot_labels(short_labels, series_indices, periods),
        )
        expected = np.where(
            np.isnan(observed), 0, self._compute_regional_profile(names, peer_values)
        ).sum(axis=1)
        prior = self._predict_level(names)
        observed_level = np.where(
            expected, np.nansum(observed, 1) / np.where(expected, expected, 1), prior
        )
        fitted = self.level[:, None] * self._compute_regional_profile(self._names, peer_values)
        noise = pd.Series(compute_log_ratio(peer_values, fitted, self._unit).ravel()).pow(2).mean()
        spread = np.mean(
            compute_log_ratio(self.level, self._predict_level(self._names), self._unit) ** 2
        )
        evidence = np.isfinite(observed).sum(axis=1) * spread
        precision_ratio = np.nan_to_num(evidence / max(noise, 1e-12), nan=np.inf)
        weight = 1 - 1 / (1 + precision_ratio)
        return invert_log_ratio(
            weight * compute_log_ratio(observed_level, prior, self._unit), prior, self._unit
        )

    def _compute_regional_profile(self, names: pd.Index, values: np.ndarray) -> np.ndarray:
        """Return the ratio of the region's `values` to its level, or 1 where that is undefined."""
        level = self._compute_regional_mean(
            names, np.where(np.isnan(values), np.nan, self.level[:, None])
        )
        pattern = self._compute_regional_mean(names, values) / np.where(level, level, np.nan)
        return np.where(np.isnan(pattern), 1, pattern)

    def _compute_regional_mean(self, names: pd.Index, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` in each series' region, or over all peers if it has none."""
        frame, regions = pd.DataFrame(values), self._regions
        means = frame.groupby(regions[self._names].to_numpy()).mean().reindex(regions[names])
        return means.fillna(frame.mean()).to_numpy()

    def _predict_level(self, names: pd.Index) -> np.ndarray:
        encoder, estimator = self._fitted
        scaled = np.ravel(
            estimator.predict(encoder.encode_rows(self._build_attribute_columns(names), len(names)))
        )
        # Inverting the log would amplify a linear model's extrapolation.
        scaled = scaled.clip(self._scaled.min() - 2, self._scaled.max() + 2)
        return invert_log_ratio(scaled, np.zeros(1), self._unit)

    @cached_property
    def _fitted(self) -> tuple[Encoder, Any]:
        columns = self._build_attribute_columns(self._names)
        encoder = Encoder.fit(columns, set(), self.fitter.handles_missing)
        matrix = encoder.encode_rows(columns, len(self.series))
        return encoder, self.fitter.fit(matrix, self._scaled, None, names=encoder.names)

    def _build_attribute_columns(self, names: pd.Index) -> dict[str, np.ndarray]:
        """Return the attributes of `names`. Positive ones, such as population, are
        log-transformed.
        """
        columns = {}
        for name, values in self.table.items():
            is_positive = values.dtype != object and values[self._names].min() > 0
            columns[name] = (np.log(values.where(values > 0)) if is_positive else values)[
                names
            ].to_numpy()
        return columns

    @cached_property
    def _regions(self) -> pd.Series:
        assert self.snapshot.study.cold_start
        texts = (name for name, values in self.table.items() if values.dtype == object)
        region = self.snapshot.study.cold_start.region or next(texts, None)
        return self.table[region] if region else pd.Series(0, self.table.index)

    @cached_property
    def _names(self) -> pd.Index:
        return self.snapshot.series[self.series]

    @cached_property
    def _unit(self) -> np.ndarray:
        return np.array([_UNIT * np.abs(self.level).mean() or 1])

    @cached_property
    def _scaled(self) -> np.ndarray:
        return compute_log_ratio(self.level, np.zeros(1), self._unit)


def _pivot_labels(labels: Labels, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
    positions = labels.find_positions(
        np.repeat(series, len(periods)), np.tile(periods, len(series))
    )
    return labels.get_cells(positions)[0].reshape(len(series), len(periods))
