"""The sizes of the workloads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    frequency: str  # hour, day, week or month
    series: int
    periods: int
    horizon: int
    step: int  # periods from one origin to the next
    origins: int
    versioned: bool = False


SHAPES = {
    # Each period is forecast from four origins.
    "retail": Shape("day", series=5_000, periods=1_099, horizon=28, step=7, origins=4),
    # Many short series.
    "monthly": Shape("month", series=30_000, periods=72, horizon=12, step=1, origins=6),
    # Few long series, and many origins.
    "hourly": Shape("hour", series=40, periods=12_960, horizon=24, step=24, origins=60),
    # Late and revised counts, with weather forecasts and promotions.
    "rides": Shape("day", series=200, periods=728, horizon=7, step=7, origins=26, versioned=True),
    # As large as the M5 competition.
    "m5": Shape("day", series=30_490, periods=1_939, horizon=28, step=28, origins=3),
}
