"""Lists the names that users' programs depend on, one `KIND NAME` on each line.

After a release, add its names to the snapshot:

    PYTHONPATH=tests python -m helpers.public_names > tests/compatibility/public_names.txt
"""

import csv
import inspect
import json
import tempfile
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
import typer
from prometheus_client.parser import text_string_to_metric_families

from helpers.commands import invoke_cli, parse_json_lines
from helpers.polling import wait_until
from helpers.releases import Installation, get_json, post_events
from helpers.synthetic_data import format_hour, generate_readings
from smogcast import notebook
from smogcast.application.roles import ROLES
from smogcast.cli.main import app
from smogcast.forecasting.networks.registry import NETWORKS
from smogcast.runtime.settings import Settings

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs/schemas"
TIMEOUT_SECONDS = 180


def list_command_names(command, path):
    yield f"command {path}"
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-"):
                yield f"flag {path} {flag}"
                for choice in get_args(parameter.type_descriptor.annotation):
                    if isinstance(choice, str):
                        yield f"flag {path} {flag}={choice}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_names(subcommand, f"{path} {name}")


def list_schema_paths(schema, root, path=""):
    """Yield each field's dotted path and each enum value. Class names are not public."""
    if reference := schema.get("$ref"):
        target = root
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from list_schema_paths(target, root, path)
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from list_schema_paths(field, root, f"{path}.{name}")
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={value}"
    children = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    for child in (*children, schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from list_schema_paths(child, root, path)


def list_static_names():
    yield from list_command_names(typer.main.get_command(app), "smogcast")
    yield from (f"role {role}" for role in ROLES)
    yield from (f"network {network}" for network in NETWORKS)
    settings_schema = Settings.model_json_schema()
    for path in list_schema_paths(settings_schema, settings_schema):
        yield f"setting {path.removeprefix('.')}"
    for schema_path in SCHEMA_DIRECTORY.glob("*.json"):
        schema = json.loads(schema_path.read_text())
        yield from (f"event {path}" for path in list_schema_paths(schema, schema, schema_path.stem))
    yield from (f"python notebook.{name}" for name in notebook.__all__)
    for name in inspect.signature(notebook.forecast).parameters:
        yield f"python notebook.forecast({name})"


def list_api_names(client):
    specification = client.get("/openapi.json").json()
    for path, operations in specification["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield f"operation {route} {operation['operationId']}"
            for parameter in operation.get("parameters", ()):
                name = f"parameter {route} {parameter['name']}"
                yield name
                yield from list_schema_paths(parameter["schema"], specification, name)
            content = operation["responses"].get("200", {}).get("content", {})
            schema = content.get("application/json", {}).get("schema", {})
            yield from list_schema_paths(schema, specification, f"response {route} ")
            if "text/csv" in content:
                has_station = any(item["name"] == "station" for item in operation["parameters"])
                query = {"station": "a"} if has_station else {}
                table = client.get(path, params={"format": "csv", **query})
                columns = next(csv.reader(table.raise_for_status().iter_lines()))
                yield from (f"column {route} {column}" for column in columns)


def list_metric_names(client):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            yield f"metric {sample.name}"
            yield from (f"metric {sample.name} {label}" for label in sample.labels)


def list_file_columns(readings_path, archive_directory):
    for command, *options in (("forecast",), ("backtest", "--from", format_hour(30))):
        output_path = readings_path.with_name(f"{command}.csv")
        invoke_cli(command, readings_path, "--out", output_path, *options)
        header = output_path.read_text().splitlines()[0]
        yield from (f"column smogcast {command} {column}" for column in header.split(","))
    for table_path in archive_directory.glob("[a-z]*/*.parquet"):
        for column in pq.read_schema(table_path).names:
            yield f"column archive {table_path.parent.name} {column}"


def list_public_names(directory):
    """Run a daemon in `directory` until every table and metric has data, and list the names."""
    table = generate_readings(("a",), hour_count=90)
    table["pm25"] *= 4
    table.to_csv(readings_path := directory / "readings.csv", index=False)
    events = json.loads(table.to_json(orient="records", date_format="iso"))
    weather = {
        "type": "weather",
        "station": "a",
        "issued_at": format_hour(0),
        "time": [format_hour(1)],
        "rain": [0],
    }
    rejected = {"station": "a", "time": format_hour(1), "no2": -999}
    installation = Installation({"home": directory / "home"})
    with installation.run_daemon() as client:
        post_events(client, [weather, *events, rejected])
        for path in ("skill", "alerts", "rejected"):
            wait_until(lambda: get_json(client, path)["total"], TIMEOUT_SECONDS)  # noqa: B023
        for counter in ("forecasts", "alerts", "rejected"):
            wait_until(lambda: f"\nsmogcast_{counter}_total" in client.get("/metrics").text)  # noqa: B023
        names = {*list_static_names(), *list_api_names(client), *list_metric_names(client)}
        for command in ("skill", "rejected", "models list", "models history"):
            rows = parse_json_lines(installation.run_command(*command.split(), "--json"))
            names |= {f"column smogcast {command} {column}" for column in rows[0]}
    return names | {*list_file_columns(readings_path, directory / "home/archive")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        print(*sorted(list_public_names(Path(scratch_directory))), sep="\n")
