// Draws the map's graticule, scale bar and markers on a canvas. 10,000 DOM nodes would be slow.

import { drawOutline } from "./map_outline.js";
import { createView, projectLatitude, projectLongitude } from "./map_view.js";
import { computeTicks, roundUpStep } from "./scales.js";

const KM_PER_DEGREE = 111.2;
const MAX_LABELLED_MARKERS = 60;
const LOCATOR_SIZE_PX = 96;
const LOCATOR_SCALE = 4; // Pixels per degree.
const MAX_LOCATED_SPAN_DEGREES = 4;

const formatDegrees = (degrees, hemispheres) =>
  `${Math.abs(degrees)}°${hemispheres[+(degrees < 0)]}`;

export const getStationLabel = (points, row) => points.name[row] ?? points.station[row];

export function drawGraticule(context, view, theme) {
  const { width, height, scale } = view;
  const halfHeightDegrees = height / 2 / scale;
  const halfWidthDegrees = width / 2 / scale / view.longitudeFactor;
  const computeGridLines = (centre, halfSpan, limit) =>
    computeTicks(centre - halfSpan, centre + halfSpan, 6).filter((tick) => Math.abs(tick) <= limit);
  const drawGridLine = (...rectangle) => {
    context.fillStyle = theme.grid;
    context.fillRect(...rectangle.map(Math.round));
    context.fillStyle = theme.text;
  };
  context.font = `10px ${theme.fontFamily}`;
  context.globalAlpha = 0.7;
  for (const latitude of computeGridLines(view.latitude, halfHeightDegrees, 90)) {
    const y = projectLatitude(view, latitude);
    drawGridLine(0, y, width, 1);
    context.fillText(formatDegrees(latitude, "NS"), 5, y - 4);
  }
  for (const longitude of computeGridLines(view.longitude, halfWidthDegrees, 180)) {
    const x = projectLongitude(view, longitude);
    drawGridLine(x, 0, 1, height);
    context.fillText(formatDegrees(longitude, "EW"), x + 4, 13);
  }
  const scaleBarKm = +roundUpStep((40 / scale) * KM_PER_DEGREE).toPrecision(1);
  const scaleBarPx = (scaleBarKm / KM_PER_DEGREE) * scale;
  context.fillRect(width - 12 - scaleBarPx, height - 12, scaleBarPx, 2);
  context.textAlign = "right";
  context.fillText(`${scaleBarKm} km`, width - 12, height - 17);
  context.globalAlpha = 1;
}

/** The `x` and `y` of a box are its centre. */
const isOverlapping = (a, b) =>
  2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;

/** Draws each label on the first unoccupied side of its marker, or omits it. */
function drawLabels(context, view, markers, points) {
  const occupiedBoxes = markers.map(({ x, y, radius }) => ({
    x,
    y,
    width: 2 * radius,
    height: 2 * radius,
  }));
  for (const marker of markers.toReversed()) {
    const { x, y, radius, row } = marker;
    const label = getStationLabel(points, row);
    const { width } = context.measureText(label);
    const [offsetX, offsetY] = [radius + 4 + width / 2, radius + 8];
    const labelBox = [
      [offsetX, 0],
      [-offsetX, 0],
      [0, offsetY],
      [0, -offsetY],
    ]
      .map(([dx, dy]) => ({ x: x + dx, y: y + dy, width, height: 12 }))
      .filter((box) => box.x > width / 2 && box.x < view.width - width / 2)
      .find((box) => !occupiedBoxes.some((occupied) => isOverlapping(box, occupied)));
    if (!labelBox) continue;
    occupiedBoxes.push(labelBox);
    marker.labelBox = labelBox;
    context.fillText(label, labelBox.x, labelBox.y);
  }
}

/**
 * Draws the visible stations and returns their markers as { row, x, y, radius, labelBox }. A sparse
 * map shows names and index values. Without a value, the radius also encodes the level.
 */
export function drawStations(context, view, theme, points, index) {
  const markers = points.latitude
    .map((latitude, row) => ({
      row,
      x: projectLongitude(view, points.longitude[row]),
      y: projectLatitude(view, latitude),
    }))
    .filter(({ x, y }) => x > -9 && x < view.width + 9 && y > -9 && y < view.height + 9);
  const isSparse = markers.length <= MAX_LABELLED_MARKERS;
  const baseRadius = Math.min(Math.max(70 / Math.sqrt(markers.length), 1.1), 3.5);
  context.textAlign = "center";
  context.textBaseline = "middle";
  context.font = `600 11px ${theme.fontFamily}`;
  context.lineWidth = isSparse ? 1.5 : 0.5;
  for (const marker of markers) {
    const level = points.level[marker.row];
    const band = index.bands[level];
    const sizeFactor = 1 + (1.6 * Math.abs(level)) / index.bands.length;
    const hasText = isSparse && (index.has_values || !band);
    marker.radius = hasText ? 14 : (isSparse ? 6 : baseRadius) * sizeFactor;
    context.beginPath();
    context.arc(marker.x, marker.y, marker.radius, 0, 2 * Math.PI);
    context.fillStyle = band?.colour ?? theme.land;
    context.strokeStyle = band ? theme.land : theme.text;
    context.fill();
    context.stroke();
    if (!hasText) continue;
    context.fillStyle = band?.textColour ?? theme.text;
    context.fillText(band ? points.value[marker.row] : "?", marker.x, marker.y + 0.5);
  }
  context.fillStyle = theme.text;
  context.font = `11px ${theme.fontFamily}`;
  if (isSparse) drawLabels(context, view, markers, points);
  return markers;
}

/** Draws the surrounding region at a free edge, if the view is too small to be recognized. */
export function drawLocator(context, view, theme, outline, markers) {
  if (view.height / view.scale > MAX_LOCATED_SPAN_DEGREES) return;
  const size = LOCATOR_SIZE_PX;
  const toBox = ({ x, y, radius }) => ({ x, y, width: 2 * radius, height: 2 * radius });
  const occupiedBoxes = [
    ...markers.map(toBox),
    ...markers.flatMap(({ labelBox }) => labelBox ?? []),
  ];
  // The margins leave room for the graticule's labels and the scale bar.
  const [top, bottom] = [size / 2 + 20, view.height - size / 2 - 34];
  const inset = [0, 1, 0.5, 0.25, 0.75, 0.375, 0.625]
    .map((fraction) => top + fraction * (bottom - top))
    .flatMap((y) => [view.width - size / 2 - 8, size / 2 + 8].map((x) => ({ x, y })))
    .map((centre) => ({ ...centre, width: size, height: size }))
    .find((box) => !occupiedBoxes.some((occupied) => isOverlapping(box, occupied)));
  if (!inset) return;
  const frame = new Path2D();
  frame.roundRect(0, 0, size, size, 6);
  context.save();
  context.translate(inset.x - size / 2, inset.y - size / 2);
  context.clip(frame);
  const region = createView({ ...view, scale: LOCATOR_SCALE, width: size, height: size });
  drawOutline(context, region, theme, outline);
  context.stroke(frame);
  context.fillStyle = theme.text;
  context.fillRect(size / 2 - 3, size / 2 - 3, 6, 6);
  context.restore();
}
