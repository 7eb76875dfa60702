"""Measures the alerter's CPU time per forecast, without a bus. Use a heavily polluted period.

python benchmarks/alerter_rate.py READINGS --stations STATIONS --from TIME --to TIME
"""

import argparse
import time

from hourly_forecasts import add_input_arguments, compute_hourly_forecasts, read_area

from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.domain.stations import StationRegistry
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.runtime.settings.alerts import AlertSettings

add_input_arguments(parser := argparse.ArgumentParser(description=__doc__))
arguments = parser.parse_args()
readings, area = read_area(arguments)
period = arguments.start, arguments.end
pairs = compute_hourly_forecasts(readings, area, get_starter_directory(), period)
forecasts = [forecast for _, forecast in pairs]
cases = {
    index: (AlertSettings(index=index), StationRegistry())
    for index in ("china-2012", "us-epa-2024", "europe-2024")
}
cases["station index rule"] = AlertSettings(rules={"x": {"pollutant": "index"}}), StationRegistry()
cases["area rule"] = AlertSettings(rules={"x": {"scope": "area"}}), area
for name, (settings, stations) in cases.items():
    start_time = time.process_time()
    alert_count = len(list(simulate_alerts(forecasts, settings, stations)))
    microseconds = (time.process_time() - start_time) / len(forecasts) * 1e6
    print(f"{name}: {microseconds:.0f} µs each; {alert_count:,} alerts from {len(forecasts):,}")
