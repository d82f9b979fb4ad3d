# Every day at 06:00, forecast 24 hours of electricity demand. The data is generated.
#
# This study fails on purpose. pipeline.py also reads the weather forecast that is issued exactly
# at the origin, which production would not have yet, and the audit reports a leak in `weather`.
# Change `<=` to `<` in pipeline.py and run it again: the verdict is clean.
name: energy
timezone: Europe/Zurich
frequency: 1 hour
target: demand.megawatts

sources:
  # Published one hour after each hour ends.
  demand: {path: demand.parquet, series: region, time: hour, available_at: published_at}
  # Issued at 06:00 and 18:00, for the next 48 hours.
  weather: {path: weather.parquet, series: region, time: hour, available_at: issued_at}

origins: {every: day 06:00, from: 2025-02-24, to: 2025-02-28}
horizon: 24

baseline: last_week
models:
  last_week: {seasonal_naive: 168}
  # `raw: true` hands the function every row, the future too. It must filter for itself.
  ours: {function: "pipeline:forecast", raw: true}
