"""Parse calendar dates such as 2024-01-31, 31.01.24, Jan 31 2024, 2024-Q1 and 2024-W05."""

import re
from datetime import date
from typing import Literal, NamedTuple

from backtest_pipeline.config.timing.durations import Duration

DateOrder = Literal["day_first", "month_first", "year_first"]
DAY = Duration(1, "day")

# English, German, French, Spanish, Italian, Dutch and Portuguese.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio januari janeiro",
    "february februar février febrero febbraio februari fevereiro",
    "march märz mrz mars marzo maart mrt março",
    "april avril abril aprile",
    "may mai mayo maggio mei maio",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_WEEKDAY = re.compile(
    r"^((mon|tue|wed|thu|fri|sat|sun)[a-z]*|mo|di|mi|do|fr|sa|so|\w+tag|mittwoch)\b"
)
_SEPARATOR = r"[-/. ,年月日]+"


class ParsedDate(NamedTuple):
    """The first day and the length of a parsed day, week, month, quarter or year."""

    first: date
    span: Duration = DAY


def parse_date(text: str, order: DateOrder) -> ParsedDate | None:
    """Return the date in lower-case `text`, or None. `order` applies only to ambiguous text."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|\b(of|de)\b", "", _WEEKDAY.sub("", text))
    try:
        return _parse_long_period(text.strip(" ,.")) or _parse_date_parts(
            re.split(_SEPARATOR, text.strip(" ,.月日")), order
        )
    except ValueError:
        return None


def _parse_long_period(text: str) -> ParsedDate | None:
    if week := re.fullmatch(r"(\d{4})[- ]?w(\d\d?)", text):
        return ParsedDate(date.fromisocalendar(int(week[1]), int(week[2]), 1), Duration(7, "day"))
    if quarter := re.fullmatch(r"(\d{4})[- /]?q([1-4])|q([1-4])[- /]?(\d{4})", text):
        year, number = int(quarter[1] or quarter[4]), int(quarter[2] or quarter[3])
        return ParsedDate(date(year, 3 * number - 2, 1), Duration(3, "month"))
    if month := re.fullmatch(r"((?:19|20)\d\d)(?:[- ]?m(\d\d?)|(\d\d))", text):
        return _build_month(month[1], month[2] or month[3])
    if month := re.fullmatch(r"([^\W\d]+)(?:-| ?')(\d\d)", text):  # Jan 24 could be a day
        return _build_month(month[2], _parse_month_name(month[1]))
    if re.fullmatch(r"\d{4}", text):
        return ParsedDate(date(int(text), 1, 1), Duration(12, "month"))
    return None


def _parse_date_parts(parts: list[str], order: DateOrder) -> ParsedDate | None:
    if len(parts) == 1 and (compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", parts[0])):
        parts = list(compact.groups())
    elif len(parts) == 1:
        parts = re.findall(r"\d+|\D+", parts[0])  # 31jan2024
    names = [part for part in parts if not part.isdigit()]
    numbers = [part for part in parts if part.isdigit()]
    if len(names) == 1 and len(numbers) == 1:
        return (
            _build_month(numbers[0], _parse_month_name(names[0])) if len(numbers[0]) == 4 else None
        )
    if len(names) == 1 and len(numbers) == 2:
        year_leads = len(numbers[0]) == 4 or (order == "year_first" and parts[1] == names[0])
        (day, year), month = numbers[:: -1 if year_leads else 1], _parse_month_name(names[0])
    elif names or len(numbers) not in (2, 3):
        return None
    elif len(numbers) == 2:
        month, year = sorted(numbers, key=len)
        return _build_month(year, month) if len(year) == 4 else None
    elif len(numbers[0]) == 4 or order == "year_first":
        year, month, day = numbers
    else:
        day, month, year = numbers if order == "day_first" else (numbers[1], numbers[0], numbers[2])
    return ParsedDate(date(_parse_year(year), int(month), int(day))) if len(day) <= 2 else None


def _build_month(year: str, month: str) -> ParsedDate:
    return ParsedDate(date(_parse_year(year), int(month), 1), Duration(1, "month"))


def _parse_month_name(name: str) -> str:
    (number,) = (
        number
        for number, names in enumerate(_MONTH_NAMES, 1)
        if len(name) >= 3 and any(full.startswith(name) for full in names.split())
    )
    return str(number)


def _parse_year(digits: str) -> int:
    if len(digits) not in (2, 4):
        raise ValueError(digits)
    year = int(digits)
    return year if len(digits) == 4 else year + (2000 if year < 69 else 1900)
