"""An area's outline, derived from the coordinates of its stations."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Final

from smogcast.domain.spatial.sectors import EARTH_RADIUS_KM
from smogcast.domain.stations import Site

MARGIN_KM: Final = 5
_MARGIN_VERTEX_COUNT: Final = 12

type Point = tuple[float, float]
"""Latitude and longitude in degrees."""


def _get_points(sites: Iterable[Site]) -> list[Point]:
    """Longitudes are within 180° of the first, so that an area can span the antimeridian."""
    points = [
        (site.latitude, site.longitude)
        for site in sites
        if site.latitude is not None and site.longitude is not None
    ]
    return [(lat, points[0][1] + math.remainder(lon - points[0][1], 360)) for lat, lon in points]


def _normalize_point(latitude: float, longitude: float) -> Point:
    return round(min(max(latitude, -90), 90), 4), round(math.remainder(longitude, 360), 4)


def _compute_half_hull(points: Sequence[Point]) -> list[Point]:
    """One pass of the monotone chain algorithm over sorted `points`, without the last vertex."""
    hull: list[Point] = []
    for x, y in points:
        while len(hull) > 1:
            (x0, y0), (x1, y1) = hull[-2:]
            if (x1 - x0) * (y - y0) < (y1 - y0) * (x - x0):
                break
            hull.pop()
        hull.append((x, y))
    return hull[:-1]


def compute_centre(sites: Iterable[Site]) -> Point | None:
    """Return the mean of the coordinates, or None if no site has any."""
    points = _get_points(sites)
    return _normalize_point(*map(fmean, zip(*points, strict=True))) if points else None


def compute_polygon(sites: Iterable[Site]) -> list[Point] | None:
    """Return the closed convex hull of circles of `MARGIN_KM` around the sites, if any."""
    margin = math.degrees(MARGIN_KM / EARTH_RADIUS_KM)
    angles = [math.tau * i / _MARGIN_VERTEX_COUNT for i in range(_MARGIN_VERTEX_COUNT)]
    points = sorted(
        (
            latitude + margin * math.sin(angle),
            longitude + margin * math.cos(angle) / max(math.cos(math.radians(latitude)), 0.01),
        )
        for latitude, longitude in _get_points(sites)
        for angle in angles
    )
    hull = _compute_half_hull(points) + _compute_half_hull(points[::-1])
    return [_normalize_point(*point) for point in (*hull, hull[0])] if hull else None
