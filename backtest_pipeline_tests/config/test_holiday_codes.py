from datetime import date

import pytest

from backtest_pipeline.config.features import Features, load_holiday_calendar


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ch-zh", "CH-ZH"),
        ("de", "DE"),
        ("DE-Augsburg", "DE-Augsburg"),
        ("es-barcelona", "ES-Barcelona"),
        ("CH-STADT ZURICH", "CH-Stadt Zurich"),
        ("de-baden-württemberg", "DE-Baden-Württemberg"),
    ],
)
def test_a_holiday_code_is_accepted_in_any_case(code, expected):
    assert Features(holidays=code).holidays == expected


def test_a_city_has_its_own_holiday():
    augsburg_peace_festival = date(2025, 8, 8)
    assert augsburg_peace_festival in load_holiday_calendar(
        Features(holidays="de-augsburg").holidays
    )
    assert augsburg_peace_festival not in load_holiday_calendar("DE-BY")


def test_an_unknown_subdivision_is_rejected():
    with pytest.raises(ValueError, match="DE-Atlantis"):
        Features(holidays="DE-Atlantis")
