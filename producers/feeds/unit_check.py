"""Withholds a station's variable while its magnitude contradicts its unit."""

import math

import numpy as np

from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.producers.feeds.base import Clock, ExpiringMap, HourlyValues, Values
from smogcast.producers.plausibility import MIN_UNIT_CHECK_COUNT, UnitMismatch, find_unit_mismatch


class UnitCheck:
    """Judges new values together with the earlier ones, because most updates have a single hour.

    Withheld values are not stored, so a restart with a corrected unit takes effect at once.
    """

    def __init__(self, clock: Clock) -> None:
        self._withheld = ExpiringMap[str, HourlyValues](clock, WINDOW_HOURS * HOUR)

    def filter_hours(
        self, station: str, hours: HourlyValues, sent: HourlyValues
    ) -> tuple[HourlyValues, list[UnitMismatch]]:
        """Return the hours to publish, and the mismatches. `sent` are the published values.

        A mismatched variable loses its new values, and its implausible sent ones become NaN.
        Withheld values are returned once the median of all values is plausible.
        """
        pending = _merge_hours(self._withheld.get(station, {}), hours)
        history, mismatches = _merge_hours(sent, pending), []
        for name in sorted(set[str]().union(*pending.values())):
            series = [values[name] for values in history.values() if name in values]
            if mismatch := find_unit_mismatch(name, series):
                mismatches.append(mismatch)
        names = {mismatch.quantity for mismatch in mismatches}
        if "temperature" in names:
            names.add("dew_point")  # Usually derived from the temperature.
        withheld: HourlyValues = {}
        cutoff = max(history, default=0) - WINDOW_HOURS * HOUR
        for time, values in history.items():
            for name in names & values.keys():
                is_new = pending.get(time, {}).pop(name, None) is not None
                is_retracted = name in sent.get(time, {}) and _is_invalid(name, values)
                if is_retracted:
                    pending.setdefault(time, {})[name] = math.nan
                if (is_new or is_retracted) and time > cutoff:
                    withheld.setdefault(time, {})[name] = values[name]
        if withheld:
            self._withheld[station] = withheld
        else:
            self._withheld.pop(station, None)
        return pending, mismatches


def _merge_hours(older: HourlyValues, newer: HourlyValues) -> HourlyValues:
    return {time: older.get(time, {}) | newer.get(time, {}) for time in older | newer}


def _is_invalid(name: str, values: Values) -> bool:
    """Return whether `name` is NaN in one hour's `values`, or would be implausible as a median."""
    if name == "dew_point" and "temperature" in values and _is_invalid("temperature", values):
        return True
    series = np.full(MIN_UNIT_CHECK_COUNT, values[name])
    return math.isnan(values[name]) or find_unit_mismatch(name, series) is not None
