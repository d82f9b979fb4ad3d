"""Make the product's deprecation warnings errors in the interpreters that tests start."""

import warnings

for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
    warnings.filterwarnings("error", category=category, module=r"backtest_pipeline(\.|$)")
