"""A loopback server that implements the APIs of the feeds' providers.

Its data is synthetic. `FakeProviderServer.faults` injects faults into the next responses.
"""

import csv
import gzip
import hashlib
import io
import json
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

HOUR, DAY = 3600, 86_400
API_KEY = "k3y-0f-the-us3r"
URL_SETTINGS = (
    "openaq_url", "airnow_url", "sensor_community_url", "sensor_community_archive_url",
    "open_meteo_url", "open_meteo_runs_url", "open_meteo_places_url",
    "openaq_archive_url", "purpleair_url",
)  # fmt: skip
AIRNOW_COLUMNS = [
    "AQSID",
    "SiteName",
    "Latitude",
    "Longitude",
    "ValidDate",
    "ValidTime",
    "PM25_AQI",
]
AIRNOW_COLUMNS += [
    f"{name}{end}"
    for name in ("PM25", "OZONE", "NO2", "CO", "SO2", "PM10")
    for end in ("", "_Unit")
]


def format_timestamp(seconds, time_format="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.fromtimestamp(seconds, UTC).strftime(time_format)


def parse_timestamp(text):
    time = datetime.fromisoformat(text)
    return int(time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def get_model_temperature(time):
    return time // HOUR % 24


class RecordedRequest(NamedTuple):
    time: float
    path: str
    query: dict
    status: int


class FakeProviderServer:
    def __init__(self, get_time):
        self.get_time, self.requests = get_time, []
        self.faults = []
        """(path fragment, fault): (status, headers), `empty`, `truncated` or `disconnect`."""
        self.failing_paths = {}
        """Maps a path fragment to the status of every request that contains it."""
        self.locations, self.sensors, self.page_limit, self.openaq_headers = {}, {}, 1000, {}
        self.airnow_files, self.community_sensors, self.missing_runs = {}, {}, set()
        self.archive_until, self.towns = 0, []
        self.flags, self.openaq_files, self.purpleair_sensors = [], {}, {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def get_requests(self, path_fragment):
        return [request for request in self.requests if path_fragment in request.path]

    def get_response(self, path, query, headers):
        """Return the status, the body and additional headers."""
        if path.startswith("/v3/"):
            if headers["X-API-Key"] != API_KEY:
                return 401, {"detail": f"Invalid credentials: {headers['X-API-Key']}"}, {}
            return *self._get_openaq_page(path, query), self.openaq_headers
        if path.startswith("/records/"):
            content = self.openaq_files.get(path)
            return (200, content, {}) if content else (404, b"<Code>NoSuchKey</Code>", {})
        if path.startswith("/v1/sensors"):
            if headers["X-API-Key"] != API_KEY:
                return 403, {"error": "ApiKeyInvalidError"}, {}
            return 200, self._get_purpleair_table(path, query), {}
        if match := re.fullmatch(r"/airnow/(\d{4})/(\1\d{4})/HourlyAQObs_(\2\d\d)\.dat", path):
            return self._get_airnow_file(match[3], headers)
        if path.startswith("/airrohr/v1/"):
            return 200, self.list_recent_measurements(path), {}
        if match := re.fullmatch(r"(/\d{4})?/([\d-]+)/\2_sds011_sensor_(\d+)\.csv(\.gz)?", path):
            return *self._get_archive_file(*match.groups()), {}
        if path == "/v1/forecast":
            return *self._get_weather(query), {}
        if path == "/v1/search":
            towns = self._search_towns(query["name"])
            return 200, {"generationtime_ms": 0.5} | ({"results": towns} if towns else {}), {}
        return 404, b"", {}

    def _search_towns(self, text):
        """Only the first qualifier counts, and a state's abbreviation precedes a country code."""
        name, qualifier = [*map(str.strip, text.casefold().split(",")), ""][:2]
        is_state = any(town.get("state", "").casefold() == qualifier for town in self.towns)
        keys = ["state"] if is_state else ["admin1", "country", "country_code"]
        return [
            {key: value for key, value in town.items() if key != "state"}
            for town in self.towns
            if town["name"].casefold() == name
            and (not qualifier or qualifier in [town.get(key, "").casefold() for key in keys])
        ]

    def add_purpleair_sensor(self, index, get_values, coordinates=(37.8, -122.3), is_indoor=False):
        """`get_values(start)` returns channels A and B and the humidity of 10 minutes, or None."""
        fields = {"sensor_index": index, "name": f"Porch {index}", "location_type": int(is_indoor)}
        fields |= dict(zip(("latitude", "longitude"), coordinates, strict=True))
        self.purpleair_sensors[index] = fields, get_values

    def _get_purpleair_table(self, path, query):
        if match := re.fullmatch(r"/v1/sensors/(\d+)/history", path):
            key, get_values = "time_stamp", self.purpleair_sensors[int(match[1])][1]
            start, end = int(query["start_timestamp"]), int(query["end_timestamp"])
            names = (key, "pm2.5_atm_a", "pm2.5_atm_b", "humidity")
            rows = [
                dict(zip(names, (time, *values), strict=True))
                for time in reversed(range(start, end, 60 * int(query["average"])))
                if (values := get_values(time))
            ]
        else:
            key, rows = "sensor_index", [fields for fields, _ in self.purpleair_sensors.values()]
            rows = [row for row in rows if row["location_type"] == int(query["location_type"])]
            if "show_only" in query:
                rows = [row for row in rows if str(row[key]) in query["show_only"].split(",")]
            else:
                north, west, south, east = (
                    float(query[name]) for name in ("nwlat", "nwlng", "selat", "selng")
                )
                rows = [row for row in rows if south <= row["latitude"] <= north]
                rows = [row for row in rows if west <= row["longitude"] <= east]
        fields = [key, *sorted(query["fields"].split(","))]  # Not in the requested order.
        return {"fields": fields, "data": [[row[name] for name in fields] for row in rows]}

    def add_flag(self, start, end, level="ERROR", type_id=3, sensor_ids=()):
        """Flag a period of every OpenAQ location, or only of `sensor_ids`."""
        self.flags.append(
            {
                "flagType": {"id": type_id, "level": level},
                "datetimeFrom": {"utc": format_timestamp(start)},
                "datetimeTo": {"utc": format_timestamp(end)},
                "sensorIds": list(sensor_ids),
            }
        )

    def _has_flags(self, sensor, end):
        return any(
            flag["datetimeFrom"]["utc"] <= format_timestamp(end)
            and flag["datetimeTo"]["utc"] >= format_timestamp(end - HOUR)
            and flag["sensorIds"] in ([], [sensor])
            for flag in self.flags
        )

    def add_location(
        self, number, sensors, coordinates=(52.52, 13.41), last_time=None, timezone="Europe/Berlin"
    ):
        """`sensors` lists each sensor's (parameter, unit, values by hour end)."""
        sensor_rows = []
        for parameter, unit, hours in sensors:
            self.sensors[sensor := 100 * number + len(sensor_rows)] = hours
            sensor_rows.append({"id": sensor, "parameter": {"name": parameter, "units": unit}})
        self.locations[number] = {
            "id": number,
            "name": f"Site {number}",
            "timezone": timezone,
            "coordinates": dict(zip(("latitude", "longitude"), coordinates, strict=True)),
            "datetimeLast": {"utc": format_timestamp(last_time or self.get_time())},
            "sensors": sensor_rows,
        }

    def _get_openaq_page(self, path, query):
        limit, page = int(query.get("limit", 100)), int(query.get("page", 1))
        if limit > 1000 or int(query.get("radius", 1)) > 25_000:
            return 422, {"detail": "out of range"}
        kind, number = [*path.split("/")[2:], None][:2]
        if path.endswith("/flags"):  # This route ignores `limit` and `page`.
            return 200, {"meta": {"limit": min(limit, self.page_limit)}, "results": self.flags}
        if kind == "sensors":
            first, last = (parse_timestamp(query[end]) for end in ("datetime_from", "datetime_to"))
            hours = sorted(self.sensors[int(number)].items())
            rows = [
                _format_openaq_hour(end, mean, self._has_flags(int(number), end))
                for end, mean in hours
                if first < end <= last
            ]
        elif number is None:
            latitude = float(query["coordinates"].split(",")[0])
            radius_degrees = int(query["radius"]) / 111_000
            rows = [*self.locations.values()]
            rows = [
                row
                for row in rows
                if abs(row["coordinates"]["latitude"] - latitude) < radius_degrees
            ]
        elif not (
            rows := [
                row for location_id, row in self.locations.items() if location_id == int(number)
            ]
        ):
            return 404, {"detail": "Location not found"}
        limit = min(limit, self.page_limit)
        rows = rows[(page - 1) * limit : page * limit]
        total = f">{limit}" if len(rows) == limit else len(rows)
        return 200, {"meta": {"page": page, "limit": limit, "found": total}, "results": rows}

    def _get_airnow_file(self, name, headers):
        start_time = int(datetime.strptime(f"{name}Z", "%Y%m%d%H%z").timestamp())
        if start_time not in self.airnow_files:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>", {}
        text = io.StringIO()
        file = csv.DictWriter(text, AIRNOW_COLUMNS, quoting=csv.QUOTE_ALL)
        file.writeheader()
        time_fields = {
            "ValidDate": format_timestamp(start_time, "%m/%d/%Y"),
            "ValidTime": format_timestamp(start_time, "%H:%M"),
        }
        file.writerows(row | time_fields for row in self.airnow_files[start_time])
        body = text.getvalue().encode()
        etag = f'"{hashlib.md5(body).hexdigest()}"'
        return (304, b"", {}) if headers["If-None-Match"] == etag else (200, body, {"ETag": etag})

    def add_sensor(self, number, pm25, coordinates=(48.772, 9.18), indoor=0):
        """`pm25(time)` returns a value or None, and is sampled every 145 seconds."""
        self.community_sensors[number] = pm25, coordinates, indoor

    def _list_samples(self, number, first, last):
        times = range(first + -first % 145, last, 145)
        return [
            (time, value) for time in times if (value := self.community_sensors[number][0](time))
        ]

    def list_recent_measurements(self, path):
        now, sensor_match = int(self.get_time()), re.search(r"/sensor/(\d+)/$", path)
        return [
            {
                "timestamp": format_timestamp(time, "%Y-%m-%d %H:%M:%S"),
                "location": {
                    "latitude": str(coordinates[0]),
                    "longitude": str(coordinates[1]),
                    "indoor": indoor,
                },
                "sensor": {"id": number, "sensor_type": {"name": "SDS011"}},
                "sensordatavalues": [
                    {"value": f"{2 * value:.2f}", "value_type": "P1"},
                    {"value": f"{value:.2f}", "value_type": "P2"},
                ],
            }
            for number, (_, coordinates, indoor) in self.community_sensors.items()
            if not sensor_match or int(sensor_match[1]) == number
            for time, value in self._list_samples(number, now - 300, now)
        ]

    def _get_archive_file(self, year_directory, date, number, gzip_suffix):
        day, is_previous_year = (
            parse_timestamp(date),
            date[:4] != format_timestamp(self.get_time(), "%Y"),
        )
        samples = (
            self._list_samples(int(number), day, day + DAY) if day < self.archive_until else []
        )
        if not samples or not bool(year_directory) == bool(gzip_suffix) == is_previous_year:
            return 404, b""
        lines = [
            "sensor_id;sensor_type;location;lat;lon;timestamp;P1;durP1;ratioP1;P2;durP2;ratioP2"
        ]
        for time, value in samples:
            timestamp = format_timestamp(time)[:-1]
            lines.append(f"{number};SDS011;1;48.772;9.18;{timestamp};{2 * value};;;{value};;")
        body = "\n".join([*lines, ""]).encode()
        return 200, gzip.compress(body) if gzip_suffix else body

    def _get_weather(self, query):
        if "run" in query and query["run"] in self.missing_runs:
            return 400, {"error": True, "reason": "The requested model run is not available. Model"}
        midnight = int(self.get_time()) // DAY * DAY
        first = parse_timestamp(query["run"]) if "run" in query else midnight
        last = first + int(query.get("forecast_days", 7)) * DAY
        times = range(first - int(query.get("past_days", 0)) * DAY, last, HOUR)
        points = []
        for latitude in map(float, query["latitude"].split(",")):
            series = {
                "temperature_2m": [get_model_temperature(time) for time in times],
                "surface_pressure": [950 + latitude] * len(times),
                "dew_point_2m": [-2.5] * len(times),
                "precipitation": [None if "run" in query else 0] + [0] * (len(times) - 1),
                "wind_speed_10m": [5 if query.get("wind_speed_unit") == "ms" else 18] * len(times),
                "wind_direction_10m": [270] * len(times),
            }
            hourly = {name: series[name] for name in query["hourly"].split(",")}
            is_unix_time = query.get("timeformat") == "unixtime"
            hourly["time"] = [
                time if is_unix_time else format_timestamp(time)[:16] for time in times
            ]
            points.append({"latitude": latitude, "utc_offset_seconds": 0, "hourly": hourly})
        return 200, points if len(points) > 1 else points[0]


def _format_openaq_hour(end, mean, has_flags):
    mean = mean if isinstance(mean, dict) else {"value": mean}
    return {
        "value": mean["value"],
        "flagInfo": {"hasFlags": mean.get("flagged", has_flags)},
        "summary": {"max": mean.get("max", mean["value"])},
        "period": {
            "datetimeFrom": {"utc": format_timestamp(end - HOUR)},
            "datetimeTo": {"utc": format_timestamp(end)},
        },
        "coverage": {
            "percentComplete": mean.get("percent", 100.0),
            "percentCoverage": mean.get("coverage", 100.0),
            "observedCount": mean.get("count", 1),
        },
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, url = self.server.provider, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        status, body, headers = provider.get_response(url.path, query, self.headers)
        fault = next(
            (
                (code, {})
                for fragment, code in provider.failing_paths.items()
                if fragment in url.path
            ),
            None,
        )
        if provider.faults and provider.faults[0][0] in url.path:
            fault = provider.faults.pop(0)[1]
        if isinstance(fault, tuple):
            (status, headers), body = fault, {"reason": f"Sorry, apikey={query.get('apikey')}"}
        if not isinstance(body, bytes):
            headers, body = (
                headers | {"Content-Type": "application/json"},
                json.dumps(body).encode(),
            )
        truncated_body = body[: len(body) - 9]
        body = b"" if fault == "empty" else truncated_body if fault == "truncated" else body
        provider.requests.append(RecordedRequest(provider.get_time(), url.path, query, status))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(truncated_body if fault == "disconnect" else body)

    def log_message(self, *arguments):
        pass
