"""How many diners should the kitchen prepare for tomorrow?"""

import pandas as pd
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import train_test_split

from covers_features import add_calendar, add_history

bookings = pd.read_csv("data/covers.csv", index_col="day", parse_dates=True)
bookings = add_calendar(bookings)
bookings = add_history(bookings, "covers")

target = bookings.pop("covers")
X_train, X_test, y_train, y_test = train_test_split(bookings, target, test_size=45, shuffle=False)

gbr = GradientBoostingRegressor(n_estimators=80, random_state=0).fit(X_train, y_train)
y_pred = gbr.predict(X_test)
print("R2:", round(gbr.score(X_test, y_test), 3))
