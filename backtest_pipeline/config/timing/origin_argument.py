"""Parse an origin given as an argument."""

import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.errors import InputError


def parse_origin_argument(study: Study, text: str, location: str) -> pd.Timestamp:
    """Return the origin for `text`: a time, an origin key, or a date with exactly one origin."""
    past_origins = study.origins.list_until(pd.Timestamp.now(tz="UTC"), study.timezone)
    matches = [
        origin
        for origin in past_origins
        if text in (format_origin_key(origin), f"{origin:%Y-%m-%d}")
    ]
    if len(matches) == 1:
        return matches[0]
    try:
        timestamp = pd.to_datetime(text, format="ISO8601")
        if pd.isna(timestamp):
            raise ValueError
    except ValueError:
        raise InputError(f'{location}: "{text}" is not a time. Write "2025-01-06 06:00".') from None
    return to_zone(timestamp.as_unit("us"), study.timezone)
