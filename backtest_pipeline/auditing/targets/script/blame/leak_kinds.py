"""The mechanisms by which future values reach a forecast."""

from enum import Enum


class LeakKind(Enum):
    """A leak's `cause` template and `advice`. `WINDOW` is `MIXED` for an array without dates."""

    EARLIER = (
        "Here later values reach earlier rows of {what}.",
        "Fit, average and fill on the rows before the origin only.",
    )
    STATISTIC = (
        "Here {what} is worked out from rows that were not yet known.",
        "Fit, choose and average on the rows before the origin only.",
    )
    OVERLAP = (
        "Here {what} takes in the first of the periods that are forecast.",
        "End the history before the origin. A slice by date includes its last day.",
    )
    FILTERED = (
        "Here later values decide which of the earlier rows {what} holds.",
        "Work the limits out from the rows before the origin only.",
    )
    SHUFFLED = (
        "This split ignores the dates, so {what} learns from later rows.",
        "Split by date, with all training rows before the origin.",
    )
    MIXED = (
        "Here {what} takes in the value of the very period that is forecast.",
        "Shift it, so that it ends before the origin.",
    )
    WINDOW = (
        "Here the rows of {what} take in values that were not yet known.",
        "End each window before the origin.",
    )
    LAGGED = (
        "Here {what} takes values from after the origin into later forecasts.",
        "Use lags at least as long as the horizon, or feed the forecasts back in.",
    )
    SAME_PERIOD = (
        "Here {what} comes from values of the very period that is forecast.",
        "Use an earlier value, or a forecast of it.",
    )
    PICKED = (
        "Here {what} becomes an input, with values that were not yet known.",
        "Use an earlier value, or a forecast of it.",
    )
    PREDICTED = (
        "Here {what} is forecast from values that were not yet known.",
        "Give the model only rows before the origin.",
    )

    def __init__(self, cause: str, advice: str) -> None:
        self.cause, self.advice = cause, advice
