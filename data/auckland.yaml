# Every Monday at 06:00, forecast the week's pedestrians at 21 sensors in central Auckland.
# Counts: Heart of the City Auckland, CC BY 4.0. See README.md in this folder.
name: auckland
timezone: Pacific/Auckland
frequency: 1 day
target: counts.pedestrians

sources:
  counts:
    path: auckland_pedestrians.csv
    series: sensor
    time: date
    # An assumption: the data has no publication times. Monday 06:00 knows Saturday, not Sunday.
    available_after: 1 day

origins: {every: Monday 06:00, from: 2025-06-30, to: 2025-12-22}
horizon: 7                # Monday to Sunday
quantiles: [0.1, 0.5, 0.9]
holidays: NZ-AUK          # joins the default features

baseline: last_week
models:
  last_week: {seasonal_naive: 7}
  last_year: {seasonal_naive: 364}    # 52 weeks, which keeps the weekday
  auto: {method: auto}
