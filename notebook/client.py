"""A client of a running daemon's HTTP API, which returns DataFrames."""

from collections.abc import Mapping
from itertools import batched
from typing import Any, Final, Self

import httpx
import pandas as pd

from smogcast.archive.skill_scores import SkillGrouping
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.variables import VARIABLES, Pollutant
from smogcast.forecasting.inference.dataframes import create_forecast_table
from smogcast.notebook import arguments
from smogcast.notebook.arguments import Readings, Time
from smogcast.producers.serialization import encode_readings

DEFAULT_URL: Final = "http://127.0.0.1:8725"
PAGE_SIZE: Final = 500
SEND_BATCH_SIZE: Final = 5000
"""Within the API's limits on the events and the bytes of one request."""


class ApiError(SmogcastError):
    """A request failed. `status_code` is the HTTP status, or None if there was no response."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code


def _format_period(start: Time | None, end: Time | None) -> dict[str, str]:
    period = {}
    for parameter, name, value in ("from", "start", start), ("to", "end", end):
        if value is not None:
            if (time := arguments.parse_time(name, value)).tzinfo is None:
                raise ConfigurationError(f"{name}={value!r} needs a UTC offset, such as Z.")
            period[parameter] = time.isoformat()
    return period


class Client:
    """Reads from and writes to the daemon at `url`. Every method may raise ApiError.

    `token` is the daemon's `token` setting. Use the client in a `with` block, or call `close`.
    """

    def __init__(
        self, url: str = DEFAULT_URL, *, token: str | None = None, timeout_seconds: float = 60
    ) -> None:
        self._http = httpx.Client(
            base_url=f"{url.rstrip('/')}/api/v1/",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout_seconds,
            # A proxy from the environment cannot reach this host's loopback address.
            trust_env=httpx.URL(url).host not in ("127.0.0.1", "::1", "localhost"),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _request(self, method: str, path: str, **options: Any) -> Any:
        description = f"{method} {self._http.base_url.copy_with(userinfo=b'').join(path)}"
        try:
            response = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise ApiError(f"{description} failed: {error}. Is `smogcast run` running?") from None
        status_code = response.status_code
        try:
            body = response.json()
        except ValueError:
            raise ApiError(
                f"{description} returned {status_code} without JSON.", status_code
            ) from None
        if not response.is_success:
            detail = body.get("detail") if isinstance(body, dict) else body
            raise ApiError(f"{description} returned {status_code}: {detail}", status_code)
        return body

    def get_json(self, path: str, **parameters: Any) -> Any:
        """Return the response of any GET route under /api/v1. A parameter of None is omitted."""
        query = {name: value for name, value in parameters.items() if value is not None}
        return self._request("GET", path.lstrip("/"), params=query)

    def _list_items(self, path: str, parameters: Mapping[str, Any]) -> list[Any]:
        page = self.get_json(path, limit=PAGE_SIZE, **parameters)
        items: list[Any] = page["items"]
        while page["next"]:
            # Only the query is used, so that a reverse proxy's path prefix is kept.
            page = self._request("GET", path, params=httpx.URL(page["next"]).params)
            items += page["items"]
        return items

    def list_stations(self, *, index: str | None = None) -> pd.DataFrame:
        """Return a row per station, with its `status`, its latest `origin` and its ratings."""
        return pd.json_normalize(self._list_items("stations", {"order": "name", "index": index}))

    def get_forecast(self, station: str, *, pollutant: Pollutant = "pm25") -> pd.DataFrame:
        """Return the station's latest forecast, in the form of the result of `forecast`."""
        event = self.get_json("forecasts/latest", station=station, pollutant=pollutant)
        return arguments.tabulate_forecasts([event])

    def list_forecasts(
        self,
        station: str,
        start: Time | None = None,
        end: Time | None = None,
        *,
        pollutant: Pollutant = "pm25",
    ) -> pd.DataFrame:
        """Return the hours of the archived forecasts with origins from `start` to `end`.

        Times need a UTC offset. The default is the last 7 days, and the limit 366.
        """
        parameters = {"station": station, "pollutant": pollutant, **_format_period(start, end)}
        return create_forecast_table(self._list_items("forecasts", parameters))

    def list_readings(
        self, station: str, start: Time | None = None, end: Time | None = None
    ) -> pd.DataFrame:
        """Return the archived readings of a period as for `list_forecasts`, with times in UTC."""
        items = self._list_items("readings", {"station": station, **_format_period(start, end)})
        rows = [item | item["values"] for item in items]
        table = pd.DataFrame(rows, columns=["station", "time", *VARIABLES])
        table["time"] = pd.to_datetime(table["time"], utc=True)
        return table.astype(dict.fromkeys(VARIABLES, "float32"))

    def list_alerts(self, station: str | None = None, *, history: bool = False) -> pd.DataFrame:
        """Return the open alerts or, with `history`, the recent messages of every status."""
        return pd.json_normalize(
            self._list_items("alerts", {"station": station, "history": history})
        )

    def get_skill(
        self,
        by: SkillGrouping = "model",
        *,
        days: int | None = None,
        station: str | None = None,
        pollutant: Pollutant = "pm25",
    ) -> pd.DataFrame:
        """Return the scores of the published forecasts and of persistence, as `smogcast skill`."""
        parameters = {"by": by, "days": days, "station": station, "pollutant": pollutant}
        return pd.DataFrame(self._list_items("skill", parameters)).rename(columns={"group": by})

    def send_readings(
        self,
        readings: Readings,
        *,
        backfill: bool = False,
        timezone: str | None = None,
        station: str | None = None,
        layout: str | None = None,
    ) -> int:
        """Publish the rows of `read_readings`, oldest first, and return their count.

        With `backfill`, they cause no forecasts or alerts. After an ApiError, resending is safe.
        """
        table = arguments.create_inputs(readings, layout, timezone, station).read_readings()
        headers = {"Content-Type": "application/x-ndjson"}
        for events in batched(
            encode_readings(table, backfill=backfill), SEND_BATCH_SIZE, strict=False
        ):
            self._request("POST", "readings", content=b"\n".join(events), headers=headers)
        return len(table)
