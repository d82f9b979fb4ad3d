"""Figures from an independent implementation, and from the M4 competition."""

import pytest

from backtest_pipeline import Study, load_study, run_backtest

NAIVE = {
    "zurich_bikes": (25, 3325, 3123, 571.8178, 104.1342, 0.29671),
    "flu_admissions": (26, 5512, 5512, 486.5040, -73.9753, 0.63358),
    "chicago_stations": (26, 26208, 26208, 357.9535, -9.3500, 0.09461),
    "wind_power": (28, 4704, 4704, 0.20977, -0.00478, 0.51906),
    "m4_hourly": (1, 19872, 19872, 353.8563, 223.5529, 0.04831),
}


def run_naive(shared, name):
    study = load_study(shared / "studies" / f"{name}.yaml")
    models = {name: model for name, model in study.models.items() if model.kind == "seasonal_naive"}
    # Rebuilt without its file, so that no ledger is written beside the shared studies.
    sources = {
        n: s.model_copy(update={"path": str(study.directory / s.path)})
        for n, s in study.sources.items()
    }
    settings = dict(study) | {"models": models, "quantiles": (), "sources": sources}
    return run_backtest(Study(**settings), audit=False)


@pytest.mark.parametrize("name", NAIVE)
def test_the_seasonal_naive_matches_the_reference(shared, name):
    result = run_naive(shared, name)
    summary = result.summary()
    naive, rows = summary["models"]["naive"], (result.forecasts["model"] == "naive").sum()
    found = (summary["origins"], rows, naive["rows"], naive["mae"], naive["bias"], naive["wape"])
    assert found == pytest.approx(NAIVE[name], abs=6e-5)


def test_m4_hourly_gives_the_published_scores(shared):
    models = run_naive(shared, "m4_hourly").summary()["models"]
    found = [(round(100 * m["smape"], 3), round(m["mase"], 3)) for m in models.values()]
    assert found == [(13.912, 1.193), (43.003, 11.608)]
