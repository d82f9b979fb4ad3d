"""seasonal_naive: 7"""

from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.settings import Count
from backtest_pipeline.config.study import Study
from backtest_pipeline.features.lags import forecast_seasonal_naive
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold


class SeasonalNaiveSettings(ModelSettings):
    kind = "seasonal_naive"

    seasonal_naive: Count
    """Repeat the value so many periods back, or a multiple if that is not known yet."""

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return SeasonalNaive(study, name, self)

    def get_source_names(self, study: Study) -> set[str]:
        return {study.target_source}


class SeasonalNaive(Forecaster):
    settings: SeasonalNaiveSettings

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        values, _ = forecast_seasonal_naive(
            fold.snapshot.labels, fold.rows, self.settings.seasonal_naive
        )
        return Prediction(fold.rows, values)
