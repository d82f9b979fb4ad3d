# Every Monday at 06:00, forecast the week's trips in each city. The data is generated.
name: $name
timezone: Europe/Zurich
frequency: 1 day
target: trips.trips       # source.column

# Each source says when its rows became known. A forecast sees only rows known before its origin.
sources:
  # A day's first report runs low and is sometimes late. It is final after a week.
  trips: {path: trips.parquet, series: city, time: date, available_at: reported_at}
  # Forecasts, not observations: issued 7 days, 3 days and 1 day ahead.
  weather: {path: weather.parquet, series: city, time: date, available_at: issued_at}
  # Confirmed 2 to 21 days ahead. A later row with no discount cancels a promotion.
  promotions:
    path: promotions.csv
    series: city
    time: date
    available_at: confirmed_at
    absent: {discount: 0}   # no row, no promotion
  # No time column: attributes of each city.
  cities: {path: cities.csv, series: city, available: always}

# Without `to`, a study is live: it gains an origin every Monday.
origins: {every: Monday 06:00, $span}
horizon: 7                # Monday to Sunday

features:
  seasonal_lags: {season: 7, count: 4}      # the newest known values of the same weekday
  seasonal_means: {season: 7, count: 8}
  recent_means: [7, 28]
  calendar: [weekday]
  holidays: CH-ZH
  columns: [weather.rain, weather.temperature, promotions.discount, cities.region]

baseline: last_week
models:
  last_week: {seasonal_naive: 7}
  last_year: {seasonal_naive: 364}
  linear: {estimator: sklearn.linear_model.Ridge}
  boosted: {estimator: sklearn.ensemble.HistGradientBoostingRegressor}

quantiles: [0.1, 0.5, 0.9]
cost: {under: 3, over: 1}   # a rider turned away costs three times an idle vehicle
groups: {critical: [$critical]}

# What a model must meet to launch. `relative` divides by the baseline's figure.
gates:
  - {metric: cost, relative: true, at_most: 0.95}
  - {metric: mae, relative: true, at_most: 1.05, where: {group: critical}, each: series}
  - {metric: coverage, at_least: 0.75, at_most: 0.85}

# Also forecast cities with no history, or a short one, from their attributes:
# cold_start: {share: 0.1}

# The final test, hidden until `backtest holdout` runs it.
$holdout
