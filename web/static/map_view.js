// The map's equirectangular view: its centre, its size in pixels, and `scale` in pixels per degree
// of latitude. `longitudeFactor` is the length of a degree of longitude relative to that.

const MIN_SPAN_DEGREES = 0.3;
const MARGIN_PX = 44;
const [MIN_SCALE, MAX_SCALE] = [0.5, 1e6];

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Spreading into Math.min would exceed the argument limit on a large network.
const computeExtent = (values) => [
  values.reduce((a, b) => Math.min(a, b)),
  values.reduce((a, b) => Math.max(a, b)),
];

export function createView({ latitude, longitude, scale, width, height }) {
  return {
    latitude: clamp(latitude, -90, 90),
    longitude: clamp(longitude, -180, 180),
    scale: clamp(scale, MIN_SCALE, MAX_SCALE),
    longitudeFactor: Math.max(Math.cos((latitude * Math.PI) / 180), 0.1),
    width,
    height,
  };
}

export const projectLongitude = (view, longitude) =>
  view.width / 2 + (longitude - view.longitude) * view.longitudeFactor * view.scale;
export const projectLatitude = (view, latitude) =>
  view.height / 2 - (latitude - view.latitude) * view.scale;

/** Returns the view that contains every point. */
export function fitView(points, width, height) {
  const [south, north] = computeExtent(points.latitude);
  const [west, east] = computeExtent(points.longitude);
  const centre = { latitude: (south + north) / 2, longitude: (west + east) / 2, width, height };
  const { longitudeFactor } = createView({ ...centre, scale: 1 });
  const span = (degrees) => degrees || MIN_SPAN_DEGREES;
  const scale = Math.min(
    (height - 2 * MARGIN_PX) / span(north - south),
    (width - 2 * MARGIN_PX) / span((east - west) * longitudeFactor),
  );
  return createView({ ...centre, scale });
}

/** Moves the map's content by (`dx`, `dy`) pixels. */
export const panView = (view, dx, dy) =>
  createView({
    ...view,
    latitude: view.latitude + dy / view.scale,
    longitude: view.longitude - dx / view.scale / view.longitudeFactor,
  });

/** Zooms about the centre or, if no point would stay in view, centres on the nearest one. */
export function zoomView(view, factor, points) {
  const zoomed = createView({ ...view, scale: view.scale * factor });
  // 1 is at the margin.
  const distances = points.latitude.map((latitude, row) => {
    const x = projectLongitude(zoomed, points.longitude[row]) - view.width / 2;
    const y = projectLatitude(zoomed, latitude) - view.height / 2;
    const [halfWidth, halfHeight] = [view.width / 2 - MARGIN_PX, view.height / 2 - MARGIN_PX];
    return Math.max(Math.abs(x) / halfWidth, Math.abs(y) / halfHeight);
  });
  const [minDistance] = computeExtent(distances);
  if (factor < 1 || minDistance <= 1) return zoomed;
  const row = distances.indexOf(minDistance);
  return createView({
    ...zoomed,
    latitude: points.latitude[row],
    longitude: points.longitude[row],
  });
}

export const formatView = ({ latitude, longitude, scale }) =>
  [latitude.toFixed(5), longitude.toFixed(5), scale.toFixed(1)].join("_");

/** Returns null unless `text` is a result of `formatView`. */
export function parseView(text, width, height) {
  const [latitude, longitude, scale] = String(text).split("_").map(Number);
  const isValid = [latitude, longitude, scale].every(Number.isFinite);
  return isValid ? createView({ latitude, longitude, scale, width, height }) : null;
}
