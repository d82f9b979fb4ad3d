import operator

import dagster as dg
import pandas as pd
import pytest

from backtest_pipeline import InputError, leak_check

ORIGIN = "2026-03-01"


class Uplift(dg.ConfigurableResource):
    factor: float


class Window(dg.Config):
    days: int


@dg.asset(key_prefix="raw")
def orders():
    days = pd.date_range("2026-02-01", periods=40)
    return pd.DataFrame({"day": days, "count": range(40), "booked_at": days + pd.Timedelta("30h")})


def build_assets(compare, partitions=None):
    @dg.asset(ins={"orders": dg.AssetIn(orders.key)}, partitions_def=partitions)
    def history(config: Window, orders: pd.DataFrame):
        return orders[compare(orders["booked_at"], pd.Timestamp(ORIGIN))].tail(config.days)

    @dg.asset(partitions_def=partitions)
    def forecast(context, history: pd.DataFrame, uplift: Uplift):
        context.log.info("forecasting")
        return [history["count"].mean() * uplift.factor]

    return history, forecast


def evaluate_leak_check(compare, origin=ORIGIN, partitions=None, **options):
    history, forecast = build_assets(compare, partitions)
    check = leak_check(forecast, {orders: "booked_at"}, origin, via=[history])
    result = dg.materialize(
        [orders, history, forecast, check],
        resources={"uplift": Uplift(factor=1.1)},
        run_config={"ops": {"history": {"config": {"days": 7}}}},
        raise_on_error=False,
        **options,
    )
    (evaluation,) = result.get_asset_check_evaluations()
    return evaluation


@pytest.mark.slow
def test_a_users_project_fails_its_check_and_passes_after_the_fix():
    failed = evaluate_leak_check(operator.le)
    assert not failed.passed
    assert failed.metadata["leaking_sources"].value == "raw/orders"
    assert "Look for <= where < is meant" in failed.description
    assert evaluate_leak_check(operator.lt).passed


def test_the_origin_may_follow_from_the_partition():
    partitions = dg.StaticPartitionsDefinition([ORIGIN])
    assert evaluate_leak_check(operator.lt, pd.Timestamp, partitions, partition_key=ORIGIN).passed


def test_an_asset_missing_between_raw_and_forecast_is_named():
    with pytest.raises(InputError, match='without "history"'):
        leak_check(build_assets(operator.lt)[1], {orders: "booked_at"}, ORIGIN)


RANGE_KEYS = ["2026-02-20", ORIGIN]


@pytest.mark.parametrize(
    ("get_cutoff", "expected_text"),
    [
        (lambda key, keys: key, "CLEAN"),
        pytest.param(lambda key, keys: ORIGIN, "LEAK", marks=pytest.mark.slow),
        pytest.param(lambda key, keys: keys[-1], "other values", marks=pytest.mark.slow),
    ],
    ids=["own key", "leak in the first partition", "leak only in a range"],
)
def test_a_single_run_backfill_is_audited_at_each_partition(get_cutoff, expected_text):
    @dg.asset(
        ins={"orders": dg.AssetIn(orders.key)},
        partitions_def=dg.StaticPartitionsDefinition(RANGE_KEYS),
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def forecast(context, orders):
        keys = context.partition_keys
        means = [orders[orders.booked_at < get_cutoff(key, keys)]["count"].mean() for key in keys]
        return pd.DataFrame({"key": keys, "forecast": means})

    result = dg.materialize(
        [orders, forecast, leak_check(forecast, {orders: "booked_at"}, pd.Timestamp)],
        tags={
            "dagster/asset_partition_range_start": RANGE_KEYS[0],
            "dagster/asset_partition_range_end": RANGE_KEYS[-1],
        },
        resources={"io_manager": dg.mem_io_manager},
        raise_on_error=False,
    )
    (evaluation,) = result.get_asset_check_evaluations()
    assert expected_text in evaluation.description
    assert result.success == (expected_text == "CLEAN")
