"""The settings that only a live study uses."""

from typing import Self

from pydantic import model_validator

from backtest_pipeline.config.settings import Settings, make_validation_error
from backtest_pipeline.config.timing.durations import Duration, Length

RECORDING_CRONS = {60 * n: f"*/{n} * * * *" for n in (1, 2, 3, 5, 10, 15, 20, 30)}
RECORDING_CRONS |= {3600 * n: f"0 */{n} * * *" for n in (1, 2, 3, 4, 6, 8, 12)}
RECORDING_CRONS |= {86_400: "0 0 * * *"}


class Live(Settings):
    record_before: Length = Duration(600, "second")
    """How long before each origin the sources are recorded. Allow for their loading time."""
    record_every: Length | None = None
    """Also record this often, such as `15 minutes`, `1 hour` or `1 day`."""
    late_after: Length = Duration(3600, "second")
    """Mark a forecast `late` if it is issued this long after its origin."""
    silent_after: Length | None = None
    """Leave out a series that is this far behind the others. By default 28 days and 6 periods."""
    timeout: Length = Duration(6 * 3600, "second")
    """How long a run may take. A serving model gets a quarter of it."""

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        before = self.record_before.seconds
        if before % 60 or not 0 < before <= 43_200:
            raise make_validation_error(
                "write whole minutes, from 1 minute to 12 hours.", "record_before"
            )
        if not self.timeout.count:
            raise make_validation_error("it must be longer than zero.", "timeout")
        if self.record_every and self.record_every.seconds not in RECORDING_CRONS:
            raise make_validation_error(
                "write 1, 2, 3, 5, 10, 15, 20 or 30 minutes; 1, 2, 3, 4, 6, 8 or 12 hours; "
                "or 1 day.",
                "record_every",
            )
        return self
