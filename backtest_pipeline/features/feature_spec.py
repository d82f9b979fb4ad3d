"""The settings that determine a model's feature rows."""

from dataclasses import dataclass

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.training import Training
from backtest_pipeline.features.scaling import Transform


@dataclass(frozen=True)
class FeatureSpec:
    config: Features
    difference: int | None
    transform: Transform
    training: Training
    max_rows: float  # of a fold's sample
    # With one estimator per series: the minimum sample per series, regardless of `max_rows`.
    rows_per_series: int | None = None
    oversample_rare: bool = True
    # For the audit: a digest of the feature function's arguments replaces its output.
    record_arguments: bool = False
