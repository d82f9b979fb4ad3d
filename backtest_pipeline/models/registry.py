"""Build the forecasters of a study."""

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.models.base import Forecaster
from backtest_pipeline.models.cold_start import COLD_START, ColdStartModel
from backtest_pipeline.models.hierarchy.reconciled import build_reconciliation_forecasters
from backtest_pipeline.models.kinds.seasonal_naive import SeasonalNaiveSettings
from backtest_pipeline.models.tuning import Tuned

LAST_RESORT = "seasonal naive (last resort)"


def build_forecasters(study: Study, first_origin: pd.Timestamp) -> dict[str, Forecaster]:
    """Return, by name, the study's models, the last-resort fallback and any cold-start model."""
    settings = study.models | {
        LAST_RESORT: SeasonalNaiveSettings(seasonal_naive=study.season_length)
    }
    forecasters = {
        name: Tuned(study, name, model)
        if model.build_candidates(name, study.training)
        else model.build_forecaster(study, name)
        for name, model in settings.items()
    }
    for name, model in study.models.items() if study.reconcile == "mint" else ():
        # Members are already reconciled.
        if forecasters[name].reconcilable and not forecasters[name].list_members():
            forecasters |= {
                forecaster.name: forecaster
                for forecaster in build_reconciliation_forecasters(study, name, model)
            }
    return forecasters | (
        {COLD_START: ColdStartModel(study, first_origin)} if study.cold_start else {}
    )
