"""OpenAQ's open archive: one file of raw samples per location and local day. It needs no key."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Final

import pandas as pd

from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, FeedStoppedError, PermanentFeedError
from smogcast.producers.feeds.http_client import HttpResponse, decompress_body
from smogcast.runtime.filesystem import write_atomically

RATE_LIMITS: Final = {1: 50}
"""Self-imposed."""
THREAD_COUNT: Final = 8
MAX_FAILURES: Final = 10
PUBLICATION_DELAY: Final = timedelta(days=4)
"""From a day to its file, which is written 72 hours after the day ends."""
RECHECK_PERIOD: Final = timedelta(days=30)
"""An absent file of a more recent day may still appear, so its absence is not cached."""
COLUMNS: Final = ("sensors_id", "location", "datetime", "lat", "lon", "parameter", "units", "value")


class OpenAqArchive:
    """Downloads day files to the cache directory, where an empty file records an absent one."""

    def __init__(self, context: FeedContext) -> None:
        url, self._clock = context.settings.openaq_archive_url, context.clock
        self._client = context.get_http_client("OpenAQ's archive", url, RATE_LIMITS)
        url_hash = hashlib.sha256(url.get_secret_value().encode()).hexdigest()[:8]
        self._directory = context.settings.cache / "openaq-archive" / url_hash
        self._today = datetime.fromtimestamp(context.clock.get_time(), UTC).date()
        self.newest_day = self._today - PUBLICATION_DELAY

    def download_files(
        self,
        location_ids: Sequence[str],
        days: Sequence[date],
        on_progress: Callable[[int, int], None],
    ) -> list[FeedError]:
        """Download the files that are not cached, and return the errors of those that failed.

        Raises FeedError at `MAX_FAILURES` errors, and FeedStoppedError on shutdown.
        `on_progress` receives the completed and the total number of files.
        """
        files = [(location_id, day) for location_id in location_ids for day in days]
        failures: list[FeedError] = []
        executor = ThreadPoolExecutor(THREAD_COUNT)
        try:
            results = executor.map(self._download_file, files, buffersize=2 * THREAD_COUNT)
            for completed_count, error in enumerate(results, 1):
                failures += [error] if error else []
                if len(failures) >= MAX_FAILURES:
                    raise failures[0]
                on_progress(completed_count, len(files))
        finally:
            executor.shutdown(cancel_futures=True)
        return failures

    def read_samples(self, location_id: str, days: Sequence[date]) -> pd.DataFrame | None:
        """Return `COLUMNS` of the cached files, or None without rows. Raises ValueError."""
        rows_by_header: dict[bytes, list[bytes]] = defaultdict(list)
        for path in (self._get_cache_path(location_id, day) for day in days):
            if path.exists() and (content := path.read_bytes()):
                header, _, rows = decompress_body(content).partition(b"\n")
                rows_by_header[header].append(rows)
        # One call per header, instead of per file, is about ten times faster.
        tables = [
            pd.read_csv(io.BytesIO(b"\n".join([header, *rows])), usecols=COLUMNS, dtype="category")
            for header, rows in rows_by_header.items()
        ]
        return pd.concat(tables, ignore_index=True) if any(map(len, tables)) else None

    def _get_cache_path(self, location_id: str, day: date) -> Path:
        return self._directory / location_id / f"location-{location_id}-{day:%Y%m%d}.csv.gz"

    def _download_file(self, file: tuple[str, date]) -> FeedError | None:
        location_id, day = file
        if self._clock.stop_event.is_set():
            raise FeedStoppedError
        if (path := self._get_cache_path(location_id, day)).exists():
            return None
        prefix = f"/records/csv.gz/locationid={location_id}/year={day:%Y}/month={day:%m}"
        try:
            content = self._client.fetch(f"{prefix}/{path.name}", _validate_day_file)
        except FeedError as error:
            if not isinstance(error, PermanentFeedError) or error.status != 404:
                return FeedError(f"{path.name}: {error}")
            content = b""
        if content or day < self._today - RECHECK_PERIOD:
            write_atomically(path, content)
        return None


def _validate_day_file(response: HttpResponse) -> bytes:
    header = decompress_body(response.body).partition(b"\n")[0].decode("utf-8-sig")
    if missing := set(COLUMNS).difference(header.replace('"', "").strip().split(",")):
        raise ValueError(f"the header lacks the columns {sorted(missing)}")
    return response.body
