"""Classical seasonal decomposition of series with gaps."""

from itertools import pairwise

import numpy as np

from backtest_pipeline.models.statistical.columns import SeriesColumns, compute_nanmean

_CRITICAL_Z = 1.645  # of a two-sided test at 90%


def has_two_seasons(series: SeriesColumns, season: int) -> np.ndarray:
    return (series.lengths >= 2 * season) & (season > 1)


def count_observed_phases(series: SeriesColumns, season: int) -> np.ndarray:
    """Return, for each series, the number of positions in the season that have a value."""
    if season > len(series.values):
        return series.counts
    return (~np.isnan(_split_into_seasons(series.values, season))).any(0).sum(0)


def estimate_seasonal_indices(
    series: SeriesColumns, season: int, multiplicative: bool
) -> np.ndarray:
    """Return a (phase, series) array: the mean ratio or difference to a centred moving average.

    Phase 0 is that of a series' first value. An unobserved phase gets a neutral index.
    """
    trend = _compute_moving_average(_fill_gaps(series, season), series.lengths, season)
    detrended = series.values / trend if multiplicative else series.values - trend
    indices = compute_nanmean(_split_into_seasons(detrended, season))
    indices = (
        indices / compute_nanmean(indices) if multiplicative else indices - compute_nanmean(indices)
    )
    return np.where(np.isnan(indices), float(multiplicative), indices)


def is_seasonal(series: SeriesColumns, season: int) -> np.ndarray:
    """Return whether the autocorrelation at lag `season` is significant, by Bartlett's formula."""
    centred = np.nan_to_num(series.values - compute_nanmean(series.values))
    size = 1 << (len(centred) + season).bit_length()
    power = np.abs(np.fft.rfft(centred, size, axis=0)) ** 2
    covariances = np.fft.irfft(power, size, axis=0)[: season + 1]
    correlations = covariances[1:] / covariances[0]
    error = np.sqrt((1 + 2 * (correlations[:-1] ** 2).sum(0)) / series.counts)
    return has_two_seasons(series, season) & (np.abs(correlations[-1]) > _CRITICAL_Z * error)


def _split_into_seasons(values: np.ndarray, season: int) -> np.ndarray:
    padded = np.pad(values, ((0, -len(values) % season), (0, 0)), constant_values=np.nan)
    return padded.reshape(-1, season, values.shape[1])


def _fill_gaps(series: SeriesColumns, season: int) -> np.ndarray:
    """Fill gaps from another season, since a moving average without the peak would be too low."""
    seasons = _split_into_seasons(series.values, season)
    for ordered in (seasons, seasons[::-1]):
        for previous, current in pairwise(ordered):
            np.copyto(current, previous, where=np.isnan(current))
    return seasons.reshape(-1, seasons.shape[2])[: len(series.values)]


def _compute_moving_average(values: np.ndarray, lengths: np.ndarray, season: int) -> np.ndarray:
    """Return the centred moving average. For an even `season`, both end points have half weight."""
    half, times = season // 2, np.arange(len(values))

    def sum_windows(terms: np.ndarray) -> np.ndarray:
        running = np.pad(terms.cumsum(0), ((1, 0), (0, 0)))
        early, late = (
            running.take(start + season, 0, mode="clip") - running.take(start, 0, mode="clip")
            for start in (times - half, times + half + 1 - season)
        )
        return early + late

    is_complete = (times[:, None] >= half) & (times[:, None] < lengths - half)
    return np.where(
        is_complete, sum_windows(np.nan_to_num(values)) / sum_windows(~np.isnan(values)), np.nan
    )
