// Ratings on an air-quality index. A coloured chip holds an index value, never a concentration.

import { h } from "./dom.js";
import { CONCENTRATION_UNIT, formatDate, formatProbability, formatRounded } from "./format.js";
import { getVariableLabel } from "./variables.js";

export const AVERAGING_LABELS = {
  mean: "daily mean",
  max_8h: "highest 8-hour mean",
  max_1h: "highest hour",
  "1h": "last hour",
  "3h": "3-hour mean",
  "8h": "8-hour mean",
  "24h": "24-hour mean",
  nowcast: "NowCast",
};

/** Returns `band` with its official colour desaturated and a contrasting `textColour`. */
export function addDisplayColours(band) {
  const channels = [1, 3, 5].map((start) => parseInt(band.colour.slice(start, start + 2), 16));
  const [red, green, blue] = channels.map((value) => (value / 255) ** 2.2);
  const isLight = 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.25; // Relative luminance.
  const [grey, greyWeight] = isLight ? [205, 0.35] : [80, 0.2];
  const blended = channels.map((value) => Math.round(value + greyWeight * (grey - value)));
  return { ...band, colour: `rgb(${blended})`, textColour: isLight ? "#111" : "#fff" };
}

export const getAlertLevel = (index) =>
  index.bands.findIndex((band) => band.name === index.alert_from);

/** Returns the probability that `day` is in the index's alert band or a worse one. */
export const getAlertProbability = (index, day) => day.chances[getAlertLevel(index) - 1];

export const formatMinCategory = (index, level) =>
  index.bands[level].name + (level + 1 < index.bands.length ? " or worse" : "");

/** Returns the level of a day's `concentration`, or null if the index has no such table. */
export const findLevel = (index, pollutant, concentration) =>
  index.tables[pollutant]?.upper.filter((bound) => concentration > bound).length ?? null;

/** Adds decimals where rounding would cross a band's bound: 15.3 is above 15, and 15 is not. */
export function formatConcentration(index, { pollutant, concentration, level }) {
  const texts = [0, 1, 2].map((decimals) => concentration.toFixed(decimals));
  const text = texts.find((value) => findLevel(index, pollutant, Number(value)) === level);
  const number = text?.includes(".") ? text : formatRounded(concentration);
  return `${number}\u00a0${CONCENTRATION_UNIT}`;
}

export const formatDominantPollutant = (index, rating) =>
  `${getVariableLabel(rating.pollutant)} ${formatConcentration(index, rating)}`;

/** Returns the day of a station's or an area's `outlook` that is its "today" or "tomorrow". */
export const findDay = (outlook, dayName) =>
  outlook.days.find(({ date }) => date === outlook[dayName]);

/** Returns the date, after "Today" or "Tomorrow" if it is that for `outlook`. */
export function renderDayLabel(date, outlook) {
  const name = { [outlook?.today]: "Today", [outlook?.tomorrow]: "Tomorrow" }[date];
  return name ? [`${name} `, h("span.muted", formatDate(date))] : formatDate(date);
}

/** Renders `text` on the band's colour, or on a hatched background if `band` is null. */
export function renderChip(band, text) {
  if (!band) return h("span.chip.hatched", text);
  return h("span.chip", { style: `background: ${band.colour}; color: ${band.textColour}` }, text);
}

/** Renders an index value with its category's name, so that colour is never the only cue. */
export function renderRating(index, rating, caption = formatDominantPollutant(index, rating)) {
  return h(
    "div.rating",
    renderChip(index.bands[rating.level], rating.value),
    h("div", h("div.category", rating.category), h("div.muted", caption)),
  );
}

export function renderProbabilityBar(index, { probabilities }) {
  const labels = probabilities.map(
    (probability, level) => `${index.bands[level].name} ${formatProbability(probability)}`,
  );
  const segments = index.bands.map(({ colour }, level) =>
    h("span", {
      title: labels[level],
      style: `background: ${colour}; flex: ${probabilities[level]}`,
    }),
  );
  return h("div.probability-bar", { role: "img", "aria-label": labels.join(", ") }, segments);
}
