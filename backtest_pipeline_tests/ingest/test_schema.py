from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.load import load_source
from backtest_pipeline.ingest.validation.schema import validate_schema
from backtest_pipeline_tests.ingest.source_builders import make_study

FAULTS = {
    "in order": lambda f: f[::-1],
    "one row for each key": lambda f: f.iloc[[0, 0, 1]],
    "at least one row": lambda f: f[:0],
    "'y' not in": lambda f: f.drop(columns="y"),
    "finite numbers": lambda f: f.assign(y=np.inf),
    "expected finite": lambda f: f.assign(y="many"),
    "dates that fit periods of 1 day": lambda f: f.assign(t=f["t"] + pd.Timedelta("1h")),
    "us, UTC": lambda f: f.assign(available_at=f["available_at"].dt.tz_localize(None)),
    "null": lambda f: f.assign(available_at=f["available_at"].shift()),
    "category": lambda f: f.astype({"c": "str"}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_schema_fails_on_a_planted_fault(cause):
    study = make_study(series="c", time="t")
    input_frame = pd.DataFrame({"c": "a", "t": ["2024-01-15", "2024-01-16"], "y": 1.0})
    table = load_source(study, "s", input_frame)
    with pytest.raises(InputError, match=cause):
        validate_schema(study, "s", replace(table, frame=FAULTS[cause](table.frame)))
