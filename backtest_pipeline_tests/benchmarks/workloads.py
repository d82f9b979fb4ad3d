"""Write a shape's data, and a study for each estimator, to a directory."""

import json
from dataclasses import asdict

import numpy as np

from backtest_pipeline_tests.benchmarks.panel import write_panel
from backtest_pipeline_tests.benchmarks.rides import write_rides

MODELS = {
    "ridge": {"estimator": "sklearn.linear_model.Ridge"},
    "boosted": {
        "estimator": "sklearn.ensemble.HistGradientBoostingRegressor",
        "params": {"early_stopping": False},
    },
}


def write_workload(shape, directory, seed, models=MODELS):
    """The data, MODEL.yaml for each model, and shape.json for mlforecast's script."""
    directory.mkdir(parents=True, exist_ok=True)
    write = write_rides if shape.versioned else write_panel
    study = write(shape, directory, np.random.default_rng(seed))
    study |= {"timezone": "UTC", "horizon": shape.horizon}
    for name, model in models.items():
        whole = {"name": name, **study, "models": study["models"] | {name: model}}
        (directory / f"{name}.yaml").write_text(json.dumps(whole, indent=2))  # JSON is YAML
    (directory / "shape.json").write_text(json.dumps(asdict(shape)))
    return directory
