"""The code location: the studies that `backtest ui` names, or else the checkout's examples."""

from pathlib import Path

import dagster as dg

from backtest_pipeline.defs.deployment.studies import get_configured_studies, load_study_definitions
from backtest_pipeline.defs.factory import definitions_for
from backtest_pipeline.examples.live import update_live_example

if studies := get_configured_studies():
    defs, _ = load_study_definitions(studies)
else:
    defs = definitions_for(
        [Path("data/auckland.yaml"), update_live_example(Path("results/live_example"))]
    )
# For assets that are materialized outside a job. A process for each would cost more than the work.
defs = dg.Definitions.merge(defs, dg.Definitions(executor=dg.in_process_executor))
