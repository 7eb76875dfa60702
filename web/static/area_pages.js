// The list of areas, and one area's page.

import { fetchOpenAlerts, renderOpenAlerts } from "./alerts.js";
import { createRefresher, fetchCsv, fetchJson, saveCsv } from "./api.js";
import {
  describeAreaMethod,
  fetchLatestBulletins,
  renderAreaCard,
  renderBulletinLink,
} from "./area_cards.js";
import { renderEmptyState, renderPollutantButtons } from "./components.js";
import { h, patchChildren } from "./dom.js";
import {
  describeBasis,
  renderCurrentTile,
  renderDayTile,
  renderIndexCards,
} from "./forecast_cards.js";
import { fetchPage, renderPagination } from "./pagination.js";
import { createStationList, renderNewestOrigin } from "./station_list.js";

const PAGE_SIZE = 12;
const WORST_METHOD_NOTE =
  "The area's forecast can be above every station's, because any one of them may turn out high.";

export function createAreasPage(context) {
  const { index, state, setState } = context;
  const element = h("div.stack");
  const getQuery = () => ({ index: index.name, pollutant: state.pollutant });
  const saveAreas = async () => saveCsv("areas", await fetchCsv("areas", getQuery()));

  function selectPollutant(pollutant) {
    setState({ pollutant });
    refresh();
  }

  function renderPage([areas, overview, bulletins]) {
    const basis = describeBasis(
      index,
      areas.items.flatMap(({ days }) => days),
    );
    const hint = ["Add an ", h("code", "area"), " column to the stations file."];
    const cards = areas.items.map((area) =>
      renderAreaCard(index, area, bulletins, state.pollutant),
    );
    const pagination = renderPagination(context, areas, refresh);
    const pollutants = [null, ...overview.pollutants];
    patchChildren(
      element,
      h(
        "div.page-header",
        h("div", h("h1", "Areas"), h("p.muted", basis, renderNewestOrigin(overview))),
        renderPollutantButtons(pollutants, state.pollutant || null, selectPollutant),
        areas.total > 0 && h("button", { onclick: saveAreas }, "CSV"),
      ),
      areas.total
        ? h("div.card.bare", h("div.tiles.wide", cards), pagination)
        : h("div.card", renderEmptyState("No areas", hint)),
    );
  }

  const loadPage = () =>
    Promise.all([
      fetchPage(context, "areas", getQuery(), PAGE_SIZE),
      fetchJson("stations", { limit: PAGE_SIZE }),
      fetchLatestBulletins(),
    ]);
  const refresh = createRefresher(loadPage, renderPage);
  return { title: "Areas", element, refresh };
}

export function createAreaPage(context) {
  const { index, state } = context;
  const area = state.name ?? "";
  const summary = h("div.stack");
  const indexCards = h("div");
  const refresh = createRefresher(loadPage, renderPage);
  const stationList = createStationList(context, area, refresh);

  function loadPage() {
    const query = { area, index: index.name, pollutant: state.pollutant };
    return Promise.all([
      area && fetchJson("areas/outlook", query),
      stationList.load(),
      fetchLatestBulletins(),
      fetchOpenAlerts({ area }),
    ]);
  }

  function renderPage([outlook, stations, bulletins, alerts]) {
    stationList.element.hidden = !outlook;
    patchChildren(indexCards, outlook && renderIndexCards(index, outlook.days));
    if (!outlook) {
      patchChildren(summary, renderEmptyState("No such area", `No station is in “${area}”.`));
      return;
    }
    const { overview, filter } = stations;
    const subtitle = `${describeAreaMethod(outlook)}. ${describeBasis(index, outlook.days)}`;
    const dayTiles = outlook.days.map((day) => renderDayTile(index, day, outlook));
    const areaAlerts = alerts?.filter((alert) => alert.area);
    patchChildren(
      summary,
      h(
        "div.page-header",
        h("div", h("h1", area), h("p.muted", subtitle, renderNewestOrigin(overview))),
        renderPollutantButtons([null, ...overview.pollutants], filter.pollutant || null, (name) =>
          stationList.updateFilter({ pollutant: name }),
        ),
      ),
      h("div.tiles", dayTiles.length > 0 && [renderCurrentTile(index, outlook.now), dayTiles]),
      outlook.method === "worst" &&
        outlook.rated_station_count > 1 &&
        h("p.muted", WORST_METHOD_NOTE),
      renderBulletinLink(bulletins.get(area)),
      renderOpenAlerts(context, areaAlerts, overview.newest),
    );
    stationList.render(stations);
  }

  const element = h("div.stack", summary, indexCards, stationList.element);
  return { title: area, element, refresh };
}
