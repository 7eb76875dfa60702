"""The commands for live sources: `ingest` and `init`."""

import shlex
import sys
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

from typer import Argument, BadParameter, Context, Option, Typer, echo

from smogcast.application import lifecycle
from smogcast.cli.options import StationsPath, load_settings, split_commas
from smogcast.cli.output import print_table, show_progress
from smogcast.domain.variables import Pollutant
from smogcast.runtime.feed_providers import FEED_PROVIDERS

if TYPE_CHECKING:
    from smogcast.producers.feeds.context import FeedContext
    from smogcast.runtime.settings.feeds import NetworkFeed

app = Typer(no_args_is_help=True, help="Send a live source's readings or weather to the daemon.")
SOURCE_LIST: Final = ", ".join(FEED_PROVIDERS)
WithWeather = Annotated[bool, Option("--weather", help="Also fetch Open-Meteo's weather.")]
Once = Annotated[bool, Option("--once", help="Fetch what is available, and exit.")]
SourceIds = Annotated[
    list[str] | None, Option("--station", metavar="ID", help="The source's station id. Repeatable.")
]
NearLocation = Annotated[
    str | None, Option("--near", metavar="LOCATION", help="A town, or latitude,longitude.")
]
RadiusKm = Annotated[
    float | None, Option("--radius-km", help="The radius around --near. Default: 10.")
]
SampleStation = Annotated[str | None, Option("--station", help="The station id of the samples.")]
Fields = Annotated[
    list[str] | None,
    Option("--field", metavar="KEY=VARIABLE", help="Map a JSON key: pm2_5_atm=pm25. Repeatable."),
]
Units = Annotated[
    list[str] | None,
    Option("--unit", metavar="VARIABLE=UNIT", help="Declare a unit: temperature=F. Repeatable."),
]
SampleSeconds = Annotated[
    int | None, Option("--sample-seconds", help="Duration of a sample. Default: inferred.")
]


def _create_context(with_weather: bool, stations_path: Path | None = None) -> FeedContext:
    from smogcast.application.factories import create_feed_context

    settings = load_settings(weather="open-meteo" if with_weather else None, stations=stations_path)
    if stations_path and not settings.weather:
        raise BadParameter("--stations only gives coordinates for the weather, so add --weather")
    return create_feed_context(settings, lifecycle.install_stop_handler())


def _parse_pairs(pairs: list[str] | None) -> dict[str, str]:
    if invalid := [pair for pair in pairs or () if "=" not in pair]:
        raise BadParameter(f"expected NAME=VALUE, got {invalid[0]!r}")
    return dict(pair.rsplit("=", 1) for pair in pairs or ())


def _parse_sampling(
    station_id: str | None, fields: list[str] | None, units: list[str] | None, seconds: int | None
) -> dict[str, Any]:
    """Return the `Sampling` settings that the options set."""
    values = {"station": station_id, "fields": _parse_pairs(fields), "units": _parse_pairs(units)}
    values = {name: value for name, value in values.items() if value not in (None, {})}
    return values if seconds is None else {**values, "sample_seconds": seconds}


def _create_network_config(
    source: str,
    station_ids: list[str] | None,
    location: str | None,
    radius_km: float | None,
    context: FeedContext,
) -> NetworkFeed | None:
    """Return the feed that the options select, or None if none is given."""
    from smogcast.application.geocoding import resolve_location
    from smogcast.application.ingest import create_feed_config
    from smogcast.runtime.settings.feeds import NetworkFeed

    if radius_km is not None and not location:
        raise BadParameter("--radius-km requires --near")
    if not (station_ids or location):
        return None
    point = resolve_location(location, context) if location else None
    values = {"stations": split_commas(station_ids), "near": point, "radius_km": radius_km}
    return create_feed_config(NetworkFeed, source=source, **values)


def ingest_network(
    invocation: Context,
    station_ids: SourceIds = None,
    location: NearLocation = None,
    radius_km: RadiusKm = None,
    with_weather: WithWeather = False,
    once: Once = False,
) -> None:
    from smogcast.application.ingest import ingest_feeds

    source, context = str(invocation.command.name), _create_context(with_weather)
    config = _create_network_config(source, station_ids, location, radius_km, context)
    ingest_feeds(context, source, config, once=once)


for _source, _provider in FEED_PROVIDERS.items():
    app.command(_source, help=_provider.help_text)(ingest_network)


@app.command("openaq-archive")
def ingest_openaq_archive(
    station_ids: SourceIds = None,
    location: NearLocation = None,
    radius_km: RadiusKm = None,
    start: Annotated[
        datetime | None,
        Option("--from", formats=["%Y-%m-%d"], help="The first day. Default: a year before --to."),
    ] = None,
    end: Annotated[
        datetime | None,
        Option("--to", formats=["%Y-%m-%d"], help="The last day. Default: four days ago."),
    ] = None,
    output_path: Annotated[
        Path, Option("--out", help="The .parquet or .csv file to write.")
    ] = Path("history.parquet"),
) -> None:
    """OpenAQ's history, as a file to backtest and train on. Only --near needs a key."""
    from smogcast.application.ingest import ingest_openaq_history

    context, period = _create_context(False), (start and start.date(), end and end.date())
    config = _create_network_config("openaq", station_ids, location, radius_km, context)
    with show_progress("Fetching days") as on_progress:
        rows = ingest_openaq_history(context, config, period, output_path, on_progress)
    print_table(rows)
    first, last = (date.fromisoformat(rows[0][key]) for key in ("from", "to"))
    origin = first + min(timedelta(days=30), (last - first) / 2)  # After one full input window.
    arguments = f"{shlex.quote(str(output_path))} --from {origin}T00:00Z --out backtest.parquet"
    echo(f"Wrote {output_path}. Next: smogcast backtest {arguments}")


@app.command("mqtt")
def ingest_mqtt(
    url: Annotated[str | None, Option("--url", help="mqtt[s]://user@host:port.")] = None,
    topics: Annotated[
        list[str] | None,
        Option("--topic", help="A filter whose first + is the station. Repeatable."),
    ] = None,
    station_id: SampleStation = None,
    fields: Fields = None,
    units: Units = None,
    sample_seconds: SampleSeconds = None,
    with_weather: WithWeather = False,
    stations_path: StationsPath = None,
) -> None:
    """Samples of your own sensors, from an MQTT broker."""
    from smogcast.application.ingest import create_feed_config, ingest_feeds
    from smogcast.runtime.settings.feeds import MqttFeed

    sampling, config = _parse_sampling(station_id, fields, units, sample_seconds), None
    if url or topics or sampling:
        config = create_feed_config(MqttFeed, source="mqtt", url=url, topics=topics, **sampling)
    ingest_feeds(_create_context(with_weather, stations_path), "mqtt", config)


@app.command("stdin")
def ingest_stdin(
    average: Annotated[bool, Option("--average", help="Average the samples of each hour.")] = False,
    station_id: SampleStation = None,
    fields: Fields = None,
    units: Units = None,
    sample_seconds: SampleSeconds = None,
    with_weather: WithWeather = False,
    stations_path: StationsPath = None,
) -> None:
    """JSON Lines on standard input."""
    from smogcast.application.ingest import create_feed_config, ingest_lines
    from smogcast.runtime.settings.feeds import Sampling

    if (values := _parse_sampling(station_id, fields, units, sample_seconds)) and not average:
        raise BadParameter("--station, --field, --unit and --sample-seconds require --average")
    sampling = create_feed_config(Sampling, **values) if average else None
    ingest_lines(_create_context(with_weather, stations_path), sys.stdin.fileno(), sampling)


@app.command("open-meteo")
def ingest_open_meteo(
    stations_path: StationsPath = None,
    once: Once = False,
    start: Annotated[
        datetime | None,
        Option("--from", formats=["%Y-%m-%d"], help="Fetch archived runs, from this day."),
    ] = None,
    end: Annotated[
        datetime | None, Option("--to", formats=["%Y-%m-%d"], help="The last day. Default: today.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("--out", help="Write a .parquet or .csv file for `train --weather`.")
    ] = None,
) -> None:
    """Weather forecasts for the stations file: current ones, or archived ones for training."""
    from smogcast.application.ingest import ingest_weather, ingest_weather_history

    if not start and (end or output_path):
        raise BadParameter("--to and --out require --from")
    if start and once:
        raise BadParameter("--once has no effect with --from, which always exits when it is done")
    context = _create_context(True, stations_path)
    if not start:
        ingest_weather(context, once=once)
        return
    with show_progress("Fetching runs") as on_progress:
        last_day = end.date() if end else None
        ingest_weather_history(context, start.date(), last_day, output_path, on_progress)


def initialize_directory(
    location: Annotated[
        str | None,
        Argument(help="A town, or latitude,longitude. Put `--` before a negative latitude."),
    ] = None,
    source: Annotated[
        str | None, Option("--source", help=f"Default: the first of {SOURCE_LIST} with stations.")
    ] = None,
    station_ids: SourceIds = None,
    stations_path: Annotated[
        Path | None,
        Option("--stations", exists=True, dir_okay=False, help="A CSV file of your own stations."),
    ] = None,
    radius_km: Annotated[
        float | None, Option("--radius-km", help="The radius around LOCATION. Default: 25.")
    ] = None,
    max_count: Annotated[
        int | None, Option("--most", min=1, help="Keep this many, nearest first. Default: 10.")
    ] = None,
) -> None:
    """Write smogcast.toml and stations.csv for a location, or for a list of stations."""
    from smogcast.application.initialization import initialize_from_file, initialize_from_network

    if sum(map(bool, (location, station_ids, stations_path))) != 1:
        raise BadParameter("give exactly one of a location, --station and --stations")
    if not location and (radius_km is not None or max_count):
        raise BadParameter("--radius-km and --most require a location")
    if stations_path and source:
        raise BadParameter("--source has no effect with --stations")
    if location and radius_km is None:
        radius_km = 25
    if station_ids and not source:
        raise BadParameter("--station requires --source")
    if source and source not in FEED_PROVIDERS:
        raise BadParameter(f"unknown source {source!r}; the sources are {SOURCE_LIST}")
    if stations_path:
        sites = initialize_from_file(stations_path)
        pollutants: Mapping[str, list[Pollutant]] = {}
    else:
        sources, station_ids = [source] if source else [*FEED_PROVIDERS], split_commas(station_ids)
        sites, pollutants = initialize_from_network(
            sources, location, station_ids, radius_km, max_count or 10
        )
    for station_id, site in sites.items():
        note = "  (no weather until it has coordinates)" if site.latitude is None else ""
        measured = f"  [{', '.join(names)}]" if (names := pollutants.get(station_id)) else ""
        echo(f"{station_id}  {site.name or ''}{measured}{note}".rstrip())
    echo(f"Wrote smogcast.toml{'' if stations_path else ' and stations.csv'}. Next: smogcast run")
