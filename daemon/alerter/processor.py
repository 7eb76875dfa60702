"""The stage that turns each PM2.5 forecast into alerts, and forwards forecasts to the next one."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import Final

from smogcast.daemon.alerter import exceedance
from smogcast.daemon.alerter.commands import GroupKey, read_cancellations
from smogcast.daemon.alerter.episodes import (
    Sites,
    create_alert_message,
    is_from_area_alerter,
    select_last_alerts,
)
from smogcast.daemon.alerter.evaluators import PM25_ONLY, split_evaluators
from smogcast.daemon.alerter.formatting import LapseReason
from smogcast.daemon.alerter.state import AlerterPartitionState, StationAlertState
from smogcast.domain.alerts import Alert, AlertStatus, parse_alerts
from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS
from smogcast.domain.retraction import Retraction
from smogcast.domain.sensor_health import Health
from smogcast.domain.station_controls import NO_CONTROL, StationControls, assign_areas
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, get_record_time
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import STALE_RULE_NAME, AlertSettings
from smogcast.streaming.protocols import Bus, filter_correctly_partitioned, read_station_controls
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Record
from smogcast.streaming.state.keys import RETRACTION_KIND, build_entry_name
from smogcast.streaming.topics import ALERTS, AREAS, FORECASTER, FORECASTS, READINGS

STATION_EXPIRY_SECONDS: Final = WINDOW_HOURS * HOUR
"""Episodes lapse after this long without a forecast, before the topic deletes them."""

type PartitionStates = Mapping[int, AlerterPartitionState]


class Alerter:
    """Publishes one episode of alerts at a time for each station and rule."""

    name = "alerter"
    topic = FORECASTS
    restore_policy = NO_RESTORE_CHECKS
    audit_interval_seconds = 5.0

    def __init__(
        self,
        settings: AlertSettings,
        stations: StationRegistry,
        served: Collection[Pollutant] = PM25_ONLY,
    ) -> None:
        """`served` lists the pollutants that are forecast."""
        self._evaluators, group_evaluators = split_evaluators(settings, served)
        self._group_evaluators = list(group_evaluators.values())
        self._controls: StationControls = {}
        self._registry = stations
        self._stale_seconds = settings.stale_hours * HOUR
        self.timer_interval_seconds = min(self._stale_seconds / 2, 600)

    def restore_state(self, entries: Mapping[str, bytes]) -> AlerterPartitionState:
        return AlerterPartitionState(entries)

    def restore_from_outputs(self, states: PartitionStates, bus: Bus) -> None:
        """Read the open episodes from the alerts topic, since the rules may have changed."""
        records = (
            record
            for record in bus.read_history(ALERTS)
            if record.key and bus.get_partition(record.key, FORECASTS) in states
        )
        for alert in select_last_alerts(filterfalse(is_from_area_alerter, parse_alerts(records))):
            if state := states.get(bus.get_partition(alert.station.encode(), FORECASTS)):
                state.restore_alert(alert)

    def process_batch(
        self, records: Sequence[Record], states: PartitionStates, bus: Bus, *, publish: bool
    ) -> list[Message]:
        if not (records := filter_correctly_partitioned(records, FORECASTS, bus)):
            return []
        self._registry.refresh()
        self._controls = read_station_controls(bus)
        evaluators = list(self._evaluators.values())
        sites = assign_areas(self._registry.sites, self._controls)
        has_hourly_rule = any(evaluator.averaging == "hourly" for evaluator in evaluators)
        forecasts = list(exceedance.parse_forecasts(records, hourly=has_hourly_rule))
        forwarded = [
            message for item in forecasts for message in self._forward_forecast(item, sites)
        ]
        forecasts = [forecast for forecast in forecasts if forecast.pollutant == "pm25"]
        batch_probabilities = exceedance.compute_probabilities(forecasts, evaluators)
        alerts: list[Alert] = []
        for forecast, *by_rule in zip(forecasts, *batch_probabilities, strict=True):
            origin, health = forecast.origin, forecast.health
            station = states[forecast.record.partition].get_station_for_update(forecast.station_id)
            published_at = get_record_time(forecast.record.timestamp) or origin
            is_new = station.accept_forecast(origin, published_at, forecast.timezone) and publish
            is_new = is_new and not self._is_suspended(forecast.station_id, origin, published_at)
            if is_new and (station.episodes or health.state == "faulty"):
                alerts += self._update_availability(station, health)
                faulty_rules = station.episodes if health.state == "faulty" else ()
                alerts += station.lapse_episodes(self._evaluators, sites, faulty_rules)
            if health.state == "ok":
                alerts += self._apply_rules(station, forecast, by_rule, is_new)
            elif health.state == "faulty":
                # Hours without valid readings do not count towards `clear_hours`.
                for rule, risk_origin in station.last_risk_origins.items():
                    station.last_risk_origins[rule] = max(risk_origin, origin)
        return [*map(create_alert_message, alerts), *forwarded]

    def handle_timer(self, now: int, states: PartitionStates) -> list[Message]:
        """Report stations without a recent forecast. Their pollution episodes stay open."""
        self._registry.refresh()
        alerts, sites = [], self._registry.sites
        for state in states.values():
            for station_id, station in list(state.stations.items()):
                if station.published_at > now + MAX_CLOCK_SKEW_SECONDS:
                    # A wrong record timestamp must not exempt the station from these checks.
                    state.get_station_for_update(station_id).published_at = now
                if self._is_suspended(station_id, now):
                    continue
                age = self._get_silent_seconds(station, now)
                episode = station.episodes.get(STALE_RULE_NAME)
                if age >= self._stale_seconds and (not episode or episode.last_alert.sensor_fault):
                    status: AlertStatus = "updated" if episode else "raised"
                    alerts.append(station.create_alert(STALE_RULE_NAME, status, sites, now=now))
                if age >= STATION_EXPIRY_SECONDS:
                    # The `stale` episode closes last, because restoring it removes the station.
                    for rule in sorted(station.episodes, key=STALE_RULE_NAME.__eq__):
                        alerts.append(station.create_alert(rule, "lapsed", sites, now=now))
                    state.remove_station(station_id)
        return list(map(create_alert_message, alerts))

    def audit_outputs(self, now: int, states: PartitionStates, bus: Bus) -> list[Message]:
        """Close the alerts that a station's control, a person or a retraction has ended."""
        self._controls, sites = read_station_controls(bus), self._registry.sites
        alerts: list[Alert] = []
        for state in states.values():
            for station_id in sorted(state.stations.keys() & self._controls.keys()):
                station, control = (
                    state.get_station_for_update(station_id),
                    self._controls[station_id],
                )
                alerts += station.apply_control(control, sites, now)
                is_gone = self._is_suspended(station_id) or station.published_at < control.reset_at
                if is_gone and not station.episodes:
                    state.remove_station(station_id)
        alerted = {
            station_id: state
            for state in states.values()
            for station_id, station in state.stations.items()
            if len(station.episodes) > (STALE_RULE_NAME in station.episodes)
        }
        retractions = read_retractions(bus, list(alerted))
        cancellations = read_cancellations(bus) if alerted else {}
        for station_id, state in alerted.items():
            station, alert_count = state.stations[station_id], len(alerts)
            alerts += station.apply_cancellations(cancellations, sites, now)
            if retraction := retractions.get(station_id):
                alerts += [
                    station.create_alert(
                        rule, "lapsed", sites, now=now, reason=LapseReason.RETRACTED
                    )
                    for rule in station.find_retracted_rules(retraction)
                ]
            if len(alerts) > alert_count:
                state.get_station_for_update(station_id)
        return list(map(create_alert_message, alerts))

    def _update_availability(self, station: StationAlertState, health: Health) -> Iterator[Alert]:
        """Raise, update or clear the `stale` episode, which covers silence and sensor faults."""
        episode = station.episodes.get(STALE_RULE_NAME)
        reported_fault = episode.last_alert.sensor_fault if episode else None
        status: AlertStatus
        if health.state == "faulty" and not reported_fault:
            status, cause = "updated" if episode else "raised", health.cause
        elif episode and (health.state == "ok" or not reported_fault):
            status, cause = "cleared", reported_fault
        else:
            return
        sites = self._registry.sites
        yield station.create_alert(STALE_RULE_NAME, status, sites, sensor_fault=cause)

    def _apply_rules(
        self,
        station: StationAlertState,
        forecast: exceedance.ParsedForecast,
        probabilities_by_rule: Sequence[list[float]],
        is_new: bool,
    ) -> Iterator[Alert]:
        """Track each rule's hysteresis. Only a forecast that `is_new` can cause an alert."""
        pairs = zip(self._evaluators.values(), probabilities_by_rule, strict=True)
        for evaluator, probabilities in pairs:
            min_probability = evaluator.rule.get_probability_threshold(forecast.has_weather)
            is_open = evaluator.name in station.episodes
            if not is_open and max(probabilities, default=0) < min_probability:
                continue
            is_published = is_new and evaluator.covers_subject(station.subject)
            sites = self._registry.sites if is_published else None
            origin, periods = forecast.origin, forecast.periods[evaluator.averaging]
            if alert := station.apply_rule(
                evaluator, origin, periods, probabilities, min_probability, sites
            ):
                yield alert

    def _forward_forecast(
        self, forecast: exceedance.ParsedForecast, sites: Sites
    ) -> Iterator[Message]:
        """Key the forecast by each group that the `AreaAlerter` needs it for."""
        station_id, payload = forecast.station_id, forecast.record.value
        if (site := sites.get(station_id)) and site.area:
            yield Message(AREAS, str(GroupKey("area", site.area)).encode(), payload)
        if any(
            evaluator.covers_subject(station_id) and evaluator.reads_pollutant(forecast.pollutant)
            for evaluator in self._group_evaluators
        ):
            yield Message(AREAS, str(GroupKey("station", station_id)).encode(), payload)

    def _is_suspended(self, station_id: str, *times: int) -> bool:
        """Return whether the station is retired, renamed, or in maintenance at one of `times`."""
        control = self._controls.get(station_id)
        return control is not None and (
            control.status in ("retired", "renamed") or any(map(control.find_maintenance, times))
        )

    def _get_silent_seconds(self, station: StationAlertState, now: int) -> int:
        """Return the time since the last forecast, or since the end of a later maintenance."""
        periods = self._controls.get(station.subject, NO_CONTROL).maintenance
        return now - max([station.published_at, *(end for start, end in periods if start <= now)])


def read_retractions(bus: Bus, station_ids: Sequence[str]) -> dict[str, Retraction]:
    """Return the retraction of each of `station_ids` that has one."""
    by_partition = defaultdict(list)
    for station_id in station_ids:
        by_partition[bus.get_partition(station_id.encode(), READINGS)].append(station_id)
    retractions = {}
    for partition, members in by_partition.items():
        names = [build_entry_name(RETRACTION_KIND, station_id) for station_id in members]
        other_partitions = set(range(bus.get_partition_count(READINGS))) - {partition}
        stored = bus.read_remote_state(FORECASTER, READINGS, names, other_partitions)
        for station_id, entries in zip(members, stored, strict=True):
            if entries:
                retractions[station_id] = Retraction.from_bytes(entries[0])
    return retractions
