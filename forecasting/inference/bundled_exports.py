"""Rebuild the LiteRT exports that ship with smogcast, after a change to a graph's source code.

    python -m smogcast.forecasting.inference.bundled_exports

They hold no weights, and serve every model whose network has its default window and horizon.
"""

from itertools import product

from smogcast.domain.timestamps import HORIZON_HOURS
from smogcast.forecasting.calibration.graph import CalibrationGraph
from smogcast.forecasting.inference.graph import GraphDefinition
from smogcast.forecasting.inference.litert.cache import (
    BUNDLE_DIRECTORY,
    compute_export_name,
    convert_in_subprocess,
)
from smogcast.forecasting.networks.registry import NETWORKS, create_network
from smogcast.forecasting.task import ForecastTask
from smogcast.runtime.filesystem import write_atomically


def list_bundled_graphs() -> dict[str, GraphDefinition]:
    """Return the definitions by the current name of their export."""
    definitions: list[GraphDefinition] = [
        create_network(name, ForecastTask("pm25", spec.default_window)).get_graph_key()
        for name, spec in NETWORKS.items()
    ]
    variants = product((False, True), repeat=2)
    definitions += [CalibrationGraph(HORIZON_HOURS, *variant) for variant in variants]
    return {compute_export_name(definition): definition for definition in definitions}


def rebuild_bundled_exports() -> None:
    graphs = list_bundled_graphs()
    missing = [name for name in graphs if not (BUNDLE_DIRECTORY / name).exists()]
    contents = convert_in_subprocess([graphs[name] for name in missing]) if missing else []
    for name, content in zip(missing, contents, strict=True):
        write_atomically(BUNDLE_DIRECTORY / name, content)
        print(f"{name}: {len(content):,} bytes")
    for path in BUNDLE_DIRECTORY.glob("*.npz"):
        if path.name not in graphs:
            path.unlink()


if __name__ == "__main__":
    rebuild_bundled_exports()
