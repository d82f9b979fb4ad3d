"""A tuned model: at each origin, the candidate with the lowest loss on the actuals known then."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from backtest_pipeline.models.base import Forecaster, PastForecasts, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.past_losses import PastLosses


class Tuned(Forecaster):
    is_external = False  # only its candidates run the code that its settings name

    def list_members(self) -> list[str]:
        return list(self.settings.build_candidates(self.name, self.study.training))

    def load_code(self) -> dict[str, Any]:
        return {}

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {self.study.target_source}

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        candidates = self.list_members()
        losses = compute_candidate_losses(
            fold, [upstream.get_past_forecasts(name, fold) for name in candidates]
        )
        best = candidates[int(np.argmin(losses))]
        return replace(
            upstream.get_prediction(best, fold), chosen=best, recorded={"losses": losses}
        )


def compute_candidate_losses(fold: Fold, records: Sequence[PastForecasts]) -> np.ndarray:
    """Return each candidate's total loss on the same earlier rows."""
    losses = PastLosses(fold, records[0])  # intervals are built after the choice
    row_losses = np.array([losses.compute_row_losses(record.forecast) for record in records])
    # A failed row gets the worst candidate's loss, so that failing is never an advantage.
    return np.nansum(
        np.where(np.isnan(row_losses), np.fmax.reduce(row_losses, axis=0), row_losses), axis=1
    )
