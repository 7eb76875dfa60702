// Charts of a forecast's attention weights: by variable, by spatial sector and by time.

import { renderCard, renderMeter } from "./components.js";
import { h, s } from "./dom.js";
import { formatPercent } from "./format.js";
import { getVariableLabel } from "./variables.js";

// The pooled time spans of stored forecasts that have no `time_edges`, in hours before the origin.
export const SPAN_EDGES = [
  720, 504, 336, 168, 144, 120, 96, 72, 48, 42, 36, 30, 24, 21, 18, 15, 12, 9, 6, 5, 4, 3, 2, 1, 0,
];
const MAX_AXIS_LABEL_COUNT = 4;
const MAX_SPAN_COUNT = 24;
const COMPASS_DIRECTIONS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"];
const RING_RADII_KM = [150, 300, 600];
const CENTRE_RADIUS_PX = 20;
const RING_WIDTH_PX = 27;

function renderVariableAttention(weights) {
  if (!weights) return h("p.muted", "This network has no weights for variables.");
  const entries = Object.entries(weights)
    .filter(([, weight]) => weight > 0)
    .sort(([, a], [, b]) => b - a);
  const rows = entries.map(([name, weight]) => [
    h("span", getVariableLabel(name)),
    renderMeter(weight / entries[0][1]),
    h("span.number", formatPercent(weight)),
  ]);
  return h("div.bar-chart", rows);
}

/** Converts polar coordinates to SVG [x, y]. `octants` counts 45° steps clockwise from north. */
const toCartesian = (radius, octants) => [
  radius * Math.sin((octants * Math.PI) / 4),
  -radius * Math.cos((octants * Math.PI) / 4),
];

function buildSectorPath(ringIndex, octant) {
  const inner = CENTRE_RADIUS_PX + RING_WIDTH_PX * ringIndex;
  const outer = inner + RING_WIDTH_PX;
  const [start, end] = [octant - 0.5, octant + 0.5];
  return (
    `M${toCartesian(inner, start)}A${inner},${inner} 0 0 1 ${toCartesian(inner, end)}` +
    `L${toCartesian(outer, end)}A${outer},${outer} 0 0 0 ${toCartesian(outer, start)}Z`
  );
}

function renderSectorAttention(weights) {
  const maxWeight = Math.max(...Object.values(weights));

  function renderSector(tag, geometry, weight, sectorName) {
    const label = `${sectorName}: ${weight ? formatPercent(weight) : "no station"}`;
    const opacity = weight && 0.08 + (0.92 * weight) / maxWeight;
    const attributes = { ...geometry, "fill-opacity": opacity, role: "img", "aria-label": label };
    return s(`${tag}.sector`, attributes, s("title", label));
  }

  const rings = RING_RADII_KM.map((radiusKm, ringIndex) =>
    COMPASS_DIRECTIONS.map((direction, octant) => {
      const geometry = { d: buildSectorPath(ringIndex, octant) };
      const sectorName = `${direction}, out to ${radiusKm} km`;
      return renderSector("path", geometry, weights[direction + radiusKm], sectorName);
    }),
  );
  const labels = COMPASS_DIRECTIONS.map((direction, octant) => {
    const [x, y] = toCartesian(113, octant);
    return s("text.tick-label", { x, y: y + 4 }, direction);
  });
  const centre = renderSector("circle", { r: CENTRE_RADIUS_PX }, weights.here, "Nearby");
  return s("svg.sector-chart", { viewBox: "-125 -125 250 250" }, centre, rings, labels);
}

/** Sums hourly weights into equal spans. Returns [edges in hours before the origin, sums]. */
function poolHourlyWeights(weights) {
  const spanCount = Math.min(weights.length, MAX_SPAN_COUNT);
  const boundaries = Array.from({ length: spanCount + 1 }, (_, i) =>
    Math.round((i * weights.length) / spanCount),
  );
  const sums = boundaries
    .slice(1)
    .map((end, i) => weights.slice(boundaries[i], end).reduce((sum, weight) => sum + weight));
  return [boundaries.map((boundary) => weights.length - boundary), sums];
}

const formatAge = (hours) => (hours >= 48 ? `${Math.round(hours / 2.4) / 10} d` : `${hours} h`);

/** Returns the edges of the time weights' spans, in hours before the origin. */
function getTimeEdges({ model, attention: { time, time_edges: edges } }) {
  if (edges) return edges;
  if (!time || !model.startsWith("att-bilstm")) return SPAN_EDGES;
  return Array.from({ length: time.length + 1 }, (_, i) => time.length - i);
}

const hasHourlySpans = (edges) => edges[0] === edges.length - 1;

/** `timeWeights[i]` spans from `timeEdges[i]` to `timeEdges[i + 1]` hours before the origin. */
function renderTimeAttention(timeWeights, timeEdges) {
  if (!timeWeights?.length) return h("p.muted", "This network has no weights for time.");
  const isHourly = hasHourlySpans(timeEdges);
  const [edges, weights] = isHourly ? poolHourlyWeights(timeWeights) : [timeEdges, timeWeights];
  const maxWeight = Math.max(...weights);
  const columns = weights.map((weight, i) => {
    const [start, end] = edges.slice(i);
    const label = `${formatAge(start)} to ${formatAge(end)} before: ${formatPercent(weight)}`;
    const hasAxisLabel = i % Math.ceil(weights.length / MAX_AXIS_LABEL_COUNT) === 0;
    return h(
      "div",
      { title: label, role: "img", "aria-label": label },
      h("span.column", { style: `height: ${(100 * weight) / maxWeight}%` }),
      i === weights.indexOf(maxWeight) && h("span.max-label", formatPercent(maxWeight)),
      hasAxisLabel && h("span.axis-label", formatAge(start)),
    );
  });
  return h("div.column-chart", columns);
}

export function renderAttentionCards(forecast) {
  const { variables, time, region } = forecast.attention;
  const timeEdges = getTimeEdges(forecast);
  const spanNote = hasHourlySpans(timeEdges) ? "" : " Older bars span more hours.";
  return [
    renderCard(
      "Attention by variable",
      "What the network read, not what causes the smog.",
      renderVariableAttention(variables),
    ),
    renderCard(
      "Attention by time",
      `How long before the forecast.${spanNote}`,
      renderTimeAttention(time, timeEdges),
    ),
    region &&
      renderCard(
        "Attention by direction",
        "Rings reach 150, 300 and 600 km. An empty sector had no station.",
        renderSectorAttention(region),
      ),
  ];
}
