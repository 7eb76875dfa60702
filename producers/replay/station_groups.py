"""Regroups the samples of any number of files by station, through temporary files."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

import numpy as np
import pyarrow as pa

from smogcast.producers.reader.samples import Samples

MAX_GROUP_SAMPLES: Final = 250_000
"""A station with more samples is a group of its own."""
_ARRAY_NAMES: Final = ("end_times", "durations", "hour_offsets")


def group_samples_by_station(batches: Iterable[Samples], directory: Path) -> Iterator[Samples]:
    """Yield all the samples of some stations at a time. A station's samples keep their order."""
    sample_counts, paths = Counter[str](), list[Path]()
    for samples in filter(len, batches):
        paths.append(directory / f"samples-{len(paths)}")
        _write_samples(samples, paths[-1])
        counts = np.bincount(samples.station_codes).tolist()
        sample_counts.update(dict(zip(samples.station_ids, counts, strict=False)))
        del samples  # Before the next file is parsed.
    for first_id, last_id in _split_stations(+sample_counts):
        parts = (_read_samples(path, first_id, last_id) for path in paths)
        yield Samples.concatenate_batches(list(filter(len, parts)))
    for path in paths:
        path.unlink()


def _split_stations(sample_counts: Counter[str]) -> list[tuple[str, str]]:
    """Return the first and last id of each group."""
    ranges, group_size = list[tuple[str, str]](), 0
    for station_id, count in sorted(sample_counts.items()):
        if ranges and group_size + count <= MAX_GROUP_SAMPLES:
            ranges[-1], group_size = (ranges[-1][0], station_id), group_size + count
        else:
            ranges.append((station_id, station_id))
            group_size = count
    return ranges


def _write_samples(samples: Samples, path: Path) -> None:
    """Write an Arrow file that is sorted by station id."""
    ranks = np.unique(np.array(samples.station_ids, object), return_inverse=True)[1]
    ordered = samples[np.argsort(ranks[samples.station_codes], kind="stable")]
    columns = {"station": pa.array(samples.station_ids).take(ordered.station_codes)}
    columns |= {name: getattr(ordered, name) for name in _ARRAY_NAMES} | ordered.values
    rows = pa.record_batch(columns)
    with pa.ipc.new_file(str(path), rows.schema) as writer:
        writer.write_batch(rows)


def _read_samples(path: Path, first_id: str, last_id: str) -> Samples:
    with pa.memory_map(str(path)) as file:
        rows = pa.ipc.open_file(file).get_batch(0)
        start = bisect_left(rows["station"], first_id, key=str)
        rows = rows.slice(start, bisect_right(rows["station"], last_id, key=str) - start)
        stations = rows["station"].dictionary_encode()
        # The copies outlive the mapping.
        arrays = {name: rows[name].to_numpy().copy() for name in rows.column_names[1:]}
        codes = stations.indices.to_numpy().astype(np.int64)
        end_times, durations, hour_offsets = map(arrays.pop, _ARRAY_NAMES)
        station_ids = stations.dictionary.to_pylist()
    return Samples(station_ids, codes, end_times, durations, hour_offsets, arrays)
