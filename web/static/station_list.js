// The searchable station table beside its map, for the whole network or one area.

import { fetchCsv, fetchJson, saveCsv } from "./api.js";
import { renderEmptyState } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatDateTime, HOUR_MS } from "./format.js";
import { fetchPage, renderPagination } from "./pagination.js";
import { createStationMap } from "./station_map.js";
import { renderStationTable } from "./station_table.js";

const PAGE_SIZE = 25;
const CSV_PAGE_SIZE = 500;

/** Names the forecasts in an `overview`, the response of the `stations` route. */
export function renderNewestOrigin({ newest: newestOrigin, items }) {
  if (!newestOrigin) return null;
  const timeZones = new Set(items.filter(({ origin }) => origin).map(({ timezone }) => timezone));
  const timeZone = timeZones.size === 1 ? [...timeZones][0] : "UTC";
  return [
    ` Latest forecasts, from ${formatDateTime(newestOrigin, timeZone)} (${timeZone}).`,
    Date.now() - new Date(newestOrigin) > 24 * HOUR_MS && h("span.tag", "past data"),
  ];
}

function renderNoStations(overview) {
  if (Object.values(overview.by_status).some(Boolean)) {
    return renderEmptyState("No station matches", "Change the search or the filter.");
  }
  const methods = [h("code", "smogcast replay"), " or ", h("code", "POST /api/v1/readings")];
  return renderEmptyState(
    "No stations yet",
    "Send readings with ",
    methods,
    ". The 24th brings a forecast.",
  );
}

/**
 * Returns { element, load, render, updateFilter }. `refresh` must call `render(await load())`, whose
 * argument is { overview, points, filter }. `area` is null for the whole network.
 */
export function createStationList(context, area, refresh) {
  const { index, state, setState } = context;
  const tableContainer = h("div");
  const stationMap = createStationMap(context);
  const searchInput = h("input", {
    type: "search",
    placeholder: "Search stations",
    "aria-label": "Search stations",
    maxlength: 200,
    value: state.search,
    oninput: () => updateFilter({ search: searchInput.value, view: null }),
  });

  function getFilter() {
    const { search, station, status, level, pollutant, order = "tomorrow" } = state;
    return { search, station, status, level, pollutant, order, area, index: index.name };
  }

  function updateFilter(changes) {
    setState({ offset: null, ...changes });
    refresh();
  }

  async function load() {
    const filter = getFilter();
    const [overview, points] = await Promise.all([
      fetchPage(context, "stations", filter, PAGE_SIZE),
      fetchJson("map", { ...filter, order: null }),
    ]);
    return { overview, points, filter };
  }

  function render({ overview, points, filter }) {
    patchChildren(
      tableContainer,
      overview.items.length
        ? renderStationTable(index, overview.items, filter, (order) => updateFilter({ order }))
        : renderNoStations(overview),
      renderPagination(context, overview, refresh),
    );
    stationMap.update(points);
  }

  const onclick = async () =>
    saveCsv("stations", await fetchCsv("stations", { ...getFilter(), limit: CSV_PAGE_SIZE }));
  const toolbar = h("div.toolbar", searchInput, h("button", { onclick }, "CSV"));
  const tableCard = h("section.card.flush", toolbar, tableContainer);
  return { element: h("div.overview", tableCard, stationMap.element), load, render, updateFilter };
}
