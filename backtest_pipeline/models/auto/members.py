"""The members that are trained across series. Each is fitted once per block, without that block."""

import re
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from backtest_pipeline.features.encoding import Encoder
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.models.auto.network import Sample, train_network
from backtest_pipeline.models.auto.validation_blocks import LEVELS, SIZE_POWER, ValidationBlocks

_COMPRESSION_SCALE = 2.0  # standard deviations beyond which an input is compressed
_MISSING_FLAG_SHARE = 0.02
_DEFAULT_SPREAD, _MIN_SPREAD = 0.3, 0.01
_TREE_ROWS = 12_000
_PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.3, 1, 3)  # for each row
# Omitted for the trees: each column costs time, and these gain least.
_MINOR_FEATURES = re.compile(
    r"lag_\d+x([5-9]|\d\d+)|all_series_lag_\d+x([2-9]|\d\d+)|all_series_mean_\d\d+"
)
_NONLOCAL_PREFIXES = ("last_year", "all_series", "size", "week_")


class Member(ABC):
    """Forecasts on the design's scale: one column for each of `LEVELS`, or a single central
    column.
    """

    models: list[Any]  # by block

    def predict(self, design: ScaledFeatures) -> np.ndarray:
        return self._predict_with_models(design, self.models)

    def predict_out_of_fold(self, design: ScaledFeatures, blocks: np.ndarray) -> np.ndarray:
        """Forecast training rows, each with the model that was fitted without its block."""
        order = np.argsort(blocks, kind="stable")
        forecasts = [
            self._predict_with_models(design[rows], [model])
            for block, model in enumerate(self.models)
            if len(rows := np.flatnonzero(blocks == block))
        ]
        return np.concatenate(forecasts)[np.argsort(order)]

    @abstractmethod
    def _predict_with_models(self, design: ScaledFeatures, models: list[Any]) -> np.ndarray:
        """Return the mean forecast of `models`."""


class InputEncoder:
    """Standardizes columns, compresses outliers, and adds indicators for often missing columns."""

    def __init__(self, columns: dict[str, np.ndarray], design: ScaledFeatures) -> None:
        self._encoder = Encoder.fit(columns, design.categorical, False, design.bounded)
        numbers = self._encoder.numbers
        self._sparse_columns = [
            n for n in numbers if np.isnan(columns[n]).mean() > _MISSING_FLAG_SHARE
        ]

    def encode_rows(self, columns: dict[str, np.ndarray], row_count: int) -> np.ndarray:
        encoded, absent = self._encoder.encode_rows(columns, row_count), np.full(row_count, np.nan)
        flags = [np.isnan(columns.get(name, absent)) for name in self._sparse_columns]
        matrix = np.concatenate([encoded.T, np.reshape(flags, (-1, row_count))], dtype=np.float32)
        numbers = matrix[: len(self._encoder.numbers)]
        numbers[:] = _COMPRESSION_SCALE * np.arcsinh(numbers / _COMPRESSION_SCALE)
        return np.ascontiguousarray(matrix.T)


class PanelNetwork(Member):
    """A network on all features, including the calendar, last year and the other series."""

    def __init__(self, blocks: ValidationBlocks) -> None:
        design = blocks.design
        columns, centre, spread = self._prepare_columns(design)
        self._inputs = InputEncoder(columns, design)
        matrix = self._inputs.encode_rows(columns, len(centre))
        labels = (blocks.labels - centre) / spread
        self._unit = np.abs(labels).mean() or 1.0
        rows = matrix, (labels / self._unit).astype(np.float32), blocks.weights * spread**SIZE_POWER
        self.models = [
            train_network(
                Sample(*rows, training_rows), Sample(*rows, validation_rows), LEVELS, seed
            )
            for seed, (training_rows, validation_rows) in enumerate(blocks.list_splits())
        ]

    def _prepare_columns(
        self, design: ScaledFeatures
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Return the input columns, and the centre and spread that standardize each row's label."""
        return design.columns, np.zeros(len(design.rows)), np.ones(len(design.rows))

    def _predict_with_models(self, design: ScaledFeatures, models: list[Any]) -> np.ndarray:
        columns, centre, spread = self._prepare_columns(design)
        matrix = self._inputs.encode_rows(columns, len(centre))
        quantiles = np.sort(np.mean([model.predict(matrix) for model in models], axis=0), axis=1)
        return centre[:, None] + quantiles * (self._unit * spread[:, None])


class LocalNetwork(PanelNetwork):
    """A network on a series' recent values, divided by their spread.

    Patterns thus transfer from stable to volatile series, and it cannot copy last year's values.
    """

    def __init__(self, blocks: ValidationBlocks, season: int) -> None:
        self._centre = f"mean_{season}"
        self._spread_range = np.quantile(self._estimate_spread(blocks.design), [0, 1])
        super().__init__(blocks)

    def _prepare_columns(
        self, design: ScaledFeatures
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        columns = {n: v for n, v in design.columns.items() if not n.startswith(_NONLOCAL_PREFIXES)}
        centre, spread = (
            np.nan_to_num(columns[self._centre]),
            self._estimate_spread(design).clip(*self._spread_range),
        )
        columns |= {
            n: (columns[n] - centre) / spread for n in columns if n in design.target_unit_columns
        }
        columns |= {self._centre: centre / spread, "spread": np.log(spread)}
        return columns | {"level": columns["level"] + centre}, centre, spread

    def _estimate_spread(self, design: ScaledFeatures) -> np.ndarray:
        """Return the mean of the lags' distance from the centre and the series' typical change."""
        columns, slope = design.columns, design.scale.compute_slope(design.scale.size)
        lags = [values for name, values in columns.items() if name.startswith("lag_")]
        changes = _compute_row_nanmean(
            [np.exp(v) for name, v in columns.items() if name.startswith("change_")]
        )
        changes *= design.scale.size / np.where(slope > 0, slope, np.nan)
        spread = _compute_row_nanmean(
            [_compute_row_nanmean([np.abs(lag - columns[self._centre]) for lag in lags]), changes]
        )
        return np.where(np.isnan(changes), _DEFAULT_SPREAD, spread) + _MIN_SPREAD


class Trees(Member):
    """Gradient-boosted trees, for rare effects and interactions."""

    def __init__(self, blocks: ValidationBlocks) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor

        design, random = blocks.design, np.random.default_rng(0)
        columns = {n: v for n, v in design.columns.items() if not _MINOR_FEATURES.fullmatch(n)}
        self._encoder = Encoder.fit(columns, design.categorical, True, design.bounded)
        # Drawing rows by their weights costs far less than weighted bins.
        priorities = random.exponential(size=len(blocks.labels)) / blocks.weights
        priorities[design.is_flagged(design.find_flag_modes())] /= 4
        self.models = []
        for training_rows, _ in blocks.list_splits():
            rows = np.sort(training_rows[np.argsort(priorities[training_rows])[:_TREE_ROWS]])
            trees = HistGradientBoostingRegressor(
                learning_rate=0.15,
                max_iter=40,
                max_leaf_nodes=20,
                min_samples_leaf=int(np.clip(len(rows) // 100, 5, 20)),
                max_features=0.3,
                max_bins=63,
                early_stopping=False,
                random_state=0,
            )
            matrix = self._encoder.encode_training_rows(design[rows].columns, len(rows))
            self.models.append(trees.fit(matrix, blocks.clipped_labels[rows]))

    def _predict_with_models(self, design: ScaledFeatures, models: list[Any]) -> np.ndarray:
        matrix = np.ascontiguousarray(self._encoder.encode_rows(design.columns, len(design.rows)))
        return np.mean([model.predict(matrix) for model in models], axis=0)[:, None]


class Linear(Member):
    """Ridge regression with symmetric quantiles, which is robust on little data."""

    def __init__(self, blocks: ValidationBlocks) -> None:
        design, labels = blocks.design, blocks.clipped_labels
        self._inputs = InputEncoder(design.columns, design)
        matrix, roots = (
            self._encode_with_intercept(design),
            np.sqrt(blocks.weights).astype(np.float32),
        )
        weighted = [
            (
                matrix[validation_rows] * roots[validation_rows, None],
                (labels * roots)[validation_rows],
            )
            for _, validation_rows in blocks.list_splits()
        ]
        squares = np.array([x.T @ x for x, _ in weighted], float)
        products = np.array([x.T @ y.astype(np.float32) for x, y in weighted], float)

        def fit_coefficients(penalty: float) -> np.ndarray:
            gram = squares.sum(0) - squares + penalty * len(labels) * np.eye(matrix.shape[1])
            return np.linalg.solve(gram, (products.sum(0) - products)[..., None])[..., 0]

        def compute_errors(models: np.ndarray) -> np.ndarray:
            forecasts = matrix @ models.T.astype(np.float32)
            return blocks.labels - forecasts[np.arange(len(forecasts)), blocks.block_index]

        best = min(
            map(fit_coefficients, _PENALTIES),
            key=lambda candidate: np.abs(compute_errors(candidate)) @ blocks.weights,
        )
        sizes = np.quantile(np.abs(compute_errors(best)), np.abs(2 * LEVELS - 1))
        self.models, self._band = list(best), np.sign(LEVELS - 0.5) * sizes

    def _encode_with_intercept(self, design: ScaledFeatures) -> np.ndarray:
        matrix = self._inputs.encode_rows(design.columns, len(design.rows))
        return np.column_stack([matrix, np.ones(len(matrix), np.float32)])

    def _predict_with_models(self, design: ScaledFeatures, models: list[Any]) -> np.ndarray:
        return (self._encode_with_intercept(design) @ np.mean(models, axis=0).astype(np.float32))[
            :, None
        ] + self._band


def _compute_row_nanmean(columns: list[np.ndarray]) -> np.ndarray:

    stacked = np.array(columns)
    count = np.count_nonzero(~np.isnan(stacked), axis=0)
    return np.nansum(stacked, axis=0) / np.where(count, count, np.nan)
