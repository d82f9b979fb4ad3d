"""104 Mondays of a launched study, with a fault injected on some of them.

A Monday with a fault runs the whole command, with Dagster and its alerts. To save time, the Mondays
in between are issued in one batch without Dagster, and must pass every check.
"""

import random
import shutil

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    approve_model,
    invoke_cli,
    read_alerts,
    read_issued_forecast,
    travel_to,
    write_study,
)

MONDAYS = pd.date_range("2024-04-01 06:00", periods=104, freq="7D", tz="UTC")
TABLES = shops.make_frames(days=830)
RIDGE = shops.RIDGE | {"refit_every": 26, "training": {"window": "3 weeks"}}
MODELS = {"naive": {"seasonal_naive": 14}, "ridge": RIDGE}
FORECAST_COLUMNS = ["model", "series", "event_time", "forecast"]
FLAG_COLUMNS = ["stale", "fallback", "suspect"]


class WeeklyScenario:
    """The study directory at one origin. Each `inject_` method adds a fault that lasts one week."""

    def __init__(self, directory, origin):
        self.directory, self.origin, self.settings = directory, origin, {"models": MODELS}
        self.sales = TABLES["sales"][TABLES["sales"]["reported"] < origin].copy()
        self.weather = TABLES["weather"][TABLES["weather"]["issued"] < origin].copy()
        self.age = (origin.tz_localize(None) - self.sales["date"]).dt.days
        self.write_study()

    def write_study(self):
        tables = {"sales": self.sales, "weather": self.weather}
        self.file = write_study(self.directory, tables, **self.settings)

    def issue_forecast(self):
        with travel_to(self.origin.tz_localize(None) + pd.Timedelta(minutes=1)):
            return Run(load_study(self.file), self.directory / "out").get_issue_checks()

    def run_command(self, file=None):
        with travel_to(self.origin.tz_localize(None) + pd.Timedelta(minutes=1)):
            return invoke_cli(
                "run", file or self.file, "--out", self.directory / "out", "--no-audit"
            )

    def _select_one_row(self):
        return (self.age == 4) & (self.sales["shop"] == "b")

    def inject_partial_export(self):
        self.sales = self.sales[self.sales["shop"] != "c"]
        self.write_study()

    def inject_stale_export(self):
        self.sales = self.sales[self.age > 7]
        self.write_study()

    def inject_barcode_value(self):
        self.sales.loc[self._select_one_row(), "sales"] = 7612345678901
        self.write_study()

    def inject_mistyped_date(self):
        self.sales.loc[self._select_one_row(), "date"] += pd.Timedelta(days=365)
        self.write_study()

    def inject_empty_covariate(self):
        self.weather.loc[self.weather["date"] >= f"{self.origin:%F}", "rain"] = np.nan
        self.write_study()

    def inject_missing_source(self):
        (self.directory / "weather.parquet").unlink()

    def inject_broken_candidate(self):
        candidate = shops.RIDGE | {"features": {"columns": ["sales.discount"]}}
        self.settings = {"models": MODELS | {"idea": candidate}}
        self.write_study()

    def inject_broken_metric(self):
        self.settings |= {"metrics": {"worst": "gone:worst"}}
        self.write_study()

    def inject_edited_model(self):
        self.settings = {"models": MODELS | {"ridge": {"seasonal_naive": 1}}}
        self.write_study()

    def inject_damaged_database(self):
        (history := self.directory / "out/dagster/history").mkdir(parents=True, exist_ok=True)
        (history / "runs.db").write_text("not a database" * 100)

    def inject_damaged_working_files(self):
        for pattern in (
            "current/*",
            "format.json",
            "scores_shown.json",
            f"cache/*/*/*-{self.origin:%d}T*",
        ):
            for file in (self.directory / "out/store").glob(pattern):
                file.write_bytes(bytes(9))

    def inject_earlier_study_copy(self):
        (north := self.directory / "north").mkdir(exist_ok=True)
        assert (
            self.run_command(write_study(north, shops.make_frames(830, ["x", "y"]))).exit_code == 2
        )


FAULTS = [name for name in vars(WeeklyScenario) if name.startswith("inject_")]


def launch_study(directory):
    directory.mkdir()
    approve_model((first := WeeklyScenario(directory, MONDAYS[0])).file, "ridge")
    return first.issue_forecast()


@pytest.mark.slow
def test_each_monday_has_the_undisturbed_forecast_or_a_mark_and_one_alert(tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    control, faulty = tmp_path / "calm", tmp_path / "rough"
    assert all(
        check.passed
        for check in launch_study(control) + WeeklyScenario(control, MONDAYS[-1]).issue_forecast()
    )
    launch_study(faulty)
    fault_by_origin = dict(
        zip(random.Random(16).sample(list(MONDAYS[1:]), 12), FAULTS, strict=True)
    )
    alert_counts = {}
    for origin in MONDAYS[1:]:
        if fault := fault_by_origin.get(origin):
            monday, before = WeeklyScenario(faulty, origin), len(read_alerts(faulty))
            getattr(monday, fault)()
            monday.run_command()
            alert_counts[origin] = len(read_alerts(faulty)) - before
            if fault == "inject_damaged_database":
                shutil.rmtree(faulty / "out/dagster")
        elif origin + pd.Timedelta(weeks=1) in fault_by_origin or origin == MONDAYS[-1]:
            assert all(check.passed for check in WeeklyScenario(faulty, origin).issue_forecast()), (
                origin
            )
    differing = []
    for origin in MONDAYS:
        rows, undisturbed = (
            read_issued_forecast(study_directory, f"{origin:%Y-%m-%dT%H%M}")
            for study_directory in (faulty, control)
        )
        if not rows[FORECAST_COLUMNS].equals(undisturbed[FORECAST_COLUMNS]):
            differing.append(fault := fault_by_origin.get(origin))
            assert (rows[FLAG_COLUMNS].any(axis=None), alert_counts.get(origin)) == (True, 1), fault
        assert rows["forecast"].between(0, 1e4).all()
    assert len(list((faulty / "out/issued").iterdir())) == 104
    harmless = {"inject_broken_candidate", "inject_broken_metric", "inject_damaged_database"}
    harmless |= {"inject_damaged_working_files", "inject_earlier_study_copy"}
    assert set(differing) == set(FAULTS) - harmless
