import pandas as pd
import pytest

from backtest_pipeline import InputError, backtest
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales

MARKUP_NAME = "<b>\x1b[2J"
SALES = build_sales(shops=("north", MARKUP_NAME))


@pytest.fixture(scope="module")
def result():
    def flat(sources, origin, rows):
        if origin.day == 4:
            raise ValueError("<i>no</i>")
        return rows.assign(**{"forecast": origin.day, "q0.1": 1, "q0.9": 30})

    keys = FAST_OPTIONS | {"origins": 3, "horizon": 3, "quantiles": [0.1, 0.9], "audit": False}
    with pytest.warns(UserWarning, match="failed at 1 of 3"):
        return backtest(SALES, models={MARKUP_NAME: flat}, **keys)


def test_the_table_has_the_scores_and_keeps_text_as_text(result):
    north, other = (SALES["units"][SALES["shop"] == s].to_numpy() for s in ("north", MARKUP_NAME))
    days = [monday + n for monday in (63, 70, 77) for n in range(3)]
    mae = (
        sum(
            abs(shop_sales[day] - shop_sales[day - 7])
            for shop_sales in (north, other)
            for day in days
        )
        / 18
    )
    text, html = repr(result), result._repr_html_()
    assert f" {mae:.3f} " in text
    assert f">{mae:.3f}<" in html
    assert len(text.splitlines()) < 20
    assert "\x1b" not in text
    assert "&lt;b&gt;" in html
    assert "&lt;i&gt;no" in html
    assert "<b>" not in html


def test_the_plot_draws_only_what_a_model_forecast_itself(result):
    interval, actual, flat = result.plot("north", MARKUP_NAME).data
    drawn = pd.Series(flat.y, pd.to_datetime(flat.x)).dropna()
    assert drawn.to_dict() == {pd.Timestamp(2024, 3, d + n): d for d in (11, 18) for n in range(3)}
    assert list(flat.y[-4:]) == [None, 18, 18, 18]  # and no line across the days between
    assert set(interval.y) == {1, 30, None}
    assert actual.y[-1] == SALES["units"][79]
    assert "<b>" not in flat.name


def test_the_plot_shows_the_largest_series_unless_told(result):
    assert result.plot().layout.title.text.startswith("&lt;b&gt;")
    with pytest.raises(InputError, match='Did you mean "north"'):
        result.plot("nort")
