// The ranked table of stations.

import { renderMeter } from "./components.js";
import { h, s } from "./dom.js";
import { formatDate, formatProbability, formatRounded } from "./format.js";
import { buildStationUrl } from "./navigation.js";
import {
  findDay,
  formatDominantPollutant,
  formatMinCategory,
  getAlertLevel,
  getAlertProbability,
  renderChip,
  renderRating,
} from "./ratings.js";
import { createLinearScale } from "./scales.js";
import { describeStatus, STATUS_LABELS } from "./statuses.js";
import { getVariableLabel } from "./variables.js";

const DEFAULT_HORIZON_HOURS = 48;

function renderSparkline({ medians, pollutant }, maxValue) {
  const [width, height] = [88, 30];
  const xScale = createLinearScale(0, medians.length - 1, 0, width);
  const yScale = createLinearScale(0, maxValue, height - 1, 1);
  const points = medians
    .map((value, i) => `${xScale(i).toFixed(1)},${yScale(value).toFixed(1)}`)
    .join(" ");
  const [min, max] = [Math.min(...medians), Math.max(...medians)].map(formatRounded);
  const label = `Hourly ${getVariableLabel(pollutant)} from ${min} to ${max}`;
  return s(
    "svg.sparkline",
    { width, height, role: "img", "aria-label": label },
    s("polygon.area", { points: `0,${height} ${points} ${width},${height}` }),
    s("polyline.median", { points }),
  );
}

function renderCurrentChip(index, { level, value, category }) {
  const chip = renderChip(index.bands[level], value);
  if (value === null) return h("div.rating", chip, h("div.category", category));
  return h("span", { title: category, role: "img", "aria-label": `${value} ${category}` }, chip);
}

function renderUnratedCell(station, pollutant) {
  const status = pollutant ? (station.statuses[pollutant] ?? "waiting") : station.status;
  const [label, reason] =
    status === "current"
      ? ["Not rated", "This index needs other pollutants"]
      : [STATUS_LABELS[status], describeStatus({ ...station, status })];
  const text = h("div", h("div.category", label), h("div.muted", reason));
  return h("td.unrated", { colspan: 5 }, h("div.rating", renderChip(null, "?"), text));
}

/** Returns the value that all `values` other than null share, or else null. */
function findCommonValue(values) {
  const distinctValues = new Set(values.filter(Boolean));
  return distinctValues.size === 1 ? [...distinctValues][0] : null;
}

/** `onSort` receives the `order` value of a clicked column header. */
export function renderStationTable(index, stations, { order, pollutant }, onSort) {
  const alertCategory = formatMinCategory(index, getAlertLevel(index));
  const trendPollutant = stations.find(({ medians }) => medians.length)?.pollutant;
  const trends = stations.filter(
    (item) => item.medians.length && item.pollutant === trendPollutant,
  );
  const maxValue = Math.max(10, ...trends.flatMap(({ medians }) => medians));
  // A common date goes in the column header. Across time zones, each cell shows its own date.
  const getCommonDate = (dayName) => findCommonValue(stations.map((item) => item[dayName]));
  const commonDates = { today: getCommonDate("today"), tomorrow: getCommonDate("tomorrow") };

  function renderDayCell(station, dayName, label) {
    // A forecast lacks today just after midnight, and tomorrow if its horizon is under 48 hours.
    const day = findDay(station, dayName);
    if (!day) return h(`td.${dayName}`, { "data-label": label }, "–");
    const suffix = commonDates[dayName] ? "" : ` · ${formatDate(day.date)}`;
    const rating = renderRating(index, day, formatDominantPollutant(index, day) + suffix);
    return h(`td.${dayName}`, { "data-label": label }, rating);
  }

  function renderRatedCells(station) {
    const { now } = station;
    const tomorrow = findDay(station, "tomorrow");
    const probability = tomorrow && getAlertProbability(index, tomorrow);
    const exceedance = tomorrow ? [formatProbability(probability), renderMeter(probability)] : "–";
    return [
      h("td.now", now ? renderCurrentChip(index, now) : "–"),
      renderDayCell(station, "today", "Today"),
      renderDayCell(station, "tomorrow", "Tomorrow"),
      h("td.exceedance", { "data-label": `${alertCategory.toLowerCase()} tomorrow` }, exceedance),
      h("td.trend", trends.includes(station) && renderSparkline(station, maxValue)),
    ];
  }

  function renderRow(station) {
    const href = buildStationUrl(station.station, pollutant);
    const link = h("a", { href }, station.name ?? station.station);
    const isRated = station.days.length > 0;
    const notes = Object.entries(isRated && !pollutant ? station.statuses : {})
      .filter(([, status]) => status !== "current")
      .map(([name, status]) => `${getVariableLabel(name)}: ${STATUS_LABELS[status].toLowerCase()}`);
    const captions = [station.name && station.station, ...notes].filter(Boolean);
    return h(
      "tr",
      { "data-key": station.station },
      h(
        "th",
        { scope: "row" },
        link,
        captions.map((text) => h("div.muted", text)),
      ),
      isRated ? renderRatedCells(station) : renderUnratedCell(station, pollutant),
    );
  }

  function renderHeaderCell(className, title, subtitle, sortKey) {
    const direction = sortKey === order && (sortKey === "name" ? "ascending" : "descending");
    const label = sortKey ? h("button", { onclick: () => onSort(sortKey) }, title) : title;
    const attributes = { scope: "col", "aria-sort": direction };
    return h(`th.${className}`, attributes, label, h("div.muted", subtitle));
  }

  const renderDayHeader = (name, title) =>
    renderHeaderCell(name, title, commonDates[name] && formatDate(commonDates[name]), name);
  const horizonHours = trends[0]?.medians.length ?? DEFAULT_HORIZON_HOURS;
  const headerRow = h(
    "tr",
    renderHeaderCell("name", "Station", null, "name"),
    renderHeaderCell("now", "Now"),
    renderDayHeader("today", "Today"),
    renderDayHeader("tomorrow", "Tomorrow"),
    renderHeaderCell("exceedance", "Chance tomorrow", alertCategory),
    renderHeaderCell("trend", `Next ${horizonHours} h`, getVariableLabel(trendPollutant)),
  );
  return h("table.stations", h("thead", headerRow), h("tbody", stations.map(renderRow)));
}
