// The overview page: the areas' outlooks, station counts by category, and the station list.

import { createRefresher, fetchJson } from "./api.js";
import { fetchLatestBulletins, renderAreaCard } from "./area_cards.js";
import { renderPollutantButtons } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatCount, formatPlural } from "./format.js";
import { buildUrl } from "./navigation.js";
import { findDay, formatMinCategory, getAlertLevel, renderChip } from "./ratings.js";
import { createStationList, renderNewestOrigin } from "./station_list.js";
import { STATUS_LABELS } from "./statuses.js";
import { formatVariableList } from "./variables.js";

const MAX_AREA_CARDS = 2;

const sumCounts = (counts) => counts.reduce((sum, count) => sum + count, 0);

function formatHeadline(index, { by_level: counts, by_status: statusCounts }) {
  const ratedCount = sumCounts(counts);
  if (!ratedCount) return statusCounts.current ? "No rating for tomorrow" : "No current forecasts";
  const alertLevel = getAlertLevel(index);
  const alertCount = sumCounts(counts.slice(alertLevel));
  if (alertCount && ratedCount > 1) {
    const stations = `${formatCount(alertCount)} of ${formatPlural(ratedCount, "station")}`;
    return `Tomorrow: ${formatMinCategory(index, alertLevel).toLowerCase()} at ${stations}`;
  }
  const levels = new Set([counts.findIndex(Boolean), counts.findLastIndex(Boolean)]);
  const range = [...levels].map((level) => index.bands[level].name.toLowerCase()).join(" to ");
  return `Tomorrow: ${range}${ratedCount > 1 ? ` at ${formatPlural(ratedCount, "station")}` : ""}`;
}

export function createOverviewPage(context) {
  const { index, state } = context;
  const summary = h("div.stack.summary");
  const refresh = createRefresher(loadPage, renderPage);
  const stationList = createStationList(context, null, refresh);

  function renderFilterButton(band, label, count, parameter, value) {
    const isActive = state[parameter] === value;
    const changes = { level: null, status: null, view: null, [parameter]: isActive ? null : value };
    const attributes = {
      "data-key": value,
      "aria-pressed": String(isActive),
      disabled: !count && !isActive,
      onclick: () => stationList.updateFilter(changes),
    };
    const content = [renderChip(band), label, " ", h("span.muted", formatCount(count))];
    return h("button.filter-button", attributes, content);
  }

  function renderFilterButtons({ by_level: levelCounts, by_status: statusCounts }) {
    const levelButtons = index.bands.map((band, level) =>
      renderFilterButton(band, band.name, levelCounts[level], "level", String(level)),
    );
    const statusButtons = Object.entries(STATUS_LABELS)
      .filter(([status]) => statusCounts[status] > 0 || state.status === status)
      .map(([status, label]) =>
        renderFilterButton(null, label, statusCounts[status], "status", status),
      );
    const attributes = {
      role: "group",
      "aria-label": "Tomorrow's categories",
      "data-key": "bands",
    };
    return h("div.filter-buttons", attributes, levelButtons, statusButtons);
  }

  function renderAreas(areas, bulletins, pollutant) {
    if (areas.total > MAX_AREA_CARDS) {
      const href = buildUrl("areas", { pollutant });
      return h(
        "p",
        h("a", { href }, `Outlooks and bulletins of ${formatPlural(areas.total, "area")}`),
      );
    }
    const cards = areas.items.map((area) => renderAreaCard(index, area, bulletins, pollutant));
    return h("div.tiles.wide", cards);
  }

  function loadPage() {
    const query = { index: index.name, pollutant: state.pollutant, limit: MAX_AREA_CARDS };
    return Promise.all([stationList.load(), fetchJson("areas", query), fetchLatestBulletins()]);
  }

  function renderPage([stations, areas, bulletins]) {
    const { overview, filter } = stations;
    const pollutants = filter.pollutant
      ? [filter.pollutant]
      : index.pollutants.filter((name) => overview.pollutants.includes(name));
    const basis =
      index.title + (pollutants.length ? ` from ${formatVariableList(pollutants)}` : "");
    const stationHeadline = formatHeadline(index, overview);
    const areaDay = areas.total === 1 && findDay(areas.items[0], "tomorrow");
    const areaHeadline =
      areaDay && `${areas.items[0].area} tomorrow: ${areaDay.category.toLowerCase()}`;
    patchChildren(
      summary,
      h(
        "div.page-header",
        h(
          "div",
          h("h1", areaHeadline || stationHeadline),
          h("p.muted", `${basis}.`, renderNewestOrigin(overview)),
        ),
        renderPollutantButtons([null, ...overview.pollutants], filter.pollutant || null, (name) =>
          stationList.updateFilter({ pollutant: name }),
        ),
      ),
      renderAreas(areas, bulletins, filter.pollutant),
      areaHeadline && h("h2.section-title", stationHeadline),
      renderFilterButtons(overview),
    );
    stationList.render(stations);
  }

  return { title: "Stations", element: h("div.stack", summary, stationList.element), refresh };
}
