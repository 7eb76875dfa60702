"""Seeded hourly messages: gaps, weather, corrections, invalid events and wrong keys."""

import json
import random

import pandas as pd

from helpers.synthetic_data import (
    START_TIME,
    create_reading_messages,
    format_hour,
    generate_readings,
)
from smogcast.streaming.records import Message
from smogcast.streaming.topics import READINGS

RETENTION_DAYS = (pd.Timestamp.now("UTC") - START_TIME).days + 30
"""Long enough that only an event time over 30 days in the future can expire a forecast."""
EXTRA_STATION_PREFIX = "extra-"
"""Begins the ids of stations that only the clock faults send, and the reference run omits."""
EXTRA_STATION_COUNT = 2000
EXTRA_HOUR_COUNT = 40
"""Gives more forecast hours than a partition keeps neighbour reports for."""


class Traffic:
    def __init__(self, station_count, max_hour_count, seed):
        self.stations, self._seed = [f"s{index}" for index in range(station_count)], seed
        self._table = generate_readings(
            self.stations, hour_count=max_hour_count, missing_fraction=0.02
        )
        extra_stations = [f"{EXTRA_STATION_PREFIX}{index}" for index in range(EXTRA_STATION_COUNT)]
        self._unused_stations = iter(extra_stations)
        # Stations without coordinates have no neighbours, so no fault may change their results.
        self.sites = {
            station: (30 + index % 5, 110 + index % 3)
            for index, station in enumerate(self.stations[1::2] + extra_stations)
        }
        self.areas = {"North": self.stations[0::4], "South": self.stations[2::4]}
        self.areas["Located"] = self.stations[1::2]

    def format_stations_file(self):
        areas = {station: area for area, members in self.areas.items() for station in members}
        rows = [
            ",".join(
                map(str, [station, *self.sites.get(station, ("", "")), areas.get(station, "")])
            )
            for station in sorted(areas.keys() | self.sites.keys())
        ]
        return "\n".join(["station,latitude,longitude,area", *rows])

    def get_readings(self, hour_count):
        return self._table[: hour_count * len(self.stations)]

    def create_extra_readings(self, clock_time):
        """Return a new station's readings, up to the last whole hour before `clock_time`."""
        table = generate_readings([next(self._unused_stations)], hour_count=EXTRA_HOUR_COUNT)
        return table.assign(time=table["time"] + (clock_time.floor("h") - table["time"].max()))

    def get_messages(self, hour):
        rng = random.Random(f"{self._seed} {hour}")
        events = [
            {
                "station": rng.choice(self.stations),
                "time": format_hour(max(hour - 3, 0)),
                "no2": hour % 90,
            },
            {"station": rng.choice(self.stations), "time": format_hour(hour), "colour": "grey"},
        ]
        lead_times = [format_hour(hour + lead) for lead in range(1, 55)]
        events += [
            {
                "type": "weather",
                "station": station,
                "issued_at": format_hour(hour),
                "time": lead_times,
            }
            | {"wind_speed": [rng.randint(0, 8)] * len(lead_times)}
            for station in self.stations[hour % 12 :: 12]
        ]
        batch = [Message(READINGS, e["station"].encode(), json.dumps(e).encode()) for e in events]
        rows = self.get_readings(hour + 1)[hour * len(self.stations) :]
        assert len(rows), f"hour={hour} is beyond the generated traffic"
        batch += create_reading_messages(rows)
        # Some keys hash to another partition, as with another client, and must be forwarded.
        return [m._replace(key=b"~" + m.key) if m.key.endswith(b"3") else m for m in batch]
