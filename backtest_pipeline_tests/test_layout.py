import re
from pathlib import Path

import backtest_pipeline

PACKAGE = Path(backtest_pipeline.__file__).parent
SOURCES = {file.relative_to(PACKAGE): file.read_text() for file in PACKAGE.rglob("*.py")}


def test_nothing_outside_models_asks_which_kind_a_model_is():
    asks = re.compile(
        r"models\.kinds\.|(model|settings)\.(estimator|function|seasonal_naive|tune)\b"
    )
    found = {file.parts[0] for file, text in SOURCES.items() if asks.search(text)}
    assert found == {"models"}
