// The cards of a station's or an area's outlook: ratings, probabilities and provenance.

import { renderCard, renderMeter, renderTable } from "./components.js";
import { h } from "./dom.js";
import {
  formatDate,
  formatPercent,
  formatPlural,
  formatProbability,
  formatRounded,
} from "./format.js";
import {
  AVERAGING_LABELS,
  formatConcentration,
  formatDominantPollutant,
  formatMinCategory,
  getAlertLevel,
  getAlertProbability,
  renderDayLabel,
  renderProbabilityBar,
  renderRating,
} from "./ratings.js";
import { formatVariableList, getVariableLabel } from "./variables.js";

const renderDetailedRating = (index, rating) =>
  renderRating(
    index,
    rating,
    `${formatDominantPollutant(index, rating)}, ${AVERAGING_LABELS[rating.averaging]}`,
  );

const renderAdvice = (index, { level }) => h("p.advice", index.bands[level].advice);

export function renderCurrentTile(index, rating) {
  return h(
    "section.card.tile",
    h("h2", "Now ", h("span.muted", "measured")),
    rating
      ? [renderDetailedRating(index, rating), renderAdvice(index, rating)]
      : h("p.muted", "Too few hours were measured."),
  );
}

/** `outlook` has the dates of today and tomorrow. Without it, the title is only the date. */
export function renderDayOutlook(index, day, outlook) {
  const category = formatMinCategory(index, getAlertLevel(index));
  const probability = formatProbability(getAlertProbability(index, day));
  return [
    h("h2", renderDayLabel(day.date, outlook)),
    renderDetailedRating(index, day),
    h(
      "div",
      renderProbabilityBar(index, day),
      h("p.chance", h("strong", probability), ` chance of ${category.toLowerCase()}`),
    ),
    renderAdvice(index, day),
  ];
}

export const renderDayTile = (index, day, outlook) =>
  h("section.card.tile.day", renderDayOutlook(index, day, outlook));

/** Returns the index's title, and the pollutants that `days` lack. */
export function describeBasis(index, days) {
  const missing = [...new Set(days.flatMap((day) => day.missing))];
  if (!missing.length) return `${index.title}.`;
  return `${index.title}, without ${formatVariableList(missing)}: the full index may be higher.`;
}

function renderSubIndexTable(index, days) {
  const rows = index.pollutants.flatMap((pollutant) => {
    const ratings = days.map((day) => day.sub_indices.find((item) => item.pollutant === pollutant));
    const averaging = ratings.find(Boolean)?.averaging;
    if (!averaging) return [];
    const cells = ratings.map((rating) => {
      if (!rating) return "–";
      const interval = `${formatRounded(rating.low)}–${formatRounded(rating.high)}`;
      const caption = [
        formatConcentration(index, rating),
        " ",
        h("span.interval", `(${interval})`),
      ];
      return renderRating(index, rating, caption);
    });
    const label = h("strong", getVariableLabel(pollutant));
    return [[[label, h("div.muted", AVERAGING_LABELS[averaging])], ...cells]];
  });
  const headings = ["Pollutant", ...days.map(({ date }) => formatDate(date))];
  return renderTable(headings, rows, "sub-index-table");
}

function renderExceedanceTable(index, days) {
  // `chances[i]` is the probability of band i + 1 or a worse one.
  const rows = index.bands
    .slice(1)
    .map((band, i) => [
      h(
        "div.threshold",
        h("span.swatch", { style: `background: ${band.colour}` }),
        formatMinCategory(index, i + 1),
      ),
      ...days.map((day) => [formatProbability(day.chances[i]), renderMeter(day.chances[i])]),
    ]);
  const headings = ["Category", ...days.map(({ date }) => formatDate(date))];
  return renderTable(headings, rows, "exceedance-table");
}

export function renderIndexCards(index, days) {
  if (!days.length) return null;
  const subtitle = "The highest sets the index. Medians, with their 80% ranges.";
  return h(
    "div.tiles.wide",
    days.some((day) => day.sub_indices.length) &&
      renderCard("By pollutant", subtitle, renderSubIndexTable(index, days)),
    renderCard("Chance of each category", index.title, renderExceedanceTable(index, days)),
  );
}

/** Returns sentences that describe a forecast's model and inputs. */
export function describeProvenance({ model, pollutant, inputs }) {
  const weatherKind = inputs.weather_simulated
    ? "a simulated"
    : inputs.weather_forecast
      ? "a"
      : "no";
  const stuckNotes = Object.entries(inputs.stuck ?? {}).map(
    ([name, hours]) =>
      ` ${formatPlural(hours, "hour")} of ${getVariableLabel(name)} looked stuck, and went unused.`,
  );
  return [
    `From the model ${model}, with ${weatherKind} weather forecast. `,
    `${formatPercent(inputs.coverage)} of the hours that it reads had `,
    `${getVariableLabel(pollutant)}.`,
    inputs.neighbours > 0 && ` It read ${formatPlural(inputs.neighbours, "neighbouring station")}.`,
    stuckNotes,
  ];
}
