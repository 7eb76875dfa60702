// Lists of alerts: the alerts page, and the open alerts on a station's or an area's page.

import { renderOpenAlert, renderPastMessage } from "./alert_items.js";
import { createRefresher, fetchJson } from "./api.js";
import { renderEmptyState } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { buildUrl } from "./navigation.js";
import { fetchPage, renderPagination } from "./pagination.js";

const PAGE_SIZE = 25;
const MAX_PAGE_SIZE = 500;

function renderAlerterNotice({ getActivity }) {
  const text = "No alerter is running, so alerts are not being raised, updated or cleared.";
  return !getActivity().alerter_running && h("p.notice.alerter-notice", text);
}

/** Returns the open alerts that match `filter`, or null if the request fails. */
export const fetchOpenAlerts = (filter) =>
  fetchJson("alerts", { ...filter, limit: MAX_PAGE_SIZE }).then(
    ({ items }) => items,
    () => null,
  );

/** Renders a result of `fetchOpenAlerts`, for a page that shows the latest forecast. */
export function renderOpenAlerts(context, alerts, newestOrigin) {
  if (!alerts) return h("p.notice", "The alerts cannot be read just now.");
  const items = alerts.map((alert) => renderOpenAlert(context, alert, newestOrigin, null));
  return items.length > 0 && [renderAlerterNotice(context), h("ul.card.flush", items)];
}

async function loadOpenItems(context, alerts) {
  const query = { index: context.index.name, limit: MAX_PAGE_SIZE };
  const station = [...new Set(alerts.filter(({ area }) => !area).map((alert) => alert.station))];
  const [overview, areas] = await Promise.all([
    fetchJson("stations", { ...query, station, limit: station.length || 1 }),
    alerts.some(({ area }) => area) && fetchJson("areas", query),
  ]);
  return alerts.map((alert) => {
    const subject = alert.area
      ? areas.items.find(({ area }) => area === alert.area.name)
      : overview.items.find((item) => item.station === alert.station);
    return renderOpenAlert(context, alert, overview.newest, subject);
  });
}

async function loadPastItems(alerts) {
  const [overview, openAlerts] = await Promise.all([
    fetchJson("stations", { limit: 1 }),
    fetchJson("alerts", { limit: MAX_PAGE_SIZE }),
  ]);
  const openEpisodes = new Set(openAlerts.items.map(({ episode }) => episode));
  const mayBeOpen = ({ episode }) => openEpisodes.has(episode) || Boolean(openAlerts.next);
  return alerts.map((alert) => renderPastMessage(alert, overview.newest, mayBeOpen(alert)));
}

export function createAlertsPage(context) {
  const history = "history" in context.state;
  if (history) context.setState({ history: true });
  const title = history ? "Alert messages" : "Open alerts";
  const subtitle = history
    ? [
        "As they were published, newest first. ",
        h("a", { href: buildUrl("alerts") }, "Open alerts"),
      ]
    : [
        "Newest first. ",
        h("a", { href: buildUrl("alerts", { history: true }) }, "All recent messages"),
      ];
  const element = h("div.stack");

  async function loadPage() {
    const page = await fetchPage(context, "alerts", { history }, PAGE_SIZE);
    return [page, await (history ? loadPastItems(page.items) : loadOpenItems(context, page.items))];
  }

  function renderPage([page, listItems]) {
    const heading = h("h1", title, " ", h("span.muted", formatCount(page.total)));
    const hint = "A rule raises one when bad air becomes likely.";
    patchChildren(
      element,
      h("div", heading, h("p.muted", subtitle)),
      renderAlerterNotice(context),
      h(
        "section.card.flush",
        { "data-key": "list" },
        listItems.length ? h("ul", listItems) : renderEmptyState("No alerts", hint),
        renderPagination(context, page, refresh),
      ),
    );
  }

  const refresh = createRefresher(loadPage, renderPage);
  return { title, element, refresh };
}
