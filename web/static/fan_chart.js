// Observations and forecast intervals over the index's bands, in the station's time zone.

import { h, patchChildren, s } from "./dom.js";
import {
  CONCENTRATION_UNIT,
  formatDate,
  formatDateTime,
  formatRounded,
  getLocalTimeParts,
  HOUR_MS,
} from "./format.js";
import { AVERAGING_LABELS } from "./ratings.js";
import { buildPath, computeTicks, createLinearScale, observeWidth } from "./scales.js";
import { getVariableLabel } from "./variables.js";

const MAX_NARROW_WIDTH_PX = 700;
const KEY_STEPS = {
  ArrowLeft: -1,
  ArrowDown: -1,
  ArrowRight: 1,
  ArrowUp: 1,
  PageDown: -24,
  PageUp: 24,
  Home: -Infinity,
  End: Infinity,
};
const EMPTY_QUANTILES = { q10: [], q25: [], q50: [], q75: [], q90: [] };
const LEGEND_LABELS = {
  measured: "Measured",
  median: "Median",
  "interval-50": "50% range",
  "interval-80": "80% range",
  outcome: "What happened",
};

/** Returns the bands that start below `maxValue`, with the `lower` and `upper` of `pollutant`. */
function listBands(index, pollutant, maxValue) {
  const bounds = index.tables[pollutant]?.upper;
  return (bounds ? index.bands.slice(0, bounds.length + 1) : [])
    .map((band, level) => ({ ...band, lower: bounds[level - 1] ?? 0, upper: bounds[level] }))
    .filter(({ lower }) => lower < maxValue);
}

function renderBands(bands, yScale, maxValue, { left, right }, hasLabels) {
  return bands.map((band, level) => {
    const top = yScale(level + 1 < bands.length ? band.upper : maxValue);
    const bottom = yScale(band.lower);
    const labelPosition = { x: right + 10, y: Math.max((top + bottom) / 2, bottom - 24) + 4 };
    const box = { x: left, width: right - left, y: top, height: bottom - top, fill: band.colour };
    return [
      s("rect.band", box),
      s("rect", { ...box, x: right, width: 4 }),
      s("line.grid", { x1: left, x2: right, y1: bottom, y2: bottom }),
      hasLabels && bottom - top > 14 && s("text.band-label", labelPosition, band.name),
    ];
  });
}

function renderBandLegend(index, pollutant, bands, hasNames) {
  if (!bands.length) return null;
  const renderName = ({ name, colour }) =>
    h("span.band-name", h("span.swatch", { style: `background: ${colour}` }), name);
  const averaging = AVERAGING_LABELS[index.tables[pollutant].averaging];
  const note = `The bands are those of ${index.title} for the ${averaging} of `;
  return [hasNames && bands.map(renderName), h("span", note, getVariableLabel(pollutant), ".")];
}

function renderTimeAxis(times, timeZone, xScale, { top, bottom }) {
  const dayWidth = xScale(24 * HOUR_MS) - xScale(0);
  const isWide = dayWidth > 170;
  return times.map((time) => {
    const { hour, minute, weekday, day } = getLocalTimeParts(time, timeZone);
    const x = xScale(time - minute * 60_000); // Some zones are offset by a fraction of an hour.
    if (hour === "00") return s("line.grid", { x1: x, x2: x, y1: top, y2: bottom + 34 });
    const shortLabel = dayWidth > 56 ? `${weekday} ${day}` : weekday;
    const dateLabel = isWide ? formatDate(time, timeZone) : shortLabel;
    const isLabelInside = x - xScale(times[0]) > 24 && xScale(times.at(-1)) - x > 24;
    return [
      isLabelInside &&
        hour % (isWide ? 6 : 12) === 0 &&
        s("text.tick-label", { x, y: bottom + 15 }, `${hour}:00`),
      hour === "12" && isLabelInside && s("text.date-label", { x, y: bottom + 31 }, dateLabel),
    ];
  });
}

/** `leadIndex` is negative for an hour up to the origin. */
function formatReadout(time, timeZone, quantiles, leadIndex, measuredValue) {
  const fields = [`Hour to ${formatDateTime(time, timeZone)}`];
  if (leadIndex >= 0) {
    const [low, median, high] = ["q10", "q50", "q90"].map((name) =>
      formatRounded(quantiles[name][leadIndex]),
    );
    fields.push(`forecast ${median} (${low}–${high})`);
  }
  if (measuredValue !== null) fields.push(`measured ${formatRounded(measuredValue)}`);
  return fields.length > 1 ? `${fields.join(" · ")} ${CONCENTRATION_UNIT}` : `${fields} · no value`;
}

/**
 * Returns { element, update }. `update` takes { origin, timeZone, pollutant, measuredByTime,
 * forecast }, with times in milliseconds. Without a forecast, the time axis ends at `origin`.
 */
export function createFanChart(index) {
  const plot = h("div.plot", { role: "slider", tabindex: 0, "aria-label": "Hour on the chart" });
  const readout = h("p.readout");
  const bandLegend = h("div.legend");
  let cursorTime = null;
  const setDrawCallback = observeWidth(plot);

  function drawChart(width, { origin, timeZone, pollutant, measuredByTime, forecast }) {
    const isWide = width > MAX_NARROW_WIDTH_PX;
    const quantiles = forecast?.quantiles ?? EMPTY_QUANTILES;
    const pastHours = forecast && !isWide ? 36 : 72;
    const forecastStart = pastHours + 1;
    const times = Array.from(
      { length: forecastStart + quantiles.q50.length },
      (_, i) => origin + (i - pastHours) * HOUR_MS,
    );
    const values = times.map((time) => measuredByTime.get(time) ?? null);
    const maxValue = 1.1 * Math.max(20, ...values, ...quantiles.q90);
    const height = isWide ? 380 : 290;
    const bands = listBands(index, pollutant, maxValue);
    // A wide chart has its band labels in the right margin, a narrow one in the legend.
    const maxLabelLength = Math.max(0, ...bands.map(({ name }) => name.length));
    const rightMargin = isWide ? 18 + 6 * maxLabelLength : 16;
    const area = { left: 40, right: width - rightMargin, top: 22, bottom: height - 38 };
    const xScale = createLinearScale(times[0], times.at(-1), area.left, area.right);
    const yScale = createLinearScale(0, maxValue, area.bottom, area.top);

    const measuredPoints = values.map(
      (value, i) => value !== null && [xScale(times[i]), yScale(Math.max(value, 0))],
    );
    const outcomeDots = measuredPoints.slice(forecastStart).map((point) => buildPath([point]));
    const toForecastPoints = (series) =>
      series.map((value, i) => [xScale(times[forecastStart + i]), yScale(value)]);
    const buildIntervalPath = (lower, upper) =>
      buildPath([...toForecastPoints(lower), ...toForecastPoints(upper).reverse()]);
    const originX = xScale(origin);
    const originLine = { x1: originX, x2: originX, y1: area.top, y2: area.bottom };
    const chart = s(
      "svg",
      { width, height },
      renderBands(bands, yScale, maxValue, area, isWide),
      renderTimeAxis(times, timeZone, xScale, area),
      computeTicks(0, maxValue, 7).map((value) =>
        s("text.anchor-end", { x: area.left - 6, y: yScale(value) + 4 }, value),
      ),
      s("text", { y: 11 }, CONCENTRATION_UNIT),
      forecast && [
        s("path.interval-80", { d: buildIntervalPath(quantiles.q10, quantiles.q90) }),
        s("path.interval-50", { d: buildIntervalPath(quantiles.q25, quantiles.q75) }),
        s("path.median", { d: buildPath(toForecastPoints(quantiles.q50)) }),
        s("line.origin", { ...originLine, y1: 4 }),
        originX > 110 && s("text.anchor-end", { x: originX - 6, y: 15 }, "Measured"),
        s("text", { x: originX + 6, y: 15 }, "Forecast"),
      ],
      s("path.measured", { d: buildPath(measuredPoints.slice(0, forecastStart)) }),
      s("path.outcome", { d: outcomeDots.join("") }),
      s("line.cursor", originLine),
    );
    patchChildren(plot, chart);
    patchChildren(bandLegend, renderBandLegend(index, pollutant, bands, !isWide));

    /** Moves the cursor to `times[position]`, and returns the position within the chart. */
    function showCursor(position) {
      const i = Math.min(Math.max(Math.round(position), 0), times.length - 1);
      const text = formatReadout(times[i], timeZone, quantiles, i - forecastStart, values[i]);
      patchChildren(readout, text);
      const range = { ariaValueMin: 0, ariaValueMax: times.length - 1, ariaValueNow: i };
      Object.assign(plot, range, { ariaValueText: text });
      const transform = `translate(${xScale(times[i]) - originX})`;
      plot.querySelector(".cursor").setAttribute("transform", transform);
      return i;
    }

    // The cursor keeps its hour when the forecast changes, and the readout follows the forecast.
    let cursorIndex = showCursor(((cursorTime ?? origin + HOUR_MS) - times[0]) / HOUR_MS);
    const moveCursor = (position) => (cursorTime = times[(cursorIndex = showCursor(position))]);
    const toPosition = createLinearScale(area.left, area.right, 0, times.length - 1);
    plot.onpointermove = plot.onpointerdown = ({ clientX }) =>
      moveCursor(toPosition(clientX - plot.getBoundingClientRect().x));
    plot.onkeydown = (event) => {
      if (!KEY_STEPS[event.key] || event.altKey || event.metaKey) return;
      event.preventDefault();
      moveCursor(cursorIndex + KEY_STEPS[event.key]);
    };
  }

  const legendItems = Object.entries(LEGEND_LABELS).map(([className, label]) =>
    h(`span.legend-item.${className}`, label),
  );
  return {
    element: h("div", plot, readout, h("div.legend", legendItems), bandLegend),
    update: (data) => setDrawCallback((width) => drawChart(width, data)),
  };
}
