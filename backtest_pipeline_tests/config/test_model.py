import pytest

from backtest_pipeline import InputError, load_study
from backtest_pipeline.config.source import Source
from backtest_pipeline_tests import shops


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizn": 7}, r'line \d+: unknown key "horizn". Did you mean "horizon"\?'),
        ({"timezone": "Europe/Zurick"}, 'Did you mean "Europe/Zurich"'),
        ({"frequency": "1.5 days"}, "not a duration"),
        ({"target": "sale.sales"}, 'no source "sale". Did you mean "sales"'),
        ({"baseline": "naiv"}, 'no model "naiv"'),
        ({"holidays": "XX"}, 'no holidays for "XX"'),
        ({"horizon": 10**9}, "less than or equal to 20000"),
        ({"origins": {"every": "Monday 06:00", "from": "06.01.2025"}}, "not a date"),
        ({"models": {"m": {"seasonal_naive": 7, "raw": True}}}, "`raw` does not apply"),
        ({"models": {"m": {}}}, "exactly one of .*`estimator`, .*`seasonal_naive`"),
        ({"models": {"m": "ridge"}}, r"models\.m: give exactly one of .*`estimator`, .* as in {"),
        ({"models": {"m": None}}, "give exactly one of"),
        ({"sources": {"sales": {"time": "date"}}}, "`available_after: 2 days`"),
        ({"sources": {"sales": {"time": "d", "available": "always"}}}, "cannot be always known"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, changes, message):
    with pytest.raises(InputError, match=message) as error_info:
        load_study(shops.write_study(tmp_path, **changes))
    assert str(error_info.value).startswith("study.yaml, line ")


def test_the_line_is_that_of_the_unknown_key(tmp_path):
    file = shops.write_study(tmp_path, training={"window": "4 weeks", "gapp": "1 day"})
    line = file.read_text().splitlines().index("  gapp: 1 day") + 1
    with pytest.raises(InputError, match=f"line {line}: training: unknown key"):
        load_study(file)


def test_no_delay_reads_as_it_was_written_and_is_stored_as_old_approvals_have_it():
    source = Source(path="sales.csv", time="day", available_after="0 days")
    assert source.declared_availability == "known 0 days after each period ends"
    assert source.model_dump()["available_after"] == "0 weeks"
