"""Arguments and options that several commands share."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from smogcast.domain.variables import Pollutant

if TYPE_CHECKING:
    from smogcast.runtime.settings import Settings


def load_settings(**overrides: Any) -> Settings:
    """Load the settings, deferring the import of pydantic. An override of None is ignored."""
    from smogcast.runtime import settings

    return settings.load_settings(**overrides)


def _parse_time(text: str) -> int:
    try:
        if (time := datetime.fromisoformat(text)).tzinfo:
            return int(time.timestamp())
    except ValueError:
        pass
    raise BadParameter(f"expected a time with a UTC offset, as in 2016-10-05T12:00Z, got {text!r}")


def create_time_option(flag: str, help_text: str) -> Any:
    """Return an option that parses ISO 8601 to Unix time in seconds."""
    return Option(flag, parser=_parse_time, metavar="TIME", help=help_text)


def _parse_local_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadParameter(
            f"expected a date or a time, as in 2019-02-01 or 2019-02-01T12:00Z, got {text!r}"
        ) from None


def create_local_time_option(flag: str, help_text: str) -> Any:
    """Return an option that parses ISO 8601 to a datetime, for `resolve_local_time`."""
    help_text += " Without a UTC offset, it is the stations' local time."
    return Option(flag, parser=_parse_local_time, metavar="TIME", help=help_text)


def parse_comparisons(values: list[str] | None) -> dict[str, Path]:
    """Parse the values of `--compare`."""
    paths: dict[str, Path] = {}
    for value in values or ():
        name, _, path = value.partition("=")
        if not path or name in paths:
            raise BadParameter(f"--compare expects NAME=FILE with distinct names, got {value!r}")
        paths[name] = Path(path).expanduser()
    return paths


def validate_output_path(path: Path, suffixes: Sequence[str], *input_paths: Path | None) -> None:
    if path.suffix not in suffixes:
        raise BadParameter(f"--out must end in {' or '.join(suffixes)}, got {path}")
    existing_paths = (item for item in input_paths if item and item.exists())
    if path.exists() and any(map(path.samefile, existing_paths)):
        raise BadParameter(f"--out would overwrite the input {path}")


def split_commas(values: list[str] | None) -> list[str] | None:
    """Flatten a repeatable option whose values may also be comma-separated."""
    return ",".join(values).split(",") if values else None


Paths = Annotated[
    list[Path],
    Argument(exists=True, help="Readings: CSV, Excel, Parquet or JSON files, or directories."),
]
FileFormat = Annotated[
    str | None,
    Option(
        "--format",
        metavar="FORMAT",
        help="A format name or a .toml file, and KEY=VALUE overrides, separated by commas: "
        "`cpcb,dates=dmy,units.co=ppm`. Default: detected from the header.",
    ),
]
Timezone = Annotated[
    str | None,
    Option("--timezone", help="Time zone of times without an offset: Asia/Shanghai or UTC+8."),
]
StationId = Annotated[
    str | None, Option("--station", help="Select one station, or name a file's only station.")
]
StationFilter = Annotated[
    list[str] | None, Option("--station", help="Select this station. Repeatable.")
]
StationsPath = Annotated[
    Path | None, Option("--stations", help="CSV file of station coordinates and time zones.")
]
ModelPath = Annotated[
    Path | None, Option("--model", help="A directory from `train`. Default: the starter model.")
]
ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A directory from `train`, a version from `models list`, `champion` or `starter`. "
        "Default: the `model` setting, or the starter.",
    ),
]
IndexName = Annotated[
    str | None, Option("--index", help="The air-quality index. Default: the `index` setting.")
]
Comparisons = Annotated[
    list[str] | None,
    Option(
        "--compare",
        metavar="NAME=FILE",
        help="Score another hourly or daily forecast on the same cases. Repeatable.",
    ),
]
Thresholds = Annotated[
    list[float] | None,
    Option(
        "--threshold",
        help="Score tomorrow's exceedances of this concentration in µg/m³. Repeatable. Default: "
        "the thresholds of the alert rules and of the index.",
    ),
]
DailyStatistic = Annotated[
    Literal["mean", "max_8h", "max_1h"] | None,
    Option("--statistic", help="The value of tomorrow that is scored. Default: the index's."),
]
WeatherPath = Annotated[
    Path | None, Option("--weather", exists=True, help="A file of archived weather forecasts.")
]
SimulatedWeather = Annotated[
    bool,
    Option(
        "--simulated-weather",
        help="Label the --weather file as simulated or, without one, simulate weather forecasts "
        "from the observations.",
    ),
]
PollutantName = Annotated[
    Pollutant, Option("--pollutant", case_sensitive=False, help="The models' target pollutant.")
]
TargetPollutant = Annotated[
    Pollutant | None,
    Option(
        "--pollutant",
        case_sensitive=False,
        help="The target pollutant. Default: the model's; pm25 for the starter.",
    ),
]
LocalUntil = Annotated[
    datetime | None, create_local_time_option("--until", "Ignore readings after this time.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")]
