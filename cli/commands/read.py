"""The `read` command, which shows how files are interpreted."""

import sys
from typing import Final

from smogcast.cli import options
from smogcast.cli.output import print_lines

PRINT_BATCH_SIZE: Final = 50_000


def print_readings(
    paths: options.Paths,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Print the files' readings as JSON Lines, and a summary on standard error."""
    from smogcast.producers.reader.import_report import ImportReport
    from smogcast.producers.reader.loader import read_readings
    from smogcast.producers.serialization import encode_readings

    report = ImportReport()
    readings = read_readings(paths, file_format, timezone, station_id, report=report)
    for start in range(0, len(readings), PRINT_BATCH_SIZE):
        print_lines([b"\n".join(encode_readings(readings.iloc[start : start + PRINT_BATCH_SIZE]))])
    sys.stderr.write(report.format_summary(readings))
