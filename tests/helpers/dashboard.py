"""A daemon for the dashboard's tests, with replayed readings and some synthetic forecasts.

Its event time is `LAST_HOUR`, which is 23:00 on Thursday 5 March 2020 in `TIMEZONE`.
"""

import json
import subprocess
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pandas as pd

from helpers.alerts import create_alert_messages, create_raised_alert
from helpers.areas import create_area_forecast
from helpers.commands import SMOGCAST_EXECUTABLE, build_cli_environment, run_cli_process
from helpers.polling import wait_until
from helpers.synthetic_data import format_hour
from helpers.web import SPECIAL_STATION_IDS, create_api_client, is_api_alive, publish_forecasts
from smogcast.application.factories import connect_bus
from smogcast.domain.timestamps import format_timestamp
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.producers.reader.loader import read_readings
from smogcast.streaming.records import Message
from smogcast.streaming.servers.server_process import find_free_port
from smogcast.streaming.topics import FORECASTS

TIMEZONE = "Asia/Shanghai"
AREA = "Bay/<b>市"
SITE_IDS = [f"site {number}" for number in range(26)]
AREA_STATION_IDS = SITE_IDS[:3]
FIRST_HOUR, LAST_HOUR = 85, 111
"""The range of the replay's origins."""
OLD_MODEL = "old-model"
OLD_HEADLINE = "94% chance, expected to peak at 287"


def create_forecast(station, today, tomorrow=None, hour=LAST_HOUR, pollutant="pm25", **fields):
    """Return a forecast, issued now, whose days have these medians."""
    message = create_area_forecast(
        station, hour, today, tomorrow, pollutant=pollutant, timezone=TIMEZONE
    )
    forecast = (
        json.loads(message.value) | {"issued_at": format_timestamp(int(time.time()))} | fields
    )
    return Message(FORECASTS, station.encode(), json.dumps(forecast).encode())


def create_alert(station, start_hour, end_hour, status="updated"):
    """Return a replayed message about PM2.5 above the US index's alert limit."""
    alert = create_raised_alert(station, start_hour)
    start, end = (datetime.fromisoformat(format_hour(hour)) for hour in (start_hour, end_hour))
    outlook = {"start": start, "end": end, "threshold": 35.4, "category": "Hazardous"}
    changes = {"id": f"{alert.id}-{status}", "status": status, "timezone": TIMEZONE}
    changes["issued_at"] = datetime.now(UTC)
    changes |= {"headline": OLD_HEADLINE, "outlook": alert.outlook.model_copy(update=outlook)}
    return create_alert_messages(alert.model_copy(update=changes))[0]


def _write_inputs(home):
    sample = read_readings([SAMPLE_PATH]).dropna(subset="pm25")
    station_ids = [*SITE_IDS, *SPECIAL_STATION_IDS, "silent", "sudden"]
    times = [format_hour(hour) for hour in range(LAST_HOUR + 1)]
    tables = {
        station_id: sample[30 * number :][: len(times)].assign(station=station_id, time=times)
        for number, station_id in enumerate(station_ids)
    }
    tables["silent"] = tables["silent"][: FIRST_HOUR + 3]
    tables["sudden"]["pm25"] = [*(19 + hour % 3 for hour in range(LAST_HOUR - 2)), 198, 202, 200]
    pd.concat(tables.values()).to_csv(home / "readings.csv", index=False)
    # Two groups on opposite shores of the Bohai Sea, so that the map's centre has no station.
    sites = {
        "station": station_ids,
        "latitude": [38.9 + number / 50 for number in range(len(station_ids))],
        "longitude": [117.4 if name in SITE_IDS else 122.2 for name in station_ids],
        "timezone": TIMEZONE,
        "area": [AREA if name in AREA_STATION_IDS else None for name in station_ids],
    }
    pd.DataFrame(sites).to_csv(home / "stations.csv", index=False)


def _load_network(home, environment, bus, client):
    bus.send([create_forecast("site 4", 900, hour=40, model=OLD_MODEL)])
    replay = "replay", home / "readings.csv", "--from", format_hour(FIRST_HOUR)
    assert run_cli_process(*replay, env=environment).returncode == 0

    def count_items(path, **parameters):
        return client.get(path, params=parameters).json()["total"]

    last_origin = {"station": "site 3", "from": format_hour(LAST_HOUR)}
    wait_until(lambda: client.get("stations").json()["newest"] == format_hour(LAST_HOUR), 300)
    wait_until(lambda: count_items("forecasts/origins", **last_origin) and count_items("bulletins"))
    wait_until(lambda: count_items("skill") == 2)


@contextmanager
def run_dashboard_daemon(settings, home):
    """Yield its `url`, an API `client`, its `bus`, and `publish(*forecasts)`."""
    _write_inputs(home)
    port = find_free_port()
    options = {"home": home, "port": port, "retrain": "off", "stale_hours": 20}
    options |= {"stations": home / "stations.csv", "rules": '{"area": {"scope": "area"}}'}
    environment = build_cli_environment(settings, **options)
    with (
        subprocess.Popen([SMOGCAST_EXECUTABLE, "run"], env=environment, cwd=home) as process,
        create_api_client(port) as client,
        closing(connect_bus(settings)) as bus,
    ):
        try:
            wait_until(lambda: is_api_alive(client), 300)
            _load_network(home, environment, bus, client)
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{port}/",
                client=client,
                bus=bus,
                publish=lambda *forecasts: publish_forecasts(bus, client, *forecasts),
            )
        finally:
            process.terminate()
