"""Builds a file of hourly readings, for `backtest` and `train`, from OpenAQ's open archive."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Final

import numpy as np
import pandas as pd
import structlog

from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, to_unix_seconds
from smogcast.domain.variables import POLLUTANTS, VARIABLES
from smogcast.producers.feeds.averaging import average_quantity
from smogcast.producers.feeds.base import HourlyValues, parse_finite_float
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, FeedStoppedError
from smogcast.producers.feeds.output_files import write_table
from smogcast.producers.feeds.providers import openaq_series
from smogcast.producers.feeds.providers.openaq_archive import OpenAqArchive
from smogcast.producers.feeds.providers.openaq_series import SensorSeries
from smogcast.producers.feeds.station_catalog import create_site
from smogcast.producers.plausibility import find_multi_hour_samples, find_unit_mismatch

log = structlog.get_logger()

DEFAULT_DAY_COUNT: Final = 365
MAX_FILE_COUNT: Final = 200_000
"""Locations times days."""
RESUME_ADVICE: Final = "Rerun the command to resume."


def download_history(
    context: FeedContext,
    station_ids: Mapping[str, str],
    period: tuple[date | None, date | None],
    output_path: Path,
    on_progress: Callable[[int, int], None],
) -> pd.DataFrame:
    """Write and return the readings of `station_ids`, which maps location ids to station ids.

    `period` has the first and last local day, and defaults to the archive's newest year. If some
    files fail, the other readings are written before SmogcastError is raised.
    """
    archive = OpenAqArchive(context)
    days = _list_days(*period, archive.newest_day, len(station_ids))
    try:
        failures = archive.download_files(list(station_ids), days, on_progress)
    except (FeedError, FeedStoppedError) as error:
        raise SmogcastError(f"{str(error) or 'Stopped'}. {RESUME_ADVICE}") from None
    tables, sites = [], {}
    for location_id, station in station_ids.items():
        if context.clock.stop_event.is_set():
            raise SmogcastError(f"Stopped. {RESUME_ADVICE}")
        try:
            if (samples := archive.read_samples(location_id, days)) is None:
                raise ValueError(f"the archive has no samples from {days[0]} to {days[-1]}")
            site = _extract_site(samples)
            tables.append(_compute_readings(samples, site).assign(station=station))
            sites[station] = site
        except ValueError as error:
            log.warning("skipped station", station=station, reason=str(error))
    if tables:
        # Two locations that are renamed to one station continue each other.
        readings = pd.concat(tables).groupby(["station", "time"], as_index=False).last()
        write_table(output_path, readings.dropna(axis="columns", how="all"))
        known = context.settings.load_stations().sites
        context.catalog.register_stations({s: sites[s] for s in sites if s not in known})
    if failures:
        outcome = f"; {output_path} lacks their readings" if tables else ""
        raise SmogcastError(
            f"{len(failures)} files failed ({failures[0]}){outcome}. {RESUME_ADVICE}"
        )
    if not tables:
        raise SmogcastError(
            f"OpenAQ's archive has no hourly pollutant values from {days[0]} to {days[-1]} for "
            "these locations. Check their ids and dates at https://explore.openaq.org."
        )
    return readings


def _list_days(first: date | None, last: date | None, newest: date, multiplier: int) -> list[date]:
    last = min(last or newest, newest)
    day_count = (last - first).days + 1 if first else min(DEFAULT_DAY_COUNT, last.toordinal())
    if day_count < 1:
        limit = "the archive's newest day" if last == newest else "--to"
        raise ConfigurationError(f"--from {first} is after {limit}, {last}.")
    if day_count * multiplier > MAX_FILE_COUNT:
        raise ConfigurationError(
            f"{multiplier:,} locations for {day_count:,} days exceed the limit of "
            f"{MAX_FILE_COUNT:,} files. Select fewer locations, or a later --from."
        )
    return [last - timedelta(days=age) for age in reversed(range(day_count))]


def _extract_site(samples: pd.DataFrame) -> Site:
    name, latitude, longitude = samples[["location", "lat", "lon"]].iloc[-1]
    name = name if isinstance(name, str) else None
    return create_site(name, parse_finite_float(latitude), parse_finite_float(longitude))


def _compute_readings(samples: pd.DataFrame, site: Site) -> pd.DataFrame:
    """Return `time` and every variable. Raises ValueError if no pollutant has an hourly mean."""
    # As in the API, hours end on the local clock's hours.
    utc_offset = datetime.fromisoformat(str(samples["datetime"].iloc[-1])).utcoffset()
    if utc_offset is None:
        raise ValueError("the column `datetime` has no UTC offset")
    offset, is_cpcb = -int(utc_offset.total_seconds()) % HOUR, openaq_series.is_in_india(site)
    # Each window is converted separately, because India's mislabelling begins and may end.
    windows: dict[int, list[SensorSeries]] = defaultdict(list)
    for series in _split_sensors(samples):
        series = openaq_series.mask_cpcb_faults(series, series.values) if is_cpcb else series
        indices = (series.times - offset - 1) // (WINDOW_HOURS * HOUR)
        for index in np.unique(indices).tolist():
            times, values = series.times[indices == index], series.values[indices == index]
            windows[index].append(series._replace(times=times, values=values))
    hours: HourlyValues = {}
    for sensors in windows.values():
        converted = openaq_series.convert_series(sensors, is_cpcb=is_cpcb)
        hours |= openaq_series.merge_series(_average_sensor(s, offset) for s in converted)
    table = pd.DataFrame(list(hours.values()), list(hours), list(VARIABLES), np.float32)
    for name in VARIABLES:
        if mismatch := find_unit_mismatch(name, table[name].to_numpy()):
            log.warning("skipped variable", location=site.name, reason=mismatch.describe_problem())
            table[name] = np.float32(np.nan)
    if not table[list(POLLUTANTS)].count().any():
        raise ValueError("no pollutant has a valid hourly mean")
    table = table.dropna(how="all").round(3)
    return table.assign(time=pd.to_datetime(table.index, unit="s", utc=True))


def _split_sensors(samples: pd.DataFrame) -> list[SensorSeries]:
    """Return each usable sensor's samples, without those that represent several hours."""
    sensors = []
    for key, rows in samples.groupby(["sensors_id", "parameter", "units"], observed=True):
        sensor_id, parameter, unit = int(str(key[0])), str(key[1]), str(key[2])
        if (quantity := openaq_series.find_quantity(sensor_id, parameter, unit)) is None:
            continue
        parsed = pd.to_datetime(rows["datetime"].astype(str), format="ISO8601", utc=True)
        times, indices = np.unique(to_unix_seconds(parsed), return_index=True)
        values = pd.to_numeric(rows["value"].astype(str), errors="coerce").to_numpy(float)[indices]
        if (is_coarse := find_multi_hour_samples(quantity, times)).any():
            reason = f"{is_coarse.sum():,} {quantity} samples represent more than an hour each"
            log.warning("skipped samples", sensor=sensor_id, reason=reason)
        sensors.append(
            SensorSeries(sensor_id, quantity, unit, times[~is_coarse], values[~is_coarse])
        )
    return sensors


def _average_sensor(series: SensorSeries, offset: int) -> SensorSeries:
    ends, means = average_quantity(series.quantity, series.times, series.values, offset)
    return series._replace(times=ends, values=means)
