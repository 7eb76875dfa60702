"""The stage that turns an area's forecasts into alerts and bulletins."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final

import structlog
from pydantic import ValidationError

from smogcast.daemon.alerter import episodes
from smogcast.daemon.alerter.bulletins import apply_override, create_bulletin_message
from smogcast.daemon.alerter.commands import CancelCommand, Command, GroupKey, parse_command
from smogcast.daemon.alerter.evaluators import PM25_ONLY
from smogcast.daemon.alerter.exceedance import parse_complete_forecast
from smogcast.daemon.alerter.forecast_buffer import BufferedForecast
from smogcast.daemon.alerter.group_evaluation import GroupEvaluator, Output
from smogcast.daemon.alerter.group_state import GroupPartitionState, GroupState
from smogcast.daemon.alerter.processor import STATION_EXPIRY_SECONDS, read_retractions
from smogcast.daemon.alerter.snapshot import Snapshot
from smogcast.domain.alerts import Alert, parse_alerts, parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.errors import SmogcastError, format_validation_error
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import get_record_time
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.protocols import Bus, filter_correctly_partitioned, read_station_controls
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Record
from smogcast.streaming.topics import ALERTS, AREA_ALERTER, AREAS, BULLETINS

log = structlog.get_logger()
MAX_TIMER_INTERVAL_SECONDS: Final = 20

type PartitionStates = Mapping[int, GroupPartitionState]


class AreaAlerter:
    """Evaluates the rules that need several forecasts, issues bulletins, and applies commands.

    The `Alerter` keys each forecast by its group, so one worker has all forecasts of an area.
    """

    name = AREA_ALERTER
    topic = AREAS
    restore_policy = NO_RESTORE_CHECKS
    audit_interval_seconds = 5.0

    def __init__(
        self,
        settings: AlertSettings,
        stations: StationRegistry,
        served: Collection[Pollutant] = PM25_ONLY,
    ) -> None:
        self._evaluator = GroupEvaluator(settings, stations, served)
        self.timer_interval_seconds = min(self._evaluator.wait_seconds, MAX_TIMER_INTERVAL_SECONDS)

    def restore_state(self, entries: Mapping[str, bytes]) -> GroupPartitionState:
        return GroupPartitionState(entries)

    def restore_from_outputs(self, states: PartitionStates, bus: Bus) -> None:
        """Read the open episodes and the issued bulletins from their topics."""

        def get_group(key: GroupKey) -> GroupState | None:
            state = states.get(bus.get_partition(str(key).encode(), AREAS))
            return state.get_group_for_update(key) if state else None

        alerts = filter(episodes.is_from_area_alerter, parse_alerts(bus.read_history(ALERTS)))
        for alert in episodes.select_last_alerts(alerts):
            if group := get_group(GroupKey.from_alert(alert)):
                group.restore_alert(alert)
        for bulletin in parse_events(Bulletin, bus.read_history(BULLETINS)):
            if group := get_group(GroupKey("area", bulletin.area)):
                group.record_bulletin(bulletin)

    def process_batch(
        self, records: Sequence[Record], states: PartitionStates, bus: Bus, *, publish: bool
    ) -> list[Message]:
        evaluator, outputs = self._evaluator, list[Output]()
        evaluator.refresh_stations(read_station_controls(bus))
        steps = list(
            self._buffer_records(filter_correctly_partitioned(records, AREAS, bus), states)
        )
        evaluator.prepare_snapshots([step for _, step, _ in steps if isinstance(step, Snapshot)])
        for group, step, now in steps:
            if isinstance(step, Snapshot):
                outputs += evaluator.apply_snapshot(group, step, now, publish=publish)
            elif publish:  # Otherwise the command's result was restored from the output topics.
                outputs += self._apply_command(group, step, now)
        return _create_messages(outputs)

    def handle_timer(self, now: int, states: PartitionStates) -> list[Message]:
        """Apply the timeouts of groups that receive no further record."""
        evaluator, outputs = self._evaluator, list[Output]()
        evaluator.refresh_stations(evaluator.controls)
        for state in states.values():
            for key, group in list(state.groups.items()):
                output_count, released_origin = len(outputs), group.buffer.released_origin
                group.buffer.remove_received_before(now - STATION_EXPIRY_SECONDS)
                is_expired = group.buffer.is_empty and (
                    now - group.published_at >= STATION_EXPIRY_SECONDS
                )
                outputs += evaluator.lapse_outdated(group, now, is_expired=is_expired)
                for snapshot in evaluator.release_snapshots(group, now):
                    outputs += evaluator.apply_snapshot(group, snapshot, now, publish=True)
                outputs += evaluator.issue_overdue_bulletin(group, now)
                is_changed = group.buffer.changes or group.buffer.released_origin != released_origin
                if is_expired and not group.bulletin:
                    state.remove_group(key)
                elif is_changed or len(outputs) > output_count:
                    state.get_group_for_update(key)
        return _create_messages(outputs)

    def audit_outputs(self, now: int, states: PartitionStates, bus: Bus) -> list[Message]:
        """Close the alerts that a retraction or a station's control invalidates."""
        evaluator, outputs = self._evaluator, list[Output]()
        evaluator.refresh_stations(read_station_controls(bus))
        alerted = [
            (state, key, group)
            for state in states.values()
            for key, group in state.groups.items()
            if group.episodes
        ]
        station_ids = [name for *_, group in alerted for name in evaluator.get_members(group)]
        retractions = read_retractions(bus, station_ids)
        for state, key, group in alerted:
            output_count = len(outputs)
            if not group.is_area and (control := evaluator.controls.get(group.subject)):
                outputs += group.apply_control(control, evaluator.sites, now)
            members = evaluator.get_members(group)
            own = {name: retractions[name] for name in members if name in retractions}
            outputs += evaluator.lapse_retracted(group, own, now)
            if len(outputs) > output_count:
                state.get_group_for_update(key)
        return _create_messages(outputs)

    def _buffer_records(
        self, records: Sequence[Record], states: PartitionStates
    ) -> Iterator[tuple[GroupState, Snapshot | Command, int]]:
        """Buffer the forecasts. Yield each released snapshot and each command, with its time."""
        release = self._evaluator.release_snapshots
        for record in records:
            if not (parsed := _parse_record(record)):
                continue
            (key, value, now), state = parsed, states[record.partition]
            group = state.get_group_for_update(key)
            # First the timeouts, so that the result does not depend on when the timer has run.
            yield from ((group, snapshot, now) for snapshot in release(group, now))
            if isinstance(value, BufferedForecast):
                group.buffer.add(value)
                yield from ((group, snapshot, now) for snapshot in release(group, now))
                continue
            if isinstance(value, CancelCommand):
                state.add_cancellation(value.episode, value.intervention, now)
            yield group, value, now

    def _apply_command(self, group: GroupState, command: Command, now: int) -> Iterator[Output]:
        if isinstance(command, CancelCommand):
            cancellations = {command.episode: command.intervention}
            yield from group.apply_cancellations(cancellations, self._evaluator.sites, now)
            return
        try:
            if not (group.bulletin and group.bulletin.date == command.bulletin_date):
                raise ValueError(f"the bulletin of {command.bulletin_date} is not the latest")
            if revised := apply_override(group.bulletin, command.day, command.override, now):
                group.record_bulletin(revised)
                yield revised
        except ValueError as error:
            log.error("override not applied", area=group.subject, reason=str(error))


def _parse_record(record: Record) -> tuple[GroupKey, BufferedForecast | Command, int] | None:
    """Return the key, the value and the time in Unix seconds. An invalid record is logged."""
    record_time = get_record_time(record.timestamp)
    try:
        key = GroupKey.from_text((record.key or b"").decode())
        if command := parse_command(record.value):
            return key, command, record_time or 0
        forecast = parse_complete_forecast(record.value)
    except ValidationError as error:
        log.warning("invalid record", offset=record.offset, reason=format_validation_error(error))
    except (ValueError, SmogcastError, OverflowError) as error:
        log.warning("invalid record", offset=record.offset, reason=str(error))
    else:
        origin = int(forecast.origin.timestamp())
        now = record_time or origin
        return key, BufferedForecast(forecast, origin, now, record.value), now
    return None


def _create_messages(outputs: Iterable[Output]) -> list[Message]:
    return [
        episodes.create_alert_message(output)
        if isinstance(output, Alert)
        else create_bulletin_message(output)
        for output in outputs
    ]
