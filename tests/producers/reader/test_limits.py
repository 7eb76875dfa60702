"""Oversized input is refused by a process whose memory and CPU time are capped."""

import gzip
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

CAPPED_READER = """
import json, resource, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from smogcast.domain.errors import SmogcastError
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.loader import read_readings

results = {}
for path in sorted(Path(sys.argv[1]).iterdir()):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
    started_at = time.process_time()
    try:
        outcome = f"{len(read_readings([path], report=ImportReport()))} readings"
    except SmogcastError as error:
        outcome = str(error)
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    results[path.name] = outcome, time.process_time() - started_at, peak_kib >> 10
print(json.dumps(results))
"""
HEADER, ROW = b"station,time,pm25\n", b"s,2023-05-20T06:00Z,5\n"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="measures memory in /proc")


def create_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_parquet(row_count, station):
    indices = np.zeros(row_count, np.int8)
    texts = {"station": station, "time": "2023-05-20T06:00Z", "pm25": "5"}
    columns = {name: pa.DictionaryArray.from_arrays(indices, [t]) for name, t in texts.items()}
    parquet.write_table(pa.table(columns), buffer := io.BytesIO(), store_schema=False)
    return buffer.getvalue()


def create_workbook(stray_cell):
    book = openpyxl.Workbook()
    book.active.append(["station", "time", "pm25"])
    book.active.append(["s", "2023-05-20T06:00Z", 5])
    book.active[stray_cell] = "note"
    book.active["XFD9"].number_format = "0.0"  # A style without a value does not count.
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def create_shared_string_workbook():
    rows = "".join(f'<row><c r="A{i}" t="s"><v>0</v></c></row>' for i in range(1, 50_000))
    return create_zip(
        {
            "xl/sharedStrings.xml": f"<sst><si><t>{'x' * 100_000}</t></si></sst>",
            "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
        }
    )


def create_repeated_ods():
    cell = '<table:table-cell table:number-columns-repeated="1000" office:value="1"/>'
    row = f'<table:table-row table:number-rows-repeated="90000">{cell}</table:table-row>'
    return create_zip({"content.xml": f"<table:table>{row}</table:table>"})


def create_json_lines(row_count):
    return "".join(
        f'{{"time":"2023-05-20T06:00Z","key{i}":1}}\n' for i in range(row_count)
    ).encode()


# By file name: (a function that returns the content, the expected outcome)
FILES = {
    "repeated.zip": (lambda: create_zip({"a.csv": HEADER + b"\n" * 80_000_000}), "limit of 32 MiB"),
    "repeated.csv.gz": (lambda: gzip.compress(HEADER + ROW * 2_000_000), "limit of 32 MiB"),
    "nested.zip": (
        lambda: create_zip({"a.zip": create_zip({"a.csv": HEADER + b"\n" * 30_000_000})}),
        "rows of 3 columns exceed the limit",
    ),
    "rows.parquet": (lambda: create_parquet(5_000_000, "s"), "limit of 2,000,000 rows"),
    "texts.parquet": (lambda: create_parquet(100_000, "s" * 100_000), "limit of 32 MiB"),
    "keys.jsonl": (lambda: create_json_lines(40_000), "columns exceed the limit"),
    "far.xlsx": (lambda: create_workbook("XFD1048576"), "row 1,048,576 and column 16,384"),
    "near.xlsx": (lambda: create_workbook("H5000"), "1 readings"),
    "texts.xlsx": (create_shared_string_workbook, "its content exceeds the limit"),
    "repeated.ods": (create_repeated_ods, "row 90,000 and column 1,000"),
    "line.csv": (lambda: HEADER + b"x" * 50_000_000, "row 2 exceeds the limit"),
    "columns.csv": (lambda: b"time" + b",pm25" * 99_999 + b"\n", "100,000 columns, over the limit"),
    "empty.csv": (lambda: HEADER[:-1] + b",x" * 5000 + b"\n" * 500_000, "columns exceed the limit"),
    "large.csv": (lambda: HEADER + ROW * 1_000_000, "1 readings"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, (create_content, _) in FILES.items():
        Path(directory, name).write_bytes(create_content())
    command = [sys.executable, "-c", CAPPED_READER, directory]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", FILES)
def test_file_is_read_or_refused_within_caps(name, results):
    outcome, cpu_seconds, peak_mib = results[name]
    assert FILES[name][1] in outcome
    assert cpu_seconds < 10
    assert peak_mib < 1000
