"""An empty code location that fails to load while any study of `backtest ui` does.

The UI shows the reasons under Deployment. If the studies' own location failed, all would stop.
"""

import dagster as dg

from backtest_pipeline.defs.deployment.studies import get_configured_studies, load_study_definitions

if reasons := load_study_definitions(get_configured_studies())[1]:
    raise dg.DagsterInvalidDefinitionError("\n\n".join(reasons))
defs = dg.Definitions()
