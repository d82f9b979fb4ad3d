"""The loss of earlier forecasts, against the actuals that are known at an origin."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from backtest_pipeline.metrics import POINT_METRICS, Errors, compute_row_terms
from backtest_pipeline.models.base import PastForecasts
from backtest_pipeline.models.error_scales import compute_error_scales
from backtest_pipeline.models.fold import Fold


class PastLosses:
    """Scores forecasts of the rows of `past_forecasts`, by default with the point ranking
    metric.
    """

    def __init__(
        self, fold: Fold, past_forecasts: PastForecasts, metric: str | None = None
    ) -> None:
        study, labels, rows = fold.study, fold.snapshot.labels, past_forecasts.rows
        ranking = study.ranking_metric if study.ranking_metric in POINT_METRICS else "cost"
        self._metric, self._cost = metric or ranking, study.cost
        self._actual, _ = labels.get_cells(labels.find_positions(rows.series, rows.periods))
        self._scale = self._actual * np.nan
        if self._metric == "mase":
            self._scale = fold.compute_mase_scales()[rows.series]
        self._error_fields = (
            compute_error_scales(fold, rows) if study.weight or self._metric == "rmsse" else {}
        )
        paths, _ = pd.factorize(past_forecasts.origin * len(fold.snapshot.series) + rows.series)
        self._error_fields |= {"paths": paths}

    def compute_row_losses(
        self, forecast: np.ndarray, quantiles: Mapping[float, np.ndarray] = {}
    ) -> np.ndarray:
        """Return each row's loss, or NaN where the forecast or the actual is missing."""
        under, over = self._cost.under, self._cost.over
        errors = Errors(
            self._actual, forecast, self._scale, dict(quantiles), under, over, **self._error_fields
        )
        return np.where(np.isfinite(forecast), compute_row_terms(self._metric, errors), np.nan)
