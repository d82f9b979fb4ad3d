"""A deprecation warning from the product's own code is an error in every test."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.runtime.workers.pool import map_in_parallel
from backtest_pipeline.runtime.workers.resources import limit_cores

PRODUCT_MODULE = "backtest_pipeline.example"


def emit_warning(category, module_name=PRODUCT_MODULE):
    namespace = {"__name__": module_name, "category": category}
    exec("import warnings; warnings.warn('obsolete', category)", namespace)


@pytest.mark.parametrize(
    "category",
    [
        DeprecationWarning,
        PendingDeprecationWarning,
        FutureWarning,
        pd.errors.Pandas4Warning,
        np.exceptions.VisibleDeprecationWarning,
    ],
)
def test_a_deprecation_in_the_product_raises(category):
    with pytest.raises(category, match="obsolete"):
        emit_warning(category)


@pytest.mark.skipif(sys.platform != "linux", reason="requires forked workers")
def test_a_deprecation_in_a_worker_raises():
    with limit_cores(2), pytest.raises(FutureWarning, match="obsolete"):
        list(map_in_parallel(emit_warning, [FutureWarning] * 2))


@pytest.mark.parametrize(("module_name", "expected_status"), [(PRODUCT_MODULE, 1), ("library", 0)])
def test_only_the_products_deprecation_fails_a_subprocess(module_name, expected_status):
    code = f"__name__ = {module_name!r}; import warnings; warnings.warn('obsolete', FutureWarning)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "FutureWarning: obsolete" in process.stderr
    assert process.returncode == expected_status
