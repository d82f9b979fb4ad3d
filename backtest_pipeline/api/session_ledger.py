"""An in-memory ledger of this process's last backtest of each target."""

from dataclasses import dataclass
from datetime import date, timedelta
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.api.keywords import FrameStudy
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.launch.ledger import LedgerEntry, build_ledger_entry
from backtest_pipeline.reporting.text.since_last_run import describe_change_since_last_run
from backtest_pipeline.runtime.installation import is_user_file
from backtest_pipeline.storage.store import compute_fingerprint

_last_entries: dict[str, LedgerEntry] = {}  # by `LastRun.subject`


@dataclass(frozen=True)
class LastRun:
    """The previous run on the same target. It is picklable, for comparison in another process."""

    subject: str
    entry: LedgerEntry | None
    code: dict[str, str]  # current fingerprints of the models passed as objects

    @classmethod
    def from_frame_study(cls, frame_study: FrameStudy) -> LastRun:
        study = frame_study.study
        subject = compute_fingerprint(
            study.name, study.target, study.sources[study.target_source].keys
        )
        captured = {
            model: [
                _summarize_value(item.value)
                for item in frame_study.iter_captured_values(model, plain=True)
            ]
            for model in study.models
        }
        code = {
            model: compute_fingerprint(contents) for model, contents in captured.items() if contents
        }
        return cls(subject, _last_entries.get(subject), code)

    def compare_result(self, result: Result, archive: Archive) -> tuple[LedgerEntry, str | None]:
        """Return the ledger entry of `result`, and a line on changes since the last run."""
        entry = build_ledger_entry(result, archive)
        for name, trial in entry.models.items():
            # An `Identity` treats code without a file as new on every run, and likewise its
            # ensembles.
            trial.parts["code"] = self.code.get(name, trial.parts["code"])
            members = [self.code.get(member) for member in result.study.models[name].list_members()]
            trial.candidate = compute_fingerprint(trial.parts | {"members": members}, trial.inputs)
        return entry, describe_change_since_last_run(
            entry, [self.entry] if self.entry else [], archive
        )

    def store_entry(self, entry: LedgerEntry | None) -> None:
        if entry and entry.scored:
            _last_entries[self.subject] = entry


def _summarize_value(value: Any) -> Any:
    """Return a shallow summary of `value` to fingerprint. Re-running a cell leaves it unchanged."""
    if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
        value = value.__code__
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [*map(_summarize_value, value.co_consts)]]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = pd.Series(value.ravel())
    if isinstance(value, pd.DataFrame | pd.Series):
        try:
            return int(pd.util.hash_pandas_object(value).sum())
        except TypeError:  # unhashable cells, such as lists
            return value.shape
    if isinstance(value, str | int | float | np.generic | date | timedelta):
        return repr(value)
    if type(value) in (set, frozenset, dict):
        return sorted(map(str, map(_summarize_value, value)))
    if type(value) is tuple:  # such as a constant in code
        return [*map(_summarize_value, value)]
    named = value if isinstance(value, type | FunctionType | ModuleType) else type(value)
    return named.__name__
