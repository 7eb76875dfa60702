"""The readings of a use case that needs no server, and the time zones of their stations."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import pandas as pd

from smogcast.application.inputs import Inputs
from smogcast.application.reading_selection import select_usable_readings
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import Pollutant
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list


def resolve_local_time(time: datetime, timezone_names: Iterable[str]) -> int:
    """Return Unix seconds. Without a UTC offset, `time` must be one instant in all the zones."""
    if time.tzinfo:
        return int(time.timestamp())
    names = sorted(set(timezone_names))
    instants = {int(time.replace(tzinfo=load_timezone(name)).timestamp()) for name in names}
    if len(instants) > 1:
        raise ConfigurationError(
            f"{time:%Y-%m-%dT%H:%M} is ambiguous, because the stations are in the time zones "
            f"{format_truncated_list(names)}. Add a UTC offset, as in {time:%Y-%m-%dT%H:%M}Z."
        )
    return instants.pop()


class OfflineData(NamedTuple):
    readings: pd.DataFrame
    stations: StationRegistry
    """Has a site for every station of `readings`."""

    def resolve_time(self, time: datetime) -> int:
        """Return Unix seconds. A `time` without a UTC offset is the stations' local time."""
        station_ids = self.readings["station"].unique()
        return resolve_local_time(time, map(self.stations.get_timezone_name, station_ids))

    def resolve_end_time(self, time: datetime | None) -> int | None:
        return None if time is None else self.resolve_time(time)


def read_offline_data(inputs: Inputs, stations: StationRegistry) -> OfflineData:
    """Read the files. A station without a time zone gets `--timezone`, or else its file's."""
    report, default_timezone = ImportReport(), inputs.default_timezone
    readings, sites = inputs.read_readings(report), dict(stations.sites)
    report.log_warnings()
    for station_id in readings["station"].unique():
        site = sites.get(station_id, Site())
        timezone = site.timezone or default_timezone or report.timezones.get(station_id)
        sites[station_id] = site._replace(timezone=timezone)
    return OfflineData(readings, StationRegistry.from_sites(sites))


def load_offline_data(
    inputs: Inputs, stations: StationRegistry, pollutant: Pollutant
) -> OfflineData:
    """Apply `select_usable_readings` to the result of `read_offline_data`."""
    readings, stations = read_offline_data(inputs, stations)
    return OfflineData(select_usable_readings(readings, pollutant), stations)
