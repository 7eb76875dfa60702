"""An area's centre and polygon."""

import numpy as np
import pytest
from matplotlib.path import Path

from smogcast.domain.area_shapes import compute_centre, compute_polygon
from smogcast.domain.stations import Site


@pytest.mark.parametrize("station_count", [1, 2, 30])
def test_polygon_is_closed_and_extends_5_km_beyond_stations(station_count):
    points = np.random.default_rng(0).normal((60, 10), 0.2, (station_count, 2))
    ring = compute_polygon([Site(), *(Site(None, *point) for point in points.tolist())])
    assert ring[0] == ring[-1]
    assert Path(ring).contains_points(points).all()
    # 5 km is 0.045° of latitude, and twice that of longitude at 60° north.
    np.testing.assert_allclose(np.max(ring, 0) - points.max(0), (0.045, 0.09), atol=0.003)


def test_shape_across_antimeridian_stays_near_it():
    sites = [Site(None, -17, 179.9), Site(None, -17, -179.7)]
    assert compute_centre(sites) == (-17, -179.9)
    assert all(179 < abs(longitude) <= 180 for _, longitude in compute_polygon(sites))


def test_shape_without_coordinates_is_none():
    assert (compute_centre([Site()]), compute_polygon([Site()])) == (None, None)
