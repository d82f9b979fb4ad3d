name: shops
timezone: UTC
frequency: 1 day
target: sales.units
sources:
  sales: {path: sales.csv, series: shop, time: date, available_after: 0 days}
origins: {every: Monday 06:00, from: 2024-02-05}
horizon: 7
quantiles: [0.1, 0.9]
levels: [total]
sum_over: [7]
baseline: latest
models:
  latest: {seasonal_naive: 1}
  weekday: {function: "weekday_mean:forecast", params: {weeks: 3}, allow_files: [uplift.csv]}
holdout: {from: 2024-02-19, to: 2024-02-26}
