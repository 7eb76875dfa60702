// A pannable map of the stations. It has no tiles, because the page loads nothing cross-origin.

import { h } from "./dom.js";
import { drawGraticule, drawLocator, drawStations, getStationLabel } from "./map_drawing.js";
import { drawOutline, loadOutline } from "./map_outline.js";
import { fitView, formatView, panView, parseView, zoomView } from "./map_view.js";
import { buildStationUrl } from "./navigation.js";
import { observeWidth } from "./scales.js";
import { getVariableLabel } from "./variables.js";

const DRAG_THRESHOLD_PX = 5;
const PAN_STEP_PX = 60;
const PAN_DIRECTIONS = {
  ArrowLeft: [1, 0],
  ArrowRight: [-1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};
const ZOOM_FACTORS = { "+": 2, "=": 2, "-": 0.5 };

/** The stylesheet passes the theme's colours in properties that the canvas does not display. */
function readTheme(canvas) {
  const style = getComputedStyle(canvas);
  return {
    text: style.color,
    grid: style.borderTopColor,
    land: style.backgroundColor,
    water: style.fill,
    coast: style.stroke,
    border: style.textDecorationColor,
    fontFamily: style.fontFamily,
  };
}

/** Returns { element, update }. `update` takes the response of the `map` route. */
export function createStationMap({ index, state, setState }) {
  const label = "Map of the stations in the list. Arrow keys pan, and plus and minus zoom.";
  const canvas = h("canvas", { role: "application", tabindex: 0, "aria-label": label });
  let points, outline, view, pendingView, dragStart;
  let markers = [];

  function drawMap() {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width || !points.station.length) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    view = pendingView ?? parseView(state.view, width, height) ?? fitView(points, width, height);
    // A fitted map lets a touch scroll the page, and a zoomed one pans in every direction.
    canvas.classList.toggle("zoomed", Boolean(state.view));
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const theme = readTheme(canvas);
    if (outline) drawOutline(context, view, theme, outline);
    drawGraticule(context, view, theme);
    markers = drawStations(context, view, theme, points, index);
    if (outline) drawLocator(context, view, theme, outline, markers);
  }

  /** Shows `newView` during a gesture, because browsers limit how often the address may change. */
  function previewView(newView) {
    pendingView = newView;
    drawMap();
  }

  /** With null, returns to the view that fits every point. */
  function commitView(newView) {
    pendingView = null;
    setState({ view: newView && formatView(newView) });
    drawMap();
  }

  function findRowAtPointer({ offsetX, offsetY }) {
    const isOnMarker = ({ x, y, radius }) => Math.hypot(x - offsetX, y - offsetY) <= radius + 3;
    const isOnLabel = ({ labelBox: box }) =>
      box && Math.abs(box.x - offsetX) <= box.width / 2 && Math.abs(box.y - offsetY) <= box.height;
    return (markers.findLast(isOnMarker) ?? markers.findLast(isOnLabel))?.row;
  }

  function formatTooltip(row) {
    const band = index.bands[points.level[row]];
    const rating = band
      ? `${points.value[row] ?? ""} ${band.name}, from ${getVariableLabel(points.pollutant[row])}`
      : "no current forecast";
    return `${getStationLabel(points, row)}: ${rating.trim()}`;
  }

  canvas.onpointerdown = ({ clientX, clientY, pointerId }) => {
    dragStart = { clientX, clientY, view };
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = (event) => {
    const row = findRowAtPointer(event);
    canvas.title = row === undefined ? "" : formatTooltip(row);
    canvas.style.cursor = row === undefined ? "" : "pointer";
    if (!event.buttons || !dragStart) return;
    const [dx, dy] = [event.clientX - dragStart.clientX, event.clientY - dragStart.clientY];
    dragStart.hasMoved ||= Math.hypot(dx, dy) > DRAG_THRESHOLD_PX;
    if (dragStart.hasMoved) previewView(panView(dragStart.view, dx, dy));
  };
  canvas.onpointerup =
    canvas.onkeyup =
    canvas.onblur =
      () => pendingView && commitView(pendingView);
  canvas.onpointercancel = () => previewView(null);
  canvas.onclick = (event) => {
    const row = findRowAtPointer(event);
    if (row === undefined || dragStart?.hasMoved) return;
    location.hash = buildStationUrl(points.station[row], state.pollutant);
  };
  canvas.onkeydown = (event) => {
    const [direction, factor] = [PAN_DIRECTIONS[event.key], ZOOM_FACTORS[event.key]];
    if (event.ctrlKey || event.metaKey || event.altKey || !(direction || factor)) return;
    event.preventDefault();
    if (factor) previewView(zoomView(view, factor, points));
    else previewView(panView(view, ...direction.map((sign) => sign * PAN_STEP_PX)));
  };

  const zoomBy = (factor) => commitView(zoomView(view, factor, points));
  const zoomControls = h(
    "div",
    h("button", { "aria-label": "Zoom in", onclick: () => zoomBy(2) }, "+"),
    h("button", { "aria-label": "Zoom out", onclick: () => zoomBy(0.5) }, "−"),
    h("button", { onclick: () => commitView(null) }, "Fit"),
  );
  const toolbar = h("div.toolbar", h("h2", "Tomorrow"), zoomControls);
  const credit = h("p.muted.credit", "Outline: Natural Earth");
  const element = h("section.card.flush.map", { hidden: true }, toolbar, canvas, credit);
  const setDrawCallback = observeWidth(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = drawMap;

  async function update(newPoints) {
    points = newPoints;
    element.hidden = !points.station.length;
    setDrawCallback(drawMap);
    if (outline || element.hidden) return;
    outline = await loadOutline();
    drawMap();
  }
  return { element, update };
}
