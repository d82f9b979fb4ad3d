name: shops
timezone: UTC
frequency: 1 day
target: sales.units
sources:
  sales: {path: sales.csv, series: shop, time: date, available_after: 0 days}
origins: {every: Monday 06:00, from: 2024-02-05}
horizon: 7
quantiles: [0.1, 0.9]
baseline: latest
models:
  latest: {seasonal_naive: 1}
  weekday: {function: "weekday:forecast", params: {weeks: 3}, allow_files: [uplift.csv]}
  linear:
    estimator: sklearn.linear_model.Ridge
    steps: [{transformer: sklearn.preprocessing.FunctionTransformer, params: {func: {import: weekday.clipped}}}]
    training: {window: 4 weeks}
    grid: {params: {alpha: [1, 10]}}
    tune: true
holdout: {from: 2024-02-19, to: 2024-02-26}
