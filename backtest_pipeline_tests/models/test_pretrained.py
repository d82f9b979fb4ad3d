"""Test everything except the network, which is stubbed. test_chronos.py runs real networks."""

import io
import json
from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.models.pretrained import contexts, network, weights
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.sections.release import build_release_section
from backtest_pipeline.reporting.terminal import print_result
from backtest_pipeline_tests import shops, towns

MODEL = {"pretrained": "weights"}
ONE_ORIGIN = {"at": "2024-04-01 06:00"}
LEVELS = [0.01, 0.05, *(n / 10 for n in range(1, 10)), 0.95, 0.99]


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Stub the network: log-normal around the latest label plus the step. Return a call log
    reader.
    """
    (log := tmp_path / "calls").touch()

    class Trend:
        is_sequential = True

        def __init__(self, _):
            pass

        def predict_quantiles(self, batch):
            with log.open("a") as file:
                shapes = {name: table.shape for name, table in batch.covariates.items()}
                print(json.dumps({"labels": batch.labels.shape} | shapes), file=file)
            latest = pd.DataFrame(batch.labels).ffill(axis=1).to_numpy()[:, -1:]
            median = latest + np.arange(1, batch.steps + 1)
            return {q: median * np.exp(0.5 * NormalDist().inv_cdf(q)) for q in LEVELS}

    monkeypatch.setattr(network, "Network", Trend)
    monkeypatch.setattr(weights, "find_spec", lambda _: True)
    write_weights(tmp_path)
    return lambda: list(map(json.loads, log.read_text().splitlines()))


def write_weights(directory, family="Chronos2Pipeline", content=b"1"):
    (directory / "weights").mkdir(exist_ok=True)
    (directory / "weights/config.json").write_text(json.dumps({"chronos_pipeline_class": family}))
    (directory / "weights/model.safetensors").write_bytes(content)


def forecast_frame(directory, frame, model=None, delay="3 days", **changes):
    study = shops.make_single_source_study(
        "1 day",
        ONE_ORIGIN,
        5,
        delay,
        models={"m": MODEL | (model or {})},
        quantiles=[0.5, 0.9],
        **changes,
    )
    study.set_directory(directory)
    return run_backtest(study, sources={"y": frame}, audit=False).forecasts


DAYS = pd.date_range("2024-01-01", "2024-04-30")


@pytest.mark.parametrize("lead", [-6, 0, 10])
def test_it_forecasts_across_late_labels_to_the_right_periods(tmp_path, calls, lead):
    rows = forecast_frame(tmp_path, shops.make_counting_series(DAYS), lead=lead)
    assert rows["q0.5"].tolist() == rows["actual"].tolist()


def test_a_horizon_of_one_day_has_its_own_length_at_each_origin(tmp_path, calls):
    hours = pd.date_range("2024-10-20", "2024-10-30", freq="h", tz="Europe/Berlin")
    origins = {"every": "day 00:30", "from": "2024-10-26", "to": "2024-10-27"}
    settings = {"timezone": "Europe/Berlin", "models": {"m": MODEL | {"point": "median"}}}
    (study := shops.make_single_source_study("1 hour", origins, "1 day", **settings)).set_directory(
        tmp_path
    )
    rows = run_backtest(
        study, sources={"y": shops.make_counting_series(hours)}, audit=False
    ).forecasts
    assert len(rows) == 24 + 25 and rows["forecast"].tolist() == rows["actual"].tolist()


def test_under_mint_it_forecasts_the_sums_too(tmp_path, calls):
    settings = {"levels": "total", "reconcile": "mint", "origins": ONE_ORIGIN}
    file = shops.write_study(
        tmp_path, models={"m": MODEL}, training={"window": "3 weeks"}, **settings
    )
    assert run_backtest(file, audit=False).ok
    assert {"labels": [1, 90], "weather.rain": [1, 98]} in calls()


def test_its_forecast_is_the_mean_of_its_quantiles_or_on_request_the_median(tmp_path, calls):
    """A log-normal's mean is exp(sigma² / 2) times its median, and 1.077 if cut at its q0.9."""
    cut = forecast_frame(tmp_path, shops.make_counting_series(DAYS))
    assert (cut["forecast"] / cut["q0.5"]).tolist() == pytest.approx([1.077] * 5, abs=0.005)
    rows = forecast_frame(tmp_path, shops.make_counting_series(DAYS).replace({"y": {5: 1e4}}))
    assert (rows["forecast"] / rows["q0.5"]).tolist() == pytest.approx(
        [np.exp(0.125)] * 5, abs=0.005
    )
    assert (rows["q0.9"] / rows["q0.5"]).tolist() == pytest.approx([1.898] * 5, abs=0.001)
    median = forecast_frame(tmp_path, shops.make_counting_series(DAYS), {"point": "median"})
    assert median["forecast"].tolist() == rows["q0.5"].tolist()


def test_many_series_go_in_small_batches_and_a_long_silent_one_is_forecast_too(tmp_path, calls):
    frames = [shops.make_counting_series(DAYS, f"s{n:03}").assign(y=float(n)) for n in range(250)]
    frame = pd.concat([*frames, shops.make_counting_series(DAYS[:10], "silent")])
    rows = forecast_frame(tmp_path, frame, {"context": 30}).query("horizon == 1")
    assert (rows["q0.5"] - 4).tolist() == [*range(250), 9]
    assert [call["labels"] for call in calls()] == [[84, 30], [84, 30], [83, 30]]


def test_the_network_runs_once_for_each_origin_and_not_for_the_audit(tmp_path, calls):
    result = run_backtest(shops.write_study(tmp_path, models={"m": MODEL}, quantiles=[0.1, 0.9]))
    assert (result.verdict, len(calls())) == ("clean", 3)
    assert calls()[0] == {"labels": [3, 90], "weather.rain": [3, 98]}


def test_chronos_bolt_is_shown_no_covariates(tmp_path, calls):
    write_weights(tmp_path, "ChronosBoltPipeline")
    run_backtest(shops.write_study(tmp_path, models={"m": MODEL}, origins=ONE_ORIGIN), audit=False)
    assert calls() == [{"labels": [3, 90]}]


def test_the_audit_finds_labels_that_it_is_shown_too_early(tmp_path, calls, monkeypatch):
    original = contexts.Contexts.build_batch

    def build_leaking_batch(self, series):
        later = self.fold.snapshot._archive.get_snapshot(self.fold.origin + pd.Timedelta(days=1))
        fold = Fold(later, self.fold._cache)
        return original(contexts.Contexts(fold, self.length, (), None), series)

    monkeypatch.setattr(contexts.Contexts, "build_batch", build_leaking_batch)
    assert (
        run_backtest(shops.write_study(tmp_path, models={"m": MODEL}, origins=ONE_ORIGIN)).verdict
        == "leak"
    )


def test_identity_depends_on_the_weights_content_and_not_their_path_or_date(tmp_path, calls):
    def get_digest(model, **changes):
        study = load_study(shops.write_study(tmp_path, models={"m": model}, **changes))
        return build_identity(study, "m").digest

    first = get_digest(MODEL)
    (tmp_path / "weights").rename(tmp_path / "moved")
    other_lags = {"recent_means": 3, "columns": "weather.rain"}
    assert (
        get_digest({"pretrained": "moved", "released": "2024-01-01"}, features=other_lags) == first
    )
    write_weights(tmp_path, content=b"2")
    assert get_digest(MODEL) != first


def run_with_release_date(directory, day):
    model = MODEL | {"point": "median"} | ({"released": day} if day else {})
    models = {"latest": towns.MODELS["latest"], "m": model, "mix": {"ensemble": ["latest", "m"]}}
    frame = towns.make_trips().query("town != 'zurich'")
    return run_backtest(
        towns.write_study(directory, frame, models=models, holdout=None), audit=False
    )


def test_origins_before_the_release_are_an_assumption_and_scored_apart(tmp_path, calls):
    result = run_with_release_date(tmp_path, "2024-02-27")
    assert result.assumptions.keys() == {"trips", "m", "mix"}
    assert "2 of 4 origins come before the release on 2024-02-27" in result.assumptions["mix"]
    by_release = result.metrics("release", {"model": "latest"})
    assert by_release[["release", "rows", "mae"]].values.tolist() == [
        ["before", 28, 4],
        ["after", 28, 4],
    ]
    assert len(result.summary()["by_release"]) == 6
    print_result(result, console := Console(file=io.StringIO(), width=200))
    output = console.file.getvalue()
    assert "Before and after release" in output and result.assumptions["m"] in output
    assert "At the 2 origins after its release" in output
    assert build_release_section(ReportData(result)).blocks[0].rows[3][:3] == ["after", "m", "28"]


@pytest.mark.parametrize(("day", "assumed"), [("2024-02-19", False), (None, True)])
def test_nothing_is_assumed_after_the_release_and_all_where_it_is_unstated(
    tmp_path, calls, day, assumed
):
    result = run_with_release_date(tmp_path, day)
    assert ("m" in result.summary()["assumptions"]) == assumed
    assert set(result.metrics("release")["release"]) == {"before" if assumed else "after"}


@pytest.mark.parametrize(
    ("model", "family", "message"),
    [
        ({"pretrained": "./wieghts"}, "Chronos2Pipeline", 'no folder "./wieghts"'),
        ({"pretrained": "."}, "Chronos2Pipeline", "must hold config.json"),
        ({"revision": "main"}, "Chronos2Pipeline", "has no `revision`"),
        ({}, "BertModel", "neither Chronos-2 nor Chronos-Bolt"),
        ({"features": {"recent_means": 7}}, "Chronos2Pipeline", "reads the history itself"),
        ({"features": {"columns": "weather.rain"}}, "ChronosBoltPipeline", "takes no `features`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, calls, model, family, message):
    write_weights(tmp_path, family)
    with pytest.raises(InputError, match=rf"line \d+: .*{message}"):
        run_backtest(shops.write_study(tmp_path, models={"m": MODEL | model}))


@pytest.mark.parametrize("name", ["weights", "amazon/chronos-2"])
def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, calls, monkeypatch, name):
    monkeypatch.setattr(weights, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'line \d+: .*pip install "\.\[pretrained\]"'):
        run_backtest(shops.write_study(tmp_path, models={"m": {"pretrained": name}}))
