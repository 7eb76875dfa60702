"""Builds the dashboard's coasts and borders from Natural Earth's 1:50m countries.

    npm pack world-atlas@2.0.2
    python scripts/build_map_outline.py world-atlas-2.0.2.tgz

The package holds them as TopoJSON. The output has SVG path data, in which x is the longitude and y
the latitude, both in units of `step` degrees.
"""

import argparse
import hashlib
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

PACKAGE_SHA256 = "032e7765f2ce00edaeafec23ff22bc3b77e42987c257da944cc585b452c05b97"
OUTPUT_PATH = Path(__file__).parents[1] / "web" / "static" / "map_outline.json"
STEP_DEGREES = 0.02
CREDIT = "Natural Earth 4.1.0 (public domain), from world-atlas 2.0.2 by Michael Bostock (ISC)"


def list_rings(collection: dict[str, Any]) -> Iterator[list[int]]:
    """Yield the arc indices of each ring. The index `~i` is arc `i` in reverse."""
    for geometry in collection["geometries"]:
        polygons = geometry["arcs"] if geometry["type"] == "MultiPolygon" else [geometry["arcs"]]
        for polygon in polygons:
            yield from polygon


def format_path(points: np.ndarray) -> str:
    """Return the path through `points` of (longitude, latitude), or "" if it rounds to a point."""
    longitudes = np.unwrap(points[:, 0], period=360)  # A ring may cross the antimeridian.
    longitudes -= 360 * np.round(longitudes.mean() / 360)
    points = np.column_stack([longitudes, points[:, 1]])
    if abs(longitudes[-1] - longitudes[0]) > 180:  # Antarctica's ring closes through the pole.
        points = np.vstack([points, [longitudes[-1], -90], [longitudes[0], -90]])
    cells = np.round(points / STEP_DEGREES).astype(int)
    moves = " ".join(f"{dx} {dy}" for dx, dy in np.diff(cells, axis=0) if dx or dy)
    return f"M{cells[0, 0]} {cells[0, 1]}l{moves}".replace(" -", "-") if moves else ""


def build_outline(topology: dict[str, Any]) -> dict[str, Any]:
    transform, objects = topology["transform"], topology["objects"]
    arcs = [
        np.cumsum(arc, axis=0) * transform["scale"] + transform["translate"]
        for arc in topology["arcs"]
    ]
    land_rings = (
        np.vstack([arcs[index] if index >= 0 else arcs[~index][::-1] for index in ring])
        for ring in list_rings(objects["land"])
    )
    use_counts = Counter(
        max(index, ~index) for ring in list_rings(objects["countries"]) for index in ring
    )
    borders = (arcs[index] for index, use_count in use_counts.items() if use_count > 1)
    return {
        "credit": CREDIT,
        "step": STEP_DEGREES,
        "land": "".join(map(format_path, land_rings)),
        "borders": "".join(map(format_path, borders)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="world-atlas-2.0.2.tgz")
    package_path = parser.parse_args().package
    if (digest := hashlib.sha256(package_path.read_bytes()).hexdigest()) != PACKAGE_SHA256:
        parser.error(f"{package_path} has sha256={digest}, expected {PACKAGE_SHA256}")
    with tarfile.open(package_path) as package:
        topology = json.load(package.extractfile("package/countries-50m.json"))
    OUTPUT_PATH.write_text(json.dumps(build_outline(topology), indent=0) + "\n")


if __name__ == "__main__":
    main()
