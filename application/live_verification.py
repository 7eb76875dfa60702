"""The verification report of the forecasts and alerts that the daemon published."""

from collections.abc import Callable, Collection, Iterator
from itertools import batched, count
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.application.alert_verification import AlertScorer, ScoredRules
from smogcast.application.verification import ModelForecasts, VerificationOptions, Verifier
from smogcast.archive.archive import Archive, convert_readings
from smogcast.archive.parquet_table import ArrowTable, to_unix_seconds
from smogcast.archive.skill_scores import get_scored_period
from smogcast.archive.valid_readings import find_valid_rows
from smogcast.archive.verification import get_max_list_length, to_padded_matrix
from smogcast.domain.alerts import Alert
from smogcast.domain.arrays import BoolArray, FloatArray, IntArray
from smogcast.domain.averaging import STATISTICS, Statistic
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS
from smogcast.domain.variables import Pollutant
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import select_origins
from smogcast.forecasting.evaluation.cases import Cases, Forecasts
from smogcast.forecasting.evaluation.report import Report
from smogcast.runtime.settings import Settings

MAX_FORECAST_COUNT: Final = 100_000
"""Above this, origins are thinned evenly, which bounds the memory."""
STATION_BATCH_SIZE: Final = 100

type OriginFilter = Callable[[np.ndarray, IntArray], BoolArray]


class SkillRequest(NamedTuple):
    days: int
    station_ids: Collection[str] | None
    model: str | None
    pollutant: Pollutant
    interval_hours: int | None
    """None selects the issue times of the compared forecasts, or else every origin."""
    options: VerificationOptions


def _create_origin_filter(
    issue_times: dict[str, IntArray], interval_hours: int | None
) -> OriginFilter:
    if interval_hours or not issue_times:
        return lambda _, origins: origins // HOUR % (interval_hours or 1) == 0

    def has_issue_time(stations: np.ndarray, origins: IntArray) -> BoolArray:
        is_selected = np.zeros(len(origins), bool)
        for station, rows in pd.Series(stations).groupby(stations).indices.items():
            if (times := issue_times.get(str(station))) is not None:
                starts = times.searchsorted(origins[rows])
                is_selected[rows] = times.searchsorted(origins[rows] + HOUR) > starts
        return is_selected

    return has_issue_time


def _scan_forecasts(
    archive: Archive, request: SkillRequest, is_selected: OriginFilter, columns: list[str]
) -> Iterator[ArrowTable]:
    columns = ["station", "origin", "model", "pollutant", *columns]
    period = get_scored_period(archive, request.days)
    for rows in archive.forecasts_table.scan(*period, request.station_ids, columns):
        rows = rows.filter(pc.field("pollutant") == request.pollutant)
        rows = rows.filter(pc.field("model") == request.model) if request.model else rows
        yield rows.filter(is_selected(rows["station"].to_numpy(), to_unix_seconds(rows["origin"])))


def _read_forecasts(
    archive: Archive, request: SkillRequest, is_selected: OriginFilter
) -> tuple[ArrowTable, list[str]]:
    """Return the selected forecasts, by station and origin, and a caveat if they were thinned."""
    total = sum(map(len, _scan_forecasts(archive, request, is_selected, [])))
    if not total:
        raise InsufficientDataError(
            f"No forecast of the last {request.days} days in {archive.directory} matches the "
            "options and the issue times of the compared forecasts."
        )
    # A step that is coprime with 24 and with --every samples each selected hour of the day equally.
    period = 24 * (request.interval_hours or 1)
    step = next(x for x in count(-(-total // MAX_FORECAST_COUNT)) if np.gcd(x, period) == 1)

    def is_sampled(stations: np.ndarray, origins: IntArray) -> BoolArray:
        is_on_step: BoolArray = origins // HOUR % step == 0
        return is_selected(stations, origins) & is_on_step

    columns = [*QUANTILE_NAMES, "daily", "inputs"]
    rows = pa.concat_tables(_scan_forecasts(archive, request, is_sampled, columns))
    caveat = f"One origin in {step} is scored, of {total:,} forecasts."
    return rows.sort_by([("station", "ascending"), ("origin", "ascending")]), [caveat] * (step > 1)


def _get_tomorrow(rows: ArrowTable, statistic: Statistic) -> FloatArray:
    """Return the quantiles of the second day, which are NaN if the forecast has none."""
    field = "quantiles" if statistic == "mean" else statistic
    columns = [pc.struct_field(rows["daily"], [field, name]) for name in QUANTILE_NAMES]
    columns = [pc.list_slice(column.fill_null([]), 1, 2) for column in columns]
    return np.concatenate([to_padded_matrix(column, 1) for column in columns], axis=1)


def _load_history(
    archive: Archive, station_ids: Collection[str], first: int, last: int, pollutant: Pollutant
) -> History:
    rows = archive.readings_table.read(first, last, station_ids)
    indices = np.concatenate([np.zeros(0, np.int64), *find_valid_rows(archive, rows).values()])
    return History(convert_readings(rows.take(indices)), pollutant)


def _read_alerts(archive: Archive, first: int, last: int) -> Iterator[Alert]:
    """Yield alerts with the current station id. A rename does not change the `event` column."""
    for row in archive.alerts_table.read(first, last, columns=["station", "event"]).to_pylist():
        yield Alert.model_validate_json(row["event"]).model_copy(update={"station": row["station"]})


def verify_published_forecasts(
    archive: Archive, settings: Settings, request: SkillRequest
) -> Report:
    """Raises InsufficientDataError if no forecast matches, and InputFileError for a bad file."""
    stations, pollutant = settings.load_stations(), request.pollutant
    station_ids = list(request.station_ids or archive.origin_index.read()["station"].to_pylist())
    if not station_ids:
        raise InsufficientDataError(f"The archive in {archive.directory} has no forecasts.")
    if request.station_ids:  # An area's alerts cannot be judged by some of its stations.
        station_rules = {
            name: rule for name, rule in settings.rules.items() if rule.scope != "area"
        }
        settings = settings.model_copy(update={"rules": station_rules})
    rules = ScoredRules(settings, pollutant, {pollutant, *settings.pollutants})
    verifier = Verifier(request.options, rules, station_ids, stations)
    is_selected = _create_origin_filter(verifier.list_issue_times(), request.interval_hours)
    rows, caveats = _read_forecasts(archive, request, is_selected)

    # Days are those of each station's latest forecast. Earlier ones in another zone have none.
    keys = pd.DataFrame(
        {"station": rows["station"].to_numpy(), "origin": to_unix_seconds(rows["origin"])}
    )
    timezones = pd.Series(pc.struct_field(rows["daily"], "timezone").to_numpy())
    zones = timezones.groupby(keys["station"]).last()
    sites = {
        id_: stations.sites.get(id_, Site())._replace(timezone=zones[id_]) for id_ in zones.index
    }
    stations = StationRegistry.from_sites(sites)
    tomorrow = {statistic: _get_tomorrow(rows, statistic) for statistic in STATISTICS}
    day_rule = verifier.select_day_rule(
        [name for name, days in tomorrow.items() if name == "mean" or np.isfinite(days).any()]
    )
    tomorrow[day_rule.statistic][timezones != keys["station"].map(zones)] = np.nan

    horizon, origins = get_max_list_length(rows["q50"]), keys.groupby("station")["origin"]
    first, last = int(keys["origin"].min()), int(keys["origin"].max())
    scorer, parts = AlertScorer(rules, stations, first, last), []
    for batch in batched(sites, STATION_BATCH_SIZE, strict=False):
        period = first - WINDOW_HOURS * HOUR, last + horizon * HOUR + 2 * DAY
        history = _load_history(archive, batch, *period, pollutant)
        selected = select_origins(history, lambda station: origins.get_group(station).to_numpy())
        parts.append(Cases.from_history(history, selected, stations, horizon, day_rule))
        scorer.add_observations(history, batch)
    cases = Cases.concatenate_parts(parts)
    indices = pd.MultiIndex.from_frame(keys).get_indexer(
        pd.MultiIndex.from_arrays([cases.stations, cases.origins])
    )
    cases, indices = cases.select(indices >= 0), indices[indices >= 0]
    if not len(indices):
        raise InsufficientDataError(f"The archive in {archive.directory} has no readings to score.")

    rows = rows.take(indices)
    hourly = np.stack([to_padded_matrix(rows[name], horizon) for name in QUANTILE_NAMES], axis=2)
    if pc.any(pc.struct_field(rows["inputs"], "weather_simulated")).as_py():
        caveats.append("These scores use simulated weather forecasts. Real ones may help less.")
    model = ModelForecasts(
        f"Skill of {request.model or 'the published forecasts'}",
        cases,
        Forecasts(hourly, tomorrow[day_rule.statistic][indices]),
        pc.mean(pc.struct_field(rows["inputs"], "weather_forecast")).as_py(),
        caveats,
    )
    description = "Archived alerts of the rules as they are now defined"
    alerts = scorer.score_alerts(_read_alerts(archive, first, last), description)
    return verifier.create_report(model, day_rule, alerts)
