"""Point-in-time, leak-audited forecast backtests."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `backtest --help` does not wait for pandas.
_MODULE_BY_NAME = {
    "InputError": "errors",
    "Study": "config.study",
    "assert_clean": "auditing.targets.assertion",
    "audit": "auditing.algorithm",
    "audit_loaders": "auditing.targets.loaders",
    "backtest": "api.functions",
    "definitions_for": "defs.factory",
    "leak_check": "defs.leak_check",
    "load_study": "config.loading",
    "nixtla_layout": "runtime.portable.nixtla",
    "run_backtest": "api.functions",
    "assert_study_is_clean": "api.functions",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
