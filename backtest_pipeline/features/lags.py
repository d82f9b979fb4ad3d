"""Features computed from the target's history."""

from collections.abc import Iterator

import numpy as np

from backtest_pipeline.config.features import Features, count_periods_per_year, get_default_season
from backtest_pipeline.config.study import Study
from backtest_pipeline.features.rows import Kind, Rows
from backtest_pipeline.features.scaling import compute_log_ratio, compute_log_unit, compute_soft_log
from backtest_pipeline.history.labels import Cells, Labels
from backtest_pipeline.history.snapshot_batch import OriginIndex, SnapshotBatch
from backtest_pipeline.history.window import Window
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT

_REVISED_LABELS = 6
_LEVEL_LAGS = 3
_SIZE_SEASONS = 52
_TYPO_RATIO = 1000  # ratio of magnitudes above which a value is assumed to be a typo
_CHANGE_SEASONS, _CHANGE_PERIODS = 4, 26  # the typical change uses the longer window
SHIFT_SEASONS = 2, 12  # window lengths whose means are compared to detect a level shift
_RECENT_PERIODS = 8  # minimum length of the recent window
RATIO_UNIT = 0.01  # of a ratio's denominator: below it, the ratio's logarithm flattens out
MIN_RELATIVE_CHANGE = 1e-3  # of the size, so that a flat series' change has a logarithm

FeatureCells = dict[str, tuple[Kind, Cells]]


def forecast_seasonal_naive(labels: Labels, rows: Rows, season: int) -> Cells:
    """Return the latest known label a multiple of `season` periods back, else the series'
    latest.
    """
    positions = labels.find_seasonal_lag(rows.series, rows.periods, season)
    missing = np.flatnonzero(positions < 0)
    positions[missing] = labels.find_at_or_before(rows.series[missing], rows.periods.max(initial=0))
    return labels.get_cells(positions)


def compute_lookback(study: Study, config: Features, difference: int | None) -> int:
    """Return how many periods before its latest label a gapless series' features read."""
    season = get_default_season(study.frequency)
    lags = [
        lag.season * max(lag.count, _LEVEL_LAGS)
        for lag in config.seasonal_lags + config.seasonal_means
    ]
    year = (count_periods_per_year(study.frequency) if config.last_year else 0) + season
    return max(_SIZE_SEASONS * season, year, difference or 0, *lags, *config.recent_means)


class LagFeatures:
    """Computes each row's features from its series' labels up to and including `last_period`.

    Adjacent rows usually share their latest label and hence their windows. Values that depend only
    on those are computed once per run of such rows, and `_expand_to_rows` repeats them.
    """

    def __init__(
        self, study: Study, labels: Labels, rows: Rows, last_period: np.ndarray | int
    ) -> None:
        self.labels, self.rows, self._frequency = labels, rows, study.frequency
        self._season = get_default_season(study.frequency)
        is_run_start = np.diff(rows.series, prepend=-1) != 0
        is_run_start[1:] |= np.diff(last_period) != 0 if np.ndim(last_period) else False
        self._run_starts = np.flatnonzero(is_run_start)
        self._run_lengths = np.diff(self._run_starts, append=len(rows))
        self._series, last_period = (
            rows.series[self._run_starts],
            np.broadcast_to(last_period, len(rows)),
        )
        self._label_ranges = labels.get_series_window(self._series)
        self._latest_positions = self._label_ranges.find_at_or_before(last_period[self._run_starts])
        self._latest_periods = labels.get_periods(self._latest_positions)
        self._lags: dict[int, tuple[Iterator[np.ndarray], list[Cells]]] = {}
        self._means: dict[tuple[int, int], Cells] = {}

    def _expand_to_rows(self, cells: Cells) -> Cells:
        return cells[0].repeat(self._run_lengths), cells[1].repeat(self._run_lengths)

    def _expand_columns(
        self, columns: dict[str, np.ndarray], known_at: np.ndarray
    ) -> dict[str, Cells]:
        known_at = known_at.repeat(self._run_lengths)
        return {
            name: (values.repeat(self._run_lengths), known_at) for name, values in columns.items()
        }

    def _get_window(self, length: int, offset: int = 0) -> Window:
        return self._label_ranges.select_trailing(self._latest_periods - offset, length)

    def compute_features(
        self, config: Features, difference: int | None, cross_series: dict[str, Cells] | None = None
    ) -> FeatureCells:
        """Return all lag features in `config`.

        `cross_series` holds each row's `all_series` features. By default they come from
        `self.rows`.
        """
        size, unit, size_at = self.compute_size_and_unit()
        sizes = {"size": size, "unit": unit, "log_size": compute_soft_log(size, unit)}
        references = self._expand_columns(
            sizes | {"change": self._compute_typical_change()}, size_at
        )
        units, units_at = references["unit"]
        level, values = (
            self._estimate_level(config, difference),
            self._compute_target_unit_features(config),
        )
        last, last_at = self.get_latest_label_periods()
        numbers = {"periods_ahead": (self.rows.periods - last, last_at)}
        if config.all_series and cross_series is None:
            cross_series = self._aggregate_by_period(self.rows.periods, level, values)
        numbers |= cross_series or {}
        if config.last_year:
            year = count_periods_per_year(self._frequency)
            positions = self.labels.find_lag(self.rows.series, self.rows.periods, year)
            last_year = self.labels.get_cells(positions)
            values["last_year"] = last_year
            before, before_at = self._compute_mean(self._season, offset=year)
            before, before_at = self._expand_to_rows((compute_soft_log(before, unit), before_at))
            change = compute_soft_log(last_year[0], units) - before
            numbers["last_year_change"] = change, np.maximum(last_year[1], before_at)
        if config.momentum:
            values |= self._compute_momentum(config)
        if config.volatility:
            numbers |= self._expand_columns(self._compute_volatility(size), size_at)
        references |= {
            "level": level,
            "log_level": (compute_soft_log(level[0], units), np.maximum(level[1], units_at)),
            "shift": self._expand_to_rows(self._compute_level_shift(size)),
            "naive": self.get_lags(self._season, 1)[0],
        }
        kinds: dict[Kind, dict[str, Cells]] = {
            "reference": references,
            "target": values,
            "history": numbers,
        }
        return {
            name: (kind, cells)
            for kind, columns in kinds.items()
            for name, cells in columns.items()
        }

    def _compute_typical_change(self) -> np.ndarray:
        """Return the mean absolute seasonal difference."""
        length = max(_CHANGE_SEASONS * self._season, _CHANGE_PERIODS)
        return self._get_window(length).compute_mean_change(self._season)

    def _compute_level_shift(self, size: np.ndarray) -> Cells:
        """Return the log ratio of the short-window mean to the long-window mean."""
        short_mean, long_mean = (
            self._compute_mean(seasons * self._season) for seasons in SHIFT_SEASONS
        )
        log_ratio = compute_log_ratio(short_mean[0], long_mean[0], compute_log_unit(size, 0))
        return log_ratio, long_mean[1]

    def get_latest_label_periods(self) -> Cells:
        """Return the period of each row's latest label, or NaN if it has none."""
        periods = np.where(self._latest_positions < 0, np.nan, self._latest_periods)
        return self._expand_to_rows((periods, self.labels.get_cells(self._latest_positions)[1]))

    def compute_size_and_unit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each run's typical magnitude, its `compute_soft_log` unit, and their
        availability.
        """
        window = self._get_window(_SIZE_SEASONS * self._season)
        size, known_at = window.compute_mean_magnitude(), window.get_available_at()
        # Otherwise one typo, such as a barcode entered as a quantity, sets the scale for a year.
        smaller_half = np.minimum(
            *(half.compute_mean_magnitude() for half in window.split_in_half())
        )
        size = np.where(
            (smaller_half > 0) & (size > _TYPO_RATIO * smaller_half), smaller_half, size
        )
        unit = compute_log_unit(
            size, window.compute_non_positive_share(), window.compute_negative_share()
        )
        return size, unit, known_at

    def _compute_momentum(self, config: Features) -> dict[str, Cells]:
        seasons = {
            f"{lag.season}_back": lag.season for lag in config.seasonal_lags if lag.season > 1
        }
        if (
            config.last_year
            and (year := count_periods_per_year(self._frequency)) not in seasons.values()
        ):
            seasons["last_year"] = year
        return {
            f"{name}_mean_{length}": self._expand_to_rows(self._compute_mean(length, offset=season))
            for name, season in seasons.items()
            for length in sorted({1, 3, self._season})
        }

    def _compute_volatility(self, size: np.ndarray) -> dict[str, np.ndarray]:
        """Return the log of the mean absolute change over `size`, for a recent and a long
        window.
        """
        columns, recent = {}, max(2 * self._season, _RECENT_PERIODS)
        windows = {
            length: self._get_window(length) for length in (recent, _SIZE_SEASONS * self._season)
        }
        for length, window in windows.items():
            for step in sorted({1, self._season}):
                share = window.compute_mean_change(step) / np.where(size > 0, size, np.nan)
                columns[f"change_{step}_over_{length}"] = np.log(
                    np.minimum(share, 2) + MIN_RELATIVE_CHANGE
                )
        return columns | {"zeros": windows[recent].compute_non_positive_share()}

    def get_comparison_periods(self, config: Features) -> dict[str, np.ndarray]:
        """Return, for each row, the periods against which a covariate's change is computed."""
        row_periods, last = self.rows.periods, self.get_latest_label_periods()[0]
        latest = np.where(np.isnan(last), row_periods, last).astype(row_periods.dtype)
        periods = {"previous": row_periods - 1, "next": row_periods + 1, "newest": latest}
        if config.seasonal_lags and (season := config.seasonal_lags[0].season) > 1:
            lag = self.labels.find_seasonal_lag(self.rows.series, row_periods, season)
            periods["lag"] = np.where(lag < 0, row_periods, self.labels.get_periods(lag))
        return periods

    def _estimate_level(self, config: Features, difference: int | None) -> Cells:
        """Return the base forecast whose residual the model learns. Trees fit seasonality
        coarsely.
        """
        if difference:
            (lag,) = self.get_lags(difference, 1)
            latest, is_missing = (
                self._expand_to_rows(self.labels.get_cells(self._latest_positions)),
                np.isnan(lag[0]),
            )
            return np.where(is_missing, latest[0], lag[0]), np.where(is_missing, latest[1], lag[1])
        recent, recent_at = self._expand_to_rows(self._compute_mean(self._season))
        if not config.seasonal_lags or config.seasonal_lags[0].season == 1:
            return recent, recent_at
        season = config.seasonal_lags[0].season
        if season >= count_periods_per_year(self._frequency):  # a lag of three years is too stale
            lags = [*self.get_lags(season, _LEVEL_LAGS - 1), (recent, recent_at)]
        else:
            lags = self.get_lags(season, _LEVEL_LAGS)
        (a, a_at), (b, b_at), (c, c_at) = lags
        # The median follows a level shift, and ignores a single promotion or closure.
        median = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
        seasonal = np.where(np.isnan(b), a, np.where(np.isnan(c), (a + b) / 2, median))
        known_at = np.maximum(np.maximum(a_at, b_at), c_at)
        return np.where(np.isnan(seasonal), recent, seasonal), np.maximum(known_at, recent_at)

    def _compute_target_unit_features(self, config: Features) -> dict[str, Cells]:
        columns = {
            f"lag_{lag.season}x{n}": cells
            for lag in config.seasonal_lags
            for n, cells in enumerate(self.get_lags(lag.season, lag.count), 1)
        }
        for lag in config.seasonal_means:
            name = f"seasonal_mean_{lag.season}x{lag.count}"
            columns[name] = self.compute_seasonal_mean(lag.season, lag.count)
        return columns | {
            f"mean_{n}": self._expand_to_rows(self._compute_mean(n)) for n in config.recent_means
        }

    def _compute_mean(self, length: int, offset: int = 0) -> Cells:
        if (length, offset) not in self._means:
            self._means[length, offset] = self._get_window(length, offset).compute_mean()
        return self._means[length, offset]

    def get_lags(self, season: int, count: int) -> list[Cells]:
        """Return `count` seasonal lags. Each is the next known label back, so late labels leave no
        gap.
        """
        new_iterator = self.labels.iter_seasonal_lags(self.rows.series, self.rows.periods, season)
        position_iterator, cells = self._lags.setdefault(season, (new_iterator, []))
        while len(cells) < count:
            cells.append(self.labels.get_cells(next(position_iterator)))
        return cells[:count]

    def compute_seasonal_mean(self, season: int, count: int) -> Cells:
        total, present_count = np.zeros(len(self.rows)), np.zeros(len(self.rows))
        latest_known_at = np.full(len(self.rows), MIN_AVAILABLE_AT)
        for values, known_at in self.get_lags(season, count):
            is_present = ~np.isnan(values)
            np.add(total, values, out=total, where=is_present)
            present_count += is_present
            np.maximum(latest_known_at, known_at, out=latest_known_at)
        return total / np.where(present_count, present_count, np.nan), latest_known_at

    def compute_cross_series_for_periods(
        self, periods: np.ndarray, config: Features, difference: int | None
    ) -> dict[str, Cells]:
        """Return the `all_series` features of each of `periods`, from the rows in that period."""
        return self._aggregate_by_period(
            periods,
            self._estimate_level(config, difference),
            self._compute_target_unit_features(config),
        )

    def _aggregate_by_period(
        self, periods: np.ndarray, level: Cells, values: dict[str, Cells]
    ) -> dict[str, Cells]:
        all_periods = np.append(self.rows.periods, periods)
        row_groups, requested_groups = np.split(all_periods - all_periods.min(), [len(self.rows)])
        by_period = _aggregate_across_series(level, values, row_groups, np.ptp(all_periods) + 1)
        return {
            name: (ratios[requested_groups], known_at[requested_groups])
            for name, (ratios, known_at) in by_period.items()
        }

    def compute_cross_series(
        self, config: Features, difference: int | None, groups: np.ndarray, group_count: int
    ) -> dict[str, Cells]:
        """Return the `all_series` features of each group. `groups` is each row's group index."""
        level, values = (
            self._estimate_level(config, difference),
            self._compute_target_unit_features(config),
        )
        return _aggregate_across_series(level, values, groups, group_count)

    def compute_freshness(
        self, batch: SnapshotBatch, origin_index: OriginIndex, series: np.ndarray, config: Features
    ) -> FeatureCells:
        """Return the age of each row's latest label, and how much labels of that age were revised.

        `series` holds the rows' series indices in the archive.
        """
        columns, source = {}, batch.study.sources[batch.study.target_source]
        if config.staleness:
            last, last_at = self.get_latest_label_periods()
            columns["staleness"] = batch.periods[origin_index] - last, last_at
        if config.revision and not source.assumption and batch.is_target_on_grid:
            origin_index = np.broadcast_to(origin_index, len(series))[self._run_starts]
            columns["revision"] = self._expand_to_rows(
                self._estimate_revision(batch, origin_index, series[self._run_starts])
            )
        return {name: ("history", cells) for name, cells in columns.items()}

    def _estimate_revision(
        self, batch: SnapshotBatch, origin_index: np.ndarray, series: np.ndarray
    ) -> Cells:
        """Return the expected revision of the latest label, as a log ratio.

        Labels whole seasons before the latest are compared with their own values at the latest
        label's age.
        """
        period_offsets = np.tile(np.arange(2, 2 + _REVISED_LABELS) * self._season, len(series))
        last = np.where(
            self._latest_positions < 0, batch.periods[origin_index], self._latest_periods
        )
        origin_index, series, label_series, last = (
            array.repeat(_REVISED_LABELS) for array in (origin_index, series, self._series, last)
        )
        offset_microseconds = period_offsets * self._frequency.seconds * 10**6
        early, early_at = batch.get_earlier_labels(
            origin_index, series, last - period_offsets, offset_microseconds
        )
        current, current_at = self.labels.get_cells(
            self.labels.find_positions(label_series, last - period_offsets)
        )
        has_both = ~np.isnan(early + current)
        numerator, denominator = (
            np.where(has_both, abs(x), 0).reshape(-1, _REVISED_LABELS).sum(1)
            for x in (current, early)
        )
        known_at = np.maximum(early_at, current_at).reshape(-1, _REVISED_LABELS).max(1)
        return compute_log_ratio(numerator, denominator, RATIO_UNIT * denominator), known_at


def _aggregate_across_series(
    level: Cells, features: dict[str, Cells], groups: np.ndarray, group_count: int
) -> dict[str, Cells]:
    """Return, for each feature and group, the log ratio of the feature's sum to the levels' sum."""
    columns, (levels, level_at) = {}, level
    for name, (values, known_at) in features.items():
        # NaN goes to an extra, discarded group.
        row_groups = np.where(np.isnan(values + levels), group_count, groups)
        numerator, denominator = (
            np.bincount(row_groups, abs(x), group_count + 1)[:-1] for x in (values, levels)
        )
        latest_known_at = np.full(group_count, MIN_AVAILABLE_AT)
        np.maximum.at(latest_known_at, groups, np.maximum(known_at, level_at))
        columns[f"all_series_{name}"] = (
            compute_log_ratio(numerator, denominator, RATIO_UNIT * denominator),
            latest_known_at,
        )
    return columns
