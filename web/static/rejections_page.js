// The page of rejected messages.

import { createRefresher } from "./api.js";
import { renderEmptyState } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatCount, formatDateTime } from "./format.js";
import { buildUrl } from "./navigation.js";
import { fetchPage, renderPagination } from "./pagination.js";

const PAGE_SIZE = 50;
const MAX_ITEMS_PER_STATION = 3;

function renderRejectionItem(rejection, isGrouped) {
  const { reason, topic, partition, offset, message, message_base64: base64Message } = rejection;
  const { station, station_count: stationCount } = rejection;
  const details = [
    station,
    formatDateTime(rejection.rejected_at),
    `${topic}, partition ${partition}, offset ${offset}`,
    base64Message && "not UTF-8, shown as Base64",
    rejection.truncated && "cut short",
  ];
  const payload = message ?? base64Message;
  const href = buildUrl("rejected", station ? { station } : { all: true });
  const linkText = `All ${formatCount(stationCount)} from ${station ?? "unknown stations"}`;
  const hasMore = isGrouped && stationCount > MAX_ITEMS_PER_STATION;
  const link = hasMore && [" · ", h("a", { href }, linkText)];
  return h(
    "li.rejection",
    { "data-key": `${partition}-${offset}` },
    h("strong", reason),
    payload && h("pre", { tabindex: 0 }, payload),
    h("p.muted", details.filter(Boolean).join(" · "), link),
  );
}

export function createRejectionsPage(context) {
  const { station, all } = context.state;
  const isGrouped = !station && !all;
  const element = h("div.stack");
  const subtitle = [
    "Messages that the forecaster could not use, in whole or in part. ",
    isGrouped
      ? `The newest ${MAX_ITEMS_PER_STATION} of each station.`
      : h("a", { href: buildUrl("rejected") }, "Each station's newest"),
  ];

  function renderPage(page) {
    const listItems = page.items.map((rejection) => renderRejectionItem(rejection, isGrouped));
    const emptyState = renderEmptyState("Nothing was rejected", "Every message could be used.");
    const heading = h("h1", "Rejected messages", station && ` from ${station}`);
    patchChildren(
      element,
      h("div", heading, h("p.muted", subtitle)),
      h(
        "section.card.flush",
        listItems.length ? h("ul", listItems) : emptyState,
        renderPagination(context, page, refresh),
      ),
    );
  }

  const query = { station, per_station: isGrouped ? MAX_ITEMS_PER_STATION : null };
  const loadPage = () => fetchPage(context, "rejected", query, PAGE_SIZE);
  const refresh = createRefresher(loadPage, renderPage);
  return { title: "Rejected messages", element, refresh };
}
