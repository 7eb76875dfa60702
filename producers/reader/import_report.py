"""The report of how files were interpreted, and of what was converted, ignored or dropped."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Final, SupportsInt

import pandas as pd

from smogcast.domain.variables import VARIABLES
from smogcast.producers.reader.remedies import format_flags

_MAX_WARNINGS: Final = 20


def format_truncated_list(names: Collection[str], limit: int = 12) -> str:
    shown = (name[:60] if name.isprintable() else repr(name[:60]) for name in islice(names, limit))
    return ", ".join(shown) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


@dataclass
class ImportReport:
    spec: str | None = None
    """The value of `--format`, which the advice in warnings extends."""
    formats: Counter[str] = field(default_factory=Counter)
    conversions: Counter[str] = field(default_factory=Counter)
    ignored_names: Counter[str] = field(default_factory=Counter)
    drop_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    """Remarks on the format, which only the summary shows."""
    matched_names: dict[str, str] = field(default_factory=dict)
    """The quantity of each heading, or cell of a variable column, that was read."""
    unmatched_names: Counter[str] = field(default_factory=Counter)
    """The headings, or cells of a variable column, that name no known quantity."""
    declared_units: dict[str, str] = field(default_factory=dict)
    """By quantity, the unit from `units` or `override_units`, if it was applied."""
    stated_units: dict[str, str] = field(default_factory=dict)
    """By quantity, the file's unit, if it was applied instead."""
    used_keys: set[str] = field(default_factory=set)
    """The format keys that had an effect."""
    timezones: dict[str, str] = field(default_factory=dict)
    """By station, the IANA name of the zone in which its times were written, unless that is UTC."""

    def count_dropped(self, reason: str, variable: str, count: SupportsInt) -> None:
        if count:
            self.drop_counts[reason, variable] += int(count)

    def warn(self, warning: str, *options: str) -> None:
        """Record `warning`, followed by the `--format` flag for each of `options`."""
        remedy = f", specify {format_flags(self.spec, *options)}" if options else ""
        self.warnings[warning + remedy] += 1

    def update(self, other: ImportReport) -> None:
        for name, collection in vars(other).items():
            if name != "spec":
                getattr(self, name).update(collection)

    def format_drop_counts(self) -> list[str]:
        counts_by_reason: dict[str, list[str]] = {}
        for (reason, variable), count in self.drop_counts.items():
            counts_by_reason.setdefault(reason, []).append(f"{variable} {count:,}")
        return [f"{reason} ({', '.join(counts)})" for reason, counts in counts_by_reason.items()]

    def log_warnings(self) -> None:
        import structlog  # Deferred: `smogcast read` prints the summary instead.

        drops = [f"dropped values: {counts}" for counts in self.format_drop_counts()]
        for warning in (*drops, *islice(self.warnings, _MAX_WARNINGS)):
            structlog.get_logger().warning(warning)

    def format_summary(self, readings: pd.DataFrame) -> str:
        """Return the summary that `smogcast read` prints for `readings`, which is not empty."""
        stations, ignored = list(readings["station"].unique()), self.ignored_names
        first, last = (f"{time:%Y-%m-%dT%H:%MZ}" for time in readings["time"].iloc[[0, -1]])
        counts = [f"{name} {count:,}" for name in VARIABLES if (count := readings[name].count())]
        lines: dict[str, Iterable[str]] = {
            "Read as": self.formats,
            "Stations": [f"{len(stations):,}: {format_truncated_list(stations)}"],
            "Span": [f"{len(readings):,} readings, of hours that end from {first} to {last}"],
            "Variables": [", ".join(counts)],
            "Converted": [format_truncated_list(self.conversions)] if self.conversions else [],
            "Ignored": [format_truncated_list(ignored, 40)] if ignored else [],
            "Dropped": self.format_drop_counts() or ["nothing"],
            "Note": [*islice(self.warnings, _MAX_WARNINGS), *self.notes],
        }
        return "".join(f"{label:<10} {line}\n" for label in lines for line in lines[label])
