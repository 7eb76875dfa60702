// The station page. Its ratings, chart, attention weights and download are all of one forecast.

import { renderOpenAlerts } from "./alerts.js";
import { createRefresher, fetchJson, throttle } from "./api.js";
import { renderAttentionCards } from "./attention.js";
import { renderCard, renderEmptyState, renderPollutantButtons } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { createFanChart } from "./fan_chart.js";
import {
  describeBasis,
  describeProvenance,
  renderCurrentTile,
  renderDayTile,
  renderIndexCards,
} from "./forecast_cards.js";
import { formatDateTime } from "./format.js";
import { renderSkillTiles } from "./models_page.js";
import { buildAreaUrl, buildUrl } from "./navigation.js";
import { createOriginPicker } from "./origin_picker.js";
import { loadStationData, saveForecastCsv, saveReadingsCsv, shiftTime } from "./station_data.js";
import { describeCause, describeStatus, STATUS_LABELS } from "./statuses.js";
import { getVariableLabel } from "./variables.js";

const HISTORY_DAYS = 14;
// With these statuses, the latest forecast does not describe the coming days.
const OUTDATED_STATUSES = ["stale", "misdated", "maintenance"];

function renderHeader({ station, name, area, latitude, longitude, timezone }) {
  const details = [
    name && station,
    latitude !== null && longitude !== null && `${latitude}, ${longitude}`,
    timezone === "UTC" ? "UTC (no local time zone is set)" : `local time, ${timezone}`,
  ];
  const areaLink = area && [h("a", { href: buildAreaUrl(area) }, area), " · "];
  const subtitle = h("p.muted", areaLink, details.filter(Boolean).join(" · "));
  return h("div", h("h1", name ?? station), subtitle);
}

/** Explains each of the station's pollutants that has no usable forecast. */
function renderStatusNotice(station) {
  const sentences = Object.entries(station.statuses)
    .filter(([name, status]) => name !== station.pollutant && status !== "current")
    .map(([name, status]) => `${getVariableLabel(name)}: ${STATUS_LABELS[status].toLowerCase()}.`);
  if (station.status !== "current") {
    const { status, no_forecast: noForecast } = station;
    const hasReason = noForecast && ["stale", "maintenance"].includes(status);
    if (hasReason) sentences.unshift(`It has no forecast because ${noForecast.reason}.`);
    sentences.unshift(`${STATUS_LABELS[status]}. ${describeStatus(station)}.`);
    if (!station.days.length) sentences.push("The air here is not known.");
  }
  return sentences.length > 0 && h("p.notice", sentences.join(" "));
}

function renderUnratedCard({ forecast, retracted }) {
  const reason = retracted
    ? "A reading behind it was retracted or corrected"
    : describeCause(forecast.inputs.health, forecast.pollutant);
  return reason && renderCard("This forecast is not rated", `${reason}.`);
}

function renderUnknownStation(id) {
  const link = h("a", { href: buildUrl("rejected", { station: id }) }, "rejected");
  const message = [`“${id}” has sent no readings, is retired, or had its messages `, link, "."];
  return renderEmptyState("No such station", message);
}

export function createStationPage(context) {
  const { index, state, setState } = context;
  const element = h("div.stack");
  const [summary, outlook, chartToolbar] = [h("div.stack"), h("div.stack"), h("div.toolbar")];
  const [details, skillSection] = [h("div.stack"), h("div.stack")];
  const originHeader = h("div.toolbar");
  const picker = createOriginPicker((origin) => selectForecast({ origin }));
  const chart = createFanChart(index);
  const originCard = h("section.card", { hidden: true }, originHeader, picker.element);
  const chartCard = h("section.card", { hidden: true }, chartToolbar, chart.element);
  const refreshForecast = createRefresher(() => loadStationData(index, state), renderPage);
  const historyLoaders = new Map();
  const histories = new Map();
  let data;

  function selectForecast(changes) {
    setState(changes);
    refresh();
  }

  function renderOutlook({ station, pollutant, origin, rated }) {
    const isOutdated = !origin && OUTDATED_STATUSES.includes(station.statuses[pollutant]);
    const days = isOutdated ? [] : (rated?.days ?? []);
    // "Now", "Today" and "Tomorrow" would be wrong for an earlier forecast.
    const tiles = days.map((day) => renderDayTile(index, day, origin ? null : station));
    if (days.length && !origin) tiles.unshift(renderCurrentTile(index, station.now));
    const originLabel = rated && formatDateTime(rated.forecast.origin, station.timezone);
    patchChildren(
      originHeader,
      h(
        "h2",
        rated ? `Forecast from ${originLabel}` : "The archive has no forecast from this time",
        rated && h(`span.tag.${origin ? "earlier" : "latest"}`, origin ? "earlier" : "latest"),
      ),
      days.length > 0 && h("p.muted", describeBasis(index, days)),
    );
    patchChildren(outlook, h("div.tiles", tiles), rated && renderUnratedCard(rated));
    return days;
  }

  function renderChart({ station, pollutant, rated, measuredByTime }) {
    const forecast = rated?.forecast;
    const origin = forecast ? Date.parse(forecast.origin) : [...measuredByTime.keys()].at(-1);
    chartCard.hidden = !origin;
    if (!origin) return;
    const pollutants = Object.keys(station.statuses);
    patchChildren(
      chartToolbar,
      h("h2", `Hourly ${getVariableLabel(pollutant)}`),
      renderPollutantButtons(pollutants, pollutant, (name) => selectForecast({ pollutant: name })),
      h(
        "div",
        { "data-key": "downloads" },
        forecast && h("button", { onclick: () => saveForecastCsv(forecast) }, "Forecast CSV"),
        h("button", { onclick: () => saveReadingsCsv(station.station) }, "Readings CSV"),
      ),
    );
    chart.update({ origin, timeZone: station.timezone, pollutant, measuredByTime, forecast });
  }

  /** Renders the parts that depend on `histories`, which load later than `data`. */
  function renderHistory() {
    const { station, pollutant, rated, latestOrigin } = data;
    const { origins, scores } = histories.get(pollutant) ?? { origins: [] };
    originCard.hidden = !rated && !state.origin;
    if (!originCard.hidden)
      picker.update([...origins, latestOrigin], state.origin, station.timezone);
    const score = scores?.find(({ group }) => group === rated?.forecast.model);
    const heading = h("h2", `This model's accuracy at this station, over ${HISTORY_DAYS} days`);
    patchChildren(skillSection, score && [heading, h("div.tiles", renderSkillTiles(score))]);
  }

  function renderPage(newData) {
    data = newData;
    const { station, origin, rated, alerts, newestOrigin } = data;
    for (const section of [originCard, outlook, chartCard, details, skillSection]) {
      section.hidden = !station;
    }
    if (!station) return patchChildren(summary, renderUnknownStation(state.id ?? ""));
    data.latestOrigin = origin ? station.origin : rated?.forecast.origin;
    patchChildren(summary, renderHeader(station), renderStatusNotice(station));
    const days = renderOutlook(data);
    renderChart(data);
    patchChildren(
      details,
      !origin && renderOpenAlerts(context, alerts, newestOrigin),
      renderIndexCards(index, days),
      rated && h("div.tiles", renderAttentionCards(rated.forecast)),
      rated && h("p.muted", describeProvenance(rated.forecast)),
    );
    renderHistory();
  }

  async function loadHistory(pollutant) {
    const query = { station: data.station.station, pollutant };
    const from = shiftTime(data.latestOrigin, -24 * HISTORY_DAYS);
    const [origins, scores] = await Promise.all([
      fetchJson("forecasts/origins", { ...query, from, limit: 500 }),
      fetchJson("skill", { ...query, days: HISTORY_DAYS }),
    ]);
    histories.set(pollutant, { origins: origins?.items ?? [], scores: scores.items });
    if (data.station) renderHistory();
  }

  async function refresh() {
    await refreshForecast();
    if (!data?.latestOrigin) return;
    const { pollutant } = data;
    if (!historyLoaders.has(pollutant)) {
      historyLoaders.set(
        pollutant,
        throttle(() => loadHistory(pollutant)),
      );
    }
    await historyLoaders.get(pollutant)();
  }

  element.append(summary, originCard, outlook, chartCard, details, skillSection);
  return { title: state.id ?? "", element, refresh };
}
