"""An estimate of the memory that a run needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from backtest_pipeline.engine.folds import Folds

# In bytes, from runs of the benchmarks.
_INTERPRETER_BYTES = 300e6  # with its libraries
_BYTES_PER_WORKER = 60e6
_BYTES_PER_LABEL = 32  # for the indexes that are derived from it once
_BYTES_PER_REVISED_ROW = 56  # of which each fold takes a copy
_BYTES_PER_RESULT = 110
_BYTES_PER_QUANTILE = 24
_BYTES_PER_CALIBRATION_ERROR = 80  # of those that calibrate a fold's intervals


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, at the last origin."""

    data: float
    results: float
    worker: float

    @classmethod
    def from_folds(cls, folds: Folds, names: Sequence[str]) -> MemoryEstimate:
        study, plan, archive = folds.study, folds.plan, folds.archive
        last_fold = folds.get_fold(plan.origins[-1])
        row_count, forecast_count = len(archive.target.available_at), len(last_fold.rows)
        copy_bytes = (
            row_count * _BYTES_PER_REVISED_ROW
            if last_fold.snapshot.batch.estimate_rows_read((), ())
            else 0
        )
        calibration_bytes = (
            forecast_count
            * max(len(folds.list_calibration_origins(n, last_fold.origin)) for n in names)
            * _BYTES_PER_CALIBRATION_ERROR
        )
        fit_bytes = max(folds.forecasters[name].estimate_memory(last_fold) for name in names)
        result_count = forecast_count * len(plan.origins) * len(names)
        return cls(
            _INTERPRETER_BYTES + last_fold.snapshot.memory_bytes + row_count * _BYTES_PER_LABEL,
            result_count * (_BYTES_PER_RESULT + _BYTES_PER_QUANTILE * len(study.quantiles)),
            _BYTES_PER_WORKER + copy_bytes + max(fit_bytes, calibration_bytes),
        )

    def compute_total(self, worker_count: int) -> float:
        return self.data + self.results + worker_count * self.worker

    def count_workers(self, free_bytes: float) -> int:
        """Return how many workers, at least one, fit in `free_bytes`, with the data loaded."""
        return max(1, int((free_bytes - self.results) // self.worker))
