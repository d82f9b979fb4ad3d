"""The cold-start model. It forecasts held-out and new series instead of the fold's rows."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.attributes import select_attributes
from backtest_pipeline.models import peers
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.estimator.factory import EstimatorFactory, Fitter, Recorder
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.identity import Identity
from backtest_pipeline.models.kinds.estimator import EstimatorSettings

COLD_START = "cold start"


class ColdStartModel(Forecaster):
    settings: EstimatorSettings

    def __init__(self, study: Study, first_origin: pd.Timestamp) -> None:
        cold_start = study.cold_start
        assert cold_start
        features = Features(all_columns=True)
        settings = EstimatorSettings(
            estimator=cold_start.estimator, params=cold_start.params, features=features
        )
        super().__init__(study, COLD_START, settings)
        self._first_origin, self._record_inputs = first_origin, False

    @cached_property
    def identity(self) -> Identity:
        identity = Identity.from_settings(self.study, self.settings)
        study = self.study
        return replace(
            identity,
            context=[identity.context, study.cold_start, study.quantiles, self._first_origin],
        )

    def validate_first_fold(self, first_fold: Fold) -> None:
        select_attributes(first_fold.snapshot)
        peer_count = len(first_fold.snapshot.labels.present_series) - len(
            peers.select_held_out_series(first_fold.snapshot)
        )
        if peer_count < peers.MIN_PEERS:
            raise InputError(
                f"{self.study.format_config_location('cold_start')}: cold start learns from "
                f"{peers.MIN_PEERS} series or more, and {peer_count} would be left at the first "
                "origin. Lower `share`."
            )

    def load_code(self) -> dict[str, Any]:
        return super().load_code() | {"handles_missing": self._factory.handles_missing}

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        held_out_names = peers.select_held_out_series(
            fold.get_earlier_fold(min(self._first_origin, fold.origin)).snapshot
        )
        recorder = Recorder(self.traits["handles_missing"], "mean")
        fitter: Fitter = recorder if self._record_inputs else self._factory
        forecasts = peers.forecast_cold_start(fold.snapshot, held_out_names, fitter)
        missing = np.full(len(fold.rows), np.nan)
        return Prediction(
            fold.rows, missing, other_rows=forecasts, recorded=recorder.get_recorded_inputs()
        )

    def list_probed_sources(self, fold: Fold) -> set[str]:
        attributes = select_attributes(fold.snapshot)
        return {self.study.target_source, *(name.partition(".")[0] for name in attributes)}

    def build_audit_model(self) -> Forecaster:
        recording = copy(self)
        recording._record_inputs = True
        return recording

    @cached_property
    def _factory(self) -> EstimatorFactory:
        return EstimatorFactory(self.study, self.settings, ("cold_start",))
