import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from smogcast.application.reading_selection import select_recent_readings
from smogcast.domain.timestamps import WINDOW_HOURS

HOURS = np.arange(3000)


@given(st.lists(st.integers(0, len(HOURS) - 1), max_size=4))
def test_select_recent_readings_keeps_window_before_each_last_value(last_hours):
    unmeasured = pd.DataFrame({"station": "weather", "hour": HOURS, "pm25": np.nan})
    rows = [(str(index), hour, 1.0) for index, hour in enumerate(last_hours)]
    readings = pd.concat([unmeasured, pd.DataFrame(rows, columns=unmeasured.columns)])
    readings["time"] = pd.to_datetime(readings["hour"].astype(int), unit="h", utc=True)
    selected = select_recent_readings(readings, "pm25")
    expected = {hour for last in last_hours for hour in range(last - WINDOW_HOURS, last + 1)}
    assert set(selected["hour"]) == expected.intersection(HOURS.tolist())
