"""Feature builders for the restaurant models."""


def add_calendar(frame):
    return frame.assign(weekday=frame.index.day_of_week, month=frame.index.month)


def add_history(frame, column):
    out = frame.copy()
    for days in (1, 7):
        out[f"{column}_lag{days}"] = out[column].shift(days)
    out[f"{column}_spread"] = out[column].shift(1).rolling(14).std()
    out[f"{column}_level"] = out[column].shift(1).ewm(span=5).mean()
    return out.dropna()
