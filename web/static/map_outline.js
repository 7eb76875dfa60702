// Draws coasts and borders from map_outline.json, which scripts/build_map_outline.py builds.

import { checkStatus, fetchText } from "./api.js";

// A ring that crosses the antimeridian continues past ±180°.
const MAX_OUTLINE_LONGITUDE = 195;

let outlineRequest = null;

/** Returns { step, land, borders }. It is requested once, and again after a failure. */
export function loadOutline() {
  outlineRequest ??= fetchText("map_outline.json")
    .then((response) => {
      const { step, land, borders } = JSON.parse(checkStatus(response).text);
      return { step, land: new Path2D(land), borders: new Path2D(borders) };
    })
    .catch((error) => {
      outlineRequest = null;
      throw error;
    });
  return outlineRequest;
}

export function drawOutline(context, view, theme, { step, land, borders }) {
  const { width, height, latitude, longitude, scale } = view;
  const xScale = scale * view.longitudeFactor;

  function projectPath(path, longitudeOffset) {
    const [e, f] = [
      width / 2 + (longitudeOffset - longitude) * xScale,
      height / 2 + latitude * scale,
    ];
    const projected = new Path2D();
    projected.addPath(path, { a: step * xScale, d: -step * scale, e, f });
    return projected;
  }

  context.fillStyle = theme.water;
  context.fillRect(0, 0, width, height);
  context.fillStyle = theme.land;
  context.lineWidth = 1;
  for (const offset of [-360, 0, 360]) {
    if (Math.abs(longitude - offset) > MAX_OUTLINE_LONGITUDE + width / 2 / xScale) continue;
    const projectedLand = projectPath(land, offset);
    context.fill(projectedLand, "evenodd");
    context.strokeStyle = theme.coast;
    context.stroke(projectedLand);
    context.strokeStyle = theme.border;
    context.stroke(projectPath(borders, offset));
  }
}
