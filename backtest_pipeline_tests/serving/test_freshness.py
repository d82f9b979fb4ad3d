from datetime import date

import pandas as pd
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.examples.write import write_example
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.monitoring.data_checks import check_freshness
from backtest_pipeline.serving.freshness import FreshnessChecker
from backtest_pipeline_tests import shops

NOW = pd.Timestamp("2027-01-01", tz="UTC")
WEEKS = {"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-05-13"}


def find_stale_sources(study, tables=None):
    freshness = FreshnessChecker(study, load_sources(study, tables), NOW)
    return {
        f"{origin:%m-%d} {staleness.source}": staleness.finding
        for origin in study.origins.list_until(NOW, study.timezone)
        for staleness in freshness.get_stale_sources(origin)
    }


def build_tables_without(source, rows):
    tables = shops.make_frames()
    return tables | {source: tables[source].query(f"not ({rows})")}


def test_a_year_of_usual_delays_and_revisions_is_fresh(tmp_path):
    file = write_example("rides", tmp_path, cities=12, weeks=52, until=date(2026, 12, 31))
    origins = {"every": "Monday 06:00", "from": "2026-01-05", "to": "2026-12-28"}
    study = load_study(file)
    assert (
        find_stale_sources(
            study.model_copy(update={"origins": shops.make_study(origins=origins).origins})
        )
        == {}
    )


def test_a_mistyped_date_does_not_hide_a_later_outage():
    tables = build_tables_without("sales", "date > '2024-04-25'")
    tables["sales"].loc[40, "date"] = pd.Timestamp("2025-02-10")
    findings = find_stale_sources(shops.make_study(origins=WEEKS), tables)
    assert list(findings) == ["04-29 sales", "05-06 sales", "05-13 sales"]
    assert "Late: its newest value is for Thu 2024-04-25" in findings["04-29 sales"]


def test_an_outage_stays_late_however_long_it_lasts():
    findings = find_stale_sources(
        shops.make_study(origins=WEEKS), build_tables_without("sales", "date > '2024-04-04'")
    )
    assert list(findings) == [
        f"{day:%m-%d} sales" for day in pd.date_range("2024-04-08", "2024-05-13", freq="7D")
    ]
    assert "for Thu 2024-04-04, which is 2 days behind" in findings["04-08 sales"]


@pytest.mark.parametrize(
    ("source", "rows", "finding"),
    [
        (
            "sales",
            "shop == 'a' and '2024-04-12' < date <= '2024-04-13'",
            "33% of its values for Sat 2024-04-13",
        ),
        ("sales", "'2024-04-09' <= date <= '2024-04-11'", "43% of its values for the 1 week up to"),
        ("weather", "'2024-04-11T00:00Z' < issued < '2024-04-16T00:00Z'", "4 days behind"),
    ],
)
def test_a_missing_series_a_hole_or_an_old_forecast_is_found(source, rows, finding):
    findings = find_stale_sources(shops.make_study(), build_tables_without(source, rows))
    assert list(findings) == [f"04-15 {source}"]
    assert finding in findings[f"04-15 {source}"]


def test_a_delivery_of_empty_values_counts_as_none():
    tables = shops.make_frames()
    tables["sales"].loc[tables["sales"]["date"] >= "2024-04-12", "sales"] = None
    assert list(find_stale_sources(shops.make_study(), tables)) == ["04-15 sales"]


def test_a_source_without_weekend_deliveries_is_not_late_on_mondays():
    tables = shops.make_frames()
    reported = tables["sales"]["reported"]
    wait = reported.dt.day_of_week.map({5: 2, 6: 1}).fillna(0) * pd.Timedelta(days=1)
    tables["sales"]["reported"] = reported + wait
    assert (
        find_stale_sources(shops.make_study(origins=WEEKS | {"every": "day 06:00"}), tables) == {}
    )


@pytest.mark.parametrize(("restored", "found"), [("04-16", ["04-15 sales"]), ("04-15", [])])
def test_a_withdrawn_value_is_missing_until_it_is_restored(restored, found):
    tables = shops.make_frames()
    first = tables["sales"].query("date >= '2024-04-13'").iloc[:1]
    withdrawn = first.assign(sales=float("nan"), reported=pd.Timestamp("2024-04-15T01:00Z"))
    again = first.assign(reported=pd.Timestamp(f"2024-{restored}T02:00Z"))
    tables["sales"] = pd.concat([tables["sales"], withdrawn, again])
    assert list(find_stale_sources(shops.make_study(), tables)) == found


def test_findings_are_the_same_where_series_are_judged_in_batches(monkeypatch):
    study, tables = shops.make_study(origins=WEEKS), shops.make_frames()
    sales = tables["sales"]
    silent = (sales["shop"] == sales["shop"].iloc[0]) & (sales["date"] > "2024-04-20")
    tables["sales"] = sales[~silent]
    at_once = find_stale_sources(study, tables)
    assert any(finding.startswith("Incomplete") for finding in at_once.values())
    monkeypatch.setattr("backtest_pipeline.runtime.chunks._CHUNK_SIZE", 5)
    assert find_stale_sources(study, tables) == at_once


def test_an_origin_with_fewer_than_two_before_it_neither_passes_nor_fails():
    study = shops.make_study(origins=WEEKS | {"from": "2024-01-08", "to": "2024-01-22"})
    (source_loader := SourceLoader(study, None)).load_all(
        build_tables_without("weather", "date < '2024-01-16'")
    )
    (check,) = check_freshness(source_loader, study.origins.list_until(NOW, study.timezone))
    assert (check.origin.day, check.passed, check.message) == (22, True, "Checked: sales.")
