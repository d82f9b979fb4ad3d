# Every Monday, forecast two weeks of each item in each shop. The data is generated.
name: retail
timezone: Europe/Berlin
frequency: 1 day
target: till.units

sources:
  # A row for each line on a receipt. A day without a line is a day of no sales.
  till:
    path: till.csv
    rows: events
    series: [shop, item]
    time: sold_at
    aggregate: sum
    available_after: 1 hour
  # Plans, fixed four weeks ahead.
  promotions: {path: promotions.csv, series: item, time: date, available_before: 28 days}
  opening: {path: opening.csv, series: shop, time: date, available_before: 28 days}
  # No time column: attributes.
  shops: {path: shops.csv, series: shop, available: always}
  items: {path: items.csv, series: item, available: always}

zero_when: {opening.open: 0}    # a closed day is forecast as 0, and is neither learnt from nor scored

origins: {every: Monday 06:00, from: 2024-12-23, to: 2025-06-16}
horizon: 14

features:
  seasonal_means: {season: 7, count: 8}
  recent_means: [7, 28, 91]
  calendar: [weekday]
  columns: [promotions.discount]

baseline: last_week
models:
  last_week: {seasonal_naive: 7}
  linear: {estimator: sklearn.linear_model.Ridge, transform: scale}

weight: items.price             # errors count in money
levels: [total, shops.region, [shops.region, item]]
sum_over: [7, 14]               # a week, and the 14 days that an order must last
quantiles: [0.1, 0.5, 0.8, 0.9, 0.95]    # those over 0.5 are service levels

gates:
  - {metric: wape, relative: true, at_most: 0.9}
  - {metric: wape, relative: true, at_most: 0.9, where: {periods: 14}, each: level}
  - {metric: relative_bias, at_least: -0.05, at_most: 0.05, where: {level: total}}
