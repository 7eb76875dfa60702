"""Reads samples of bounded size from the archive. `start` and `end` are inclusive Unix seconds."""

from collections import Counter
from typing import Final, NamedTuple

import numpy as np
import pyarrow.compute as pc

from smogcast.archive.archive import Archive, convert_readings
from smogcast.archive.observations import select_newest_runs
from smogcast.archive.parquet_table import to_unix_seconds
from smogcast.archive.valid_readings import find_valid_rows
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.variables import LABELS, Pollutant
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import MAX_GAP_HOURS, History
from smogcast.forecasting.evaluation.backtest import Origins

MAX_STATION_HOURS: Final = 1_000_000
ACTIVE_DAYS: Final = 28
MAX_WEATHER_ROWS: Final = 16_000_000
"""A row is one hour of one run, and takes 24 bytes."""


class WeatherSample(NamedTuple):
    archive: WeatherArchive
    stations: list[str]
    """The stations of which `archive` has every run, including those that have none."""

    def filter_origins(self, origins: Origins) -> Origins:
        """Return the `origins` at which a backtest has the forecaster's weather inputs."""
        stations = set(self.stations)
        mask = np.array([station in stations for station in origins.stations], bool)
        return Origins(*(column[mask] for column in vars(origins).values()))


def _select_stations(archive: Archive, candidates: list[str], start: int, end: int) -> list[str]:
    """Return the first `candidates` whose valid readings fit `MAX_STATION_HOURS` of `History`."""
    selected: list[str] = []
    total_hours = 0
    # Each pass opens every file, so batches double from a size that is certain to fit.
    batch_size = max(1, MAX_STATION_HOURS // ((end - start) // HOUR + MAX_GAP_HOURS))
    while batch := candidates[:batch_size]:
        rows = archive.readings_table.read(start, end, batch, ["station", "time"])
        times, valid_rows = to_unix_seconds(rows["time"]), find_valid_rows(archive, rows)
        for station in batch:
            if (indices := valid_rows.get(station)) is None or len(indices) == 0:
                continue
            gaps = np.minimum(np.diff(times[indices]) // HOUR, MAX_GAP_HOURS)
            total_hours += MAX_GAP_HOURS + int(gaps.sum())
            if total_hours > MAX_STATION_HOURS:
                return selected
            selected.append(station)
        candidates, batch_size = candidates[batch_size:], 2 * batch_size
    return selected


def sample_history(archive: Archive, pollutant: Pollutant, start: int, end: int) -> History:
    """Read the valid readings of a random sample of the recently active, unretired stations."""
    table, active_stations = archive.readings_table, set[str]()
    for rows in table.scan(end - ACTIVE_DAYS * DAY, end, None, ["station", pollutant]):
        active_stations.update(pc.unique(rows.drop_null()["station"]).to_pylist())
    active_stations -= archive.ledger_file.read().retired_at.keys()
    candidates = np.random.default_rng(end).permutation(sorted(active_stations)).tolist()
    if not (stations := _select_stations(archive, candidates, start, end)):
        raise InsufficientDataError(
            f"The archive has no {LABELS[pollutant]} readings in the {ACTIVE_DAYS} days up to "
            f"{format_timestamp(end)}."
        )
    rows = table.read(start, end, stations)
    valid_indices = np.concatenate([*find_valid_rows(archive, rows).values()])
    return History(convert_readings(rows.take(valid_indices)), pollutant)


def sample_weather(archive: Archive, stations: list[str], start: int, end: int) -> WeatherSample:
    """Read every run of a random sample of `stations` whose runs fit `MAX_WEATHER_ROWS`.

    A station's runs are never thinned, because a network's inputs include superseded runs.
    """
    table, row_counts = archive.weather_table, Counter[str]()
    for rows in table.scan(start, end, stations, ["station"]):
        for entry in pc.value_counts(rows["station"]).to_pylist():
            row_counts[entry["values"]] += entry["counts"]
    selected, remaining_rows = [], MAX_WEATHER_ROWS
    for station in np.random.default_rng(end).permutation(stations).tolist():
        if row_counts[station] <= remaining_rows:
            selected.append(station)
            remaining_rows -= row_counts[station]
    tables = table.scan(start, end, selected) if selected else []
    return WeatherSample(select_newest_runs(tables, lambda _, issued_at: issued_at), selected)


def sample_training_data(
    archive: Archive, pollutant: Pollutant, start: int, end: int
) -> tuple[History, WeatherSample]:
    """Return `sample_history` and `sample_weather`. Training simulates the omitted forecasts."""
    history = sample_history(archive, pollutant, start, end)
    return history, sample_weather(archive, history.stations, start, end)


def read_served_weather(archive: Archive, origins: Origins) -> WeatherSample:
    """Return `sample_weather` for the windows of `origins`."""
    start, end = int(origins.times.min()) - WINDOW_HOURS * HOUR, int(origins.times.max())
    return sample_weather(archive, sorted(set(origins.stations)), start, end)
