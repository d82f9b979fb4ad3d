# Dagster's own commands use this when they are started from the checkout without DAGSTER_HOME.
telemetry:
  enabled: false
nux:
  enabled: false
# Runs from the UI start at once, whether or not a daemon is running.
run_coordinator:
  module: dagster.core.run_coordinator
  class: DefaultRunCoordinator
