# Studies that set each hashed key, in several combinations. No test loads their data.
base: &base
  name: shops
  timezone: Europe/Zurich
  frequency: 1 day
  target: sales.units
  sources:
    sales: {path: sales.csv, series: shop, time: date, available_after: 0 days}
    vendor: {path: vendor.csv, series: shop, time: date, available_at: issued}
  origins: {every: Monday 06:00, from: 2024-02-05}
  horizon: 7
  models:
    naive: {seasonal_naive: 7}
    auto: {method: auto}
    ets: {method: ets}
    theta: {method: theta}
    croston: {method: croston}
    estimator: {estimator: sklearn.linear_model.Ridge}
    function: {function: "weekday_mean:forecast"}
    forecasts: {forecasts: vendor.p50}
    pretrained: {pretrained: weights}
    ensemble: {ensemble: [naive, ets]}

model_keys:
  <<: *base
  quantiles: [0.1, 0.9]
  holidays: CH
  models:
    naive: {seasonal_naive: 7, point: median, intervals: conformal}
    ets: {method: ets, season: 14, training: {window: 8 weeks}, intervals: conformal}
    auto:
      method: auto
      refit_every: 2
      allow_files: [uplift.csv]
      features: {defaults: true, last_year: false, function: "weekday_mean:forecast"}
    estimator:
      estimator: sklearn.ensemble.HistGradientBoostingRegressor
      params: {max_iter: 10}
      intervals: quantile_loss
      steps:
        - sklearn.preprocessing.StandardScaler
        - {transformer: sklearn.preprocessing.FunctionTransformer, params: {func: {import: numpy.abs}}}
      strategy: per_horizon
      per_series: true
      refit_every: 3
      transform: scale
      difference: 7
      timeout: 90 minutes
      allow_files: [uplift.csv]
      training: {window: 1 year, from: 2023-01-01, min: 14 days, gap: 48 hours, half_life: 1 quarter, max_rows: all}
      features:
        seasonal_lags: {season: 7, count: 4}
        seasonal_means: {season: 7, count: 2}
        recent_means: [7, 28]
        momentum: true
        volatility: true
        last_year: true
        all_series: true
        staleness: true
        revision: true
        calendar: [weekday, month]
        cyclic: [day_of_year]
        trend: true
        holidays: CH-ZH
        columns: [vendor.rain]
        all_columns: true
        column_changes: true
        latest: [vendor.price]
    tuned:
      estimator: sklearn.linear_model.Ridge
      grid: {params: {alpha: [1, 10]}, windows: [4 weeks, expanding]}
      tune: true
    function: {function: "weekday_mean:forecast", raw: true, params: {weeks: 3}, timeout: 1 minute, allow_files: [uplift.csv]}
    forecasts: {forecasts: vendor.p50, quantiles: {0.1: vendor.p10, 0.9: vendor.p90}}
    pretrained:
      pretrained: weights
      released: 2025-01-01
      context: 64
      timeout: 1 hour
      features: {columns: [vendor.rain]}
    ensemble: {ensemble: [naive, ets], weights: learned}

study_keys:
  <<: *base
  horizon: 2 weeks
  lead: 1
  season: 14
  exclude: {sales.sold_out: true}
  zero_when: {sales.open: 0}
  weight: sales.price
  cost: {under: 3, over: 1}
  rank_by: rmse
  levels: [total, shops.region]
  reconcile: mint
  holidays: DE
  training: {window: 26 weeks, max_rows: 1000}
  features: {defaults: true, calendar: [], trend: true}
  sources:
    sales:
      path: sales.xlsx
      sheet: Daily
      series: [shop, item]
      time: date
      available_after: 36 hours
      absent: {units: 0}
      known_ahead: {open: 21 days, price: 1 month}
      where: {country: [DE, AT]}
      date_order: day_first
      decimal: ","
      timezone: UTC
      missing: [-999]
      text: [item]
      ignore: [note]
    shops: {path: shops.csv, encoding: cp1251, series: shop, available: always}
    receipts: {path: receipts.csv, time: date, time_of_day: hour, rows: events, aggregate: {amount: sum}, available_after: 0 hours}
    prices: {path: prices.csv, time: week, dated: end, frequency: 1 week, wide: price, available_before: 14 days}
    numbered: {path: numbered.csv, time: period, first_period: 2020-01-01, available_after: 1 day}
    exports: {path: exports, time: date, available: from_file_name}
    stock: {query: select * from stock, url_env: STOCK_URL, timeout: 5 minutes, time: date, available: when_recorded}
  models:
    naive: {seasonal_naive: 7}
    estimator: {estimator: sklearn.linear_model.Ridge}
    function: {function: "weekday_mean:forecast"}
