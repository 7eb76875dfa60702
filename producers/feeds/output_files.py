"""The files to which `ingest --out` writes downloaded history."""

from pathlib import Path

import pandas as pd

from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.filesystem import write_atomically


def validate_output_path(path: Path) -> None:
    """Raise ConfigurationError, before any download, if `write_table` cannot write `path`."""
    if path.suffix.lower() not in (".parquet", ".csv") or not path.parent.is_dir() or path.is_dir():
        requirement = "must be a .parquet or .csv file in an existing directory"
        raise ConfigurationError(f"--out {path} {requirement}.")


def write_table(path: Path, table: pd.DataFrame) -> None:
    is_csv = path.suffix.lower() == ".csv"
    content = table.to_csv(index=False).encode() if is_csv else table.to_parquet(index=False)
    write_atomically(path, content)
