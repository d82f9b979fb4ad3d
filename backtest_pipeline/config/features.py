"""Which features a model gets, and the defaults for each frequency."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from backtest_pipeline.config.settings import Count, Names, OneOrMore, Settings
from backtest_pipeline.config.timing.durations import Duration

Cycle = Literal["minute", "hour", "weekday", "day", "day_of_year", "week", "month", "quarter"]
Term = Cycle | Literal["weekend", "year"]

_SECONDS_PER_DAY = 86_400
_SECONDS_PER_YEAR = Duration(12, "month").seconds


def load_holiday_calendar(code: str, years: tuple[int, ...] = ()) -> Any:
    """Return the holidays for `code`, with English names regardless of the locale."""
    import holidays

    country, _, subdivision = code.partition("-")
    return holidays.country_holidays(
        country, subdiv=subdivision or None, years=years, language="en_US"
    )


def _normalize_holiday_code(code: str) -> str:
    """Return `code` as the holidays library spells it: "de-augsburg" gives "DE-Augsburg"."""
    country, separator, subdivision = code.upper().partition("-")
    try:
        calendar = load_holiday_calendar(country)
        names = [*calendar.subdivisions, *calendar.subdivisions_aliases]
        if subdivision not in names:
            subdivision = next((name for name in names if name.upper() == subdivision), subdivision)
        normalized = f"{country}{separator}{subdivision}"
        load_holiday_calendar(normalized)
    except NotImplementedError:
        raise ValueError(
            f'there are no holidays for "{code}". Write a country code, such as CH, '
            "or one with a subdivision, such as CH-ZH."
        ) from None
    return normalized


Holidays = Annotated[str, AfterValidator(_normalize_holiday_code)]


class SeasonalLags(Settings):
    season: Count
    count: Annotated[int, Field(ge=1, le=1000)] = 1


class Features(Settings):
    defaults: bool = False
    """Keep the default features beside these. A key set to `false` or `[]` drops one."""
    seasonal_lags: Annotated[tuple[SeasonalLags, ...], OneOrMore] = ()
    """The newest known values of the same season, such as the last four Mondays: `{season: 7,
    count: 4}`."""
    seasonal_means: Annotated[tuple[SeasonalLags, ...], OneOrMore] = ()
    """The mean of such values."""
    recent_means: Annotated[tuple[Count, ...], OneOrMore] = ()
    """Means of the newest known periods: `[7, 28]`."""
    momentum: bool = False
    """What the newest values were a season and a year earlier."""
    volatility: bool = False
    """How much the series varies, and how often it is zero."""
    last_year: bool = False
    """Last year's value, and how it stood to the level of that time."""
    all_series: bool = False
    """The lags and means of all series together."""
    staleness: bool = False
    """How old the newest known value is."""
    revision: bool = False
    """How much recent values usually change after they are first reported."""
    calendar: Annotated[tuple[Term, ...], OneOrMore] = ()
    """Any of `minute`, `hour`, `weekday`, `weekend`, `day`, `day_of_year`, `week`, `month`,
    `quarter` and `year`."""
    cyclic: Annotated[tuple[Cycle, ...], OneOrMore] = ()
    """Such terms as a sine and a cosine."""
    trend: bool = False
    """The date as a number."""
    holidays: Holidays | None = None
    """Holidays and the days beside them, such as `CH-ZH`."""
    columns: Names = ()
    """Other sources' values for the forecast period: `[weather.rain]`."""
    all_columns: bool = False
    """The same for every column of every other source."""
    column_changes: bool = False
    """How those values differ from those of nearby and earlier periods."""
    latest: Names = ()
    """Other sources' newest known values: `[prices.fuel]`."""
    function: str | None = None
    """Your own features, as `module:function`."""

    @property
    def disabled_keys(self) -> list[str]:
        """The default features that this block disables."""
        explicit_keys = self.model_fields_set if self.defaults else ()
        return sorted(key for key in explicit_keys if not getattr(self, key))


def resolve_features(block: Features | None, default_features: Features) -> Features:
    """Return `block`, merged with `default_features` if it sets `defaults`, or those if it is
    None.
    """
    if block is None or not block.defaults:
        return block or default_features
    disabled = {key: getattr(block, key) for key in block.disabled_keys}
    return _merge_features(default_features, block).model_copy(
        update=disabled | {"defaults": False}
    )


def get_default_season(frequency: Duration) -> int:
    """Return the periods per day if sub-daily, per week if daily, per year if monthly, or else
    1.
    """
    cycle = {"second": _SECONDS_PER_DAY, "day": 7, "business day": 5, "month": 12}[frequency.unit]
    return cycle // frequency.count if cycle % frequency.count == 0 else 1


def count_periods_per_year(frequency: Duration) -> int:
    """Return the periods per year. Unless monthly, a year is 52 weeks, which preserves the
    weekday.
    """
    if frequency.unit == "business day":
        return 52 * 5
    year = _SECONDS_PER_YEAR if frequency.unit == "month" else 364 * _SECONDS_PER_DAY
    return max(1, round(year / frequency.seconds))


def build_auto_features(
    frequency: Duration, holidays: str | None, declared: Features | None
) -> Features:
    """Return the features of `method: auto`: the defaults, more lags and means, and `declared`.

    A `declared` block alone determines which other columns are read, unless it sets `defaults`.
    """
    default_features, season = (
        build_default_features(frequency, holidays),
        get_default_season(frequency),
    )
    lags, means, lengths = {1: 8}, {}, [4, 13, 26, 52]
    if frequency.unit == "second":
        lags, lengths = {season: 7, 7 * season: 3, 1: 4}, [6, 3 * season]
    elif frequency.unit == "month":
        lags, means, lengths = {season: 4, 1: 4}, {season: 5}, [6, *(n * season for n in (2, 3, 6))]
    elif season > 1:
        lags, lengths = {season: 6, 1: season}, [3, *(n * season for n in (2, 8, 26))]
    extra_features = Features(
        seasonal_lags=tuple(SeasonalLags(season=s, count=n) for s, n in lags.items()),
        seasonal_means=tuple(SeasonalLags(season=s, count=n) for s, n in means.items()),
        recent_means=(season, *lengths),
        momentum=True,
        cyclic=("week",) if season == 1 and frequency.unit == "day" else (),
    )
    if declared is None or declared.defaults:
        return resolve_features(declared, _merge_features(extra_features, default_features))
    return _merge_features(
        _merge_features(extra_features, default_features.model_copy(update={"all_columns": False})),
        declared,
    )


def _merge_features(first: Features, second: Features) -> Features:
    merged = {}
    for key, value in first:
        other = getattr(second, key)
        merged[key] = (
            tuple(dict.fromkeys(value + other)) if isinstance(value, tuple) else other or value
        )
    return first.model_copy(update=merged)


@cache
def build_default_features(frequency: Duration, holidays: str | None) -> Features:
    season = get_default_season(frequency)
    settings: dict[str, object]
    if frequency.unit == "second":
        settings = {
            "seasonal_lags": [{"season": season, "count": 3}, {"season": 7 * season, "count": 2}],
            "seasonal_means": [{"season": season, "count": 7}, {"season": 7 * season, "count": 4}],
            "recent_means": sorted({1, 3, season, 7 * season}),
            "calendar": ["hour", "weekday"] + (["minute"] if frequency.seconds < 3600 else []),
        }
    elif frequency.unit == "month":
        settings = {
            "seasonal_lags": {"season": season, "count": 2},
            "recent_means": sorted({1, 3, season}),
            "calendar": ["month"],
        }
    elif season > 1:
        settings = {
            "seasonal_lags": {"season": season, "count": 4},
            "seasonal_means": {"season": season, "count": 8},
            "recent_means": [1, season, 4 * season],
            "calendar": ["weekday"],
        }
    else:
        settings = {"seasonal_lags": {"season": 1, "count": 4}, "recent_means": [4, 13]}
    flags = ["last_year", "all_series", "volatility", "staleness", "revision"]
    settings |= dict.fromkeys([*flags, "all_columns", "column_changes"], True)
    return Features.model_validate(settings | {"holidays": holidays})
