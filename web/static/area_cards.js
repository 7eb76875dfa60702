// An area's outlook as a card, and the link to its bulletin.

import { buildPageLinkAttributes, fetchJson } from "./api.js";
import { h } from "./dom.js";
import { renderDayOutlook } from "./forecast_cards.js";
import { formatCount, formatDate, formatDateTime, formatPlural } from "./format.js";
import { buildAreaUrl } from "./navigation.js";

const MAX_BULLETINS = 500;

/** Returns a Map by area. It is empty if the request fails, as the outlooks do not depend on it. */
export async function fetchLatestBulletins() {
  const page = await fetchJson("bulletins", { limit: MAX_BULLETINS }).catch(() => null);
  return new Map(page?.items.map((bulletin) => [bulletin.area, bulletin]));
}

export function describeAreaMethod({ method, station_count: count, rated_station_count: rated }) {
  if (!rated) return `No current forecast from its ${formatPlural(count, "station")}`;
  const stations = rated === 1 ? "One station" : `The ${method} of ${formatCount(rated)} stations`;
  return stations + (rated < count ? `; ${formatCount(count - rated)} without a forecast` : "");
}

/** A bulletin has its own forecast, so this shows only its time and the overridden categories. */
export function renderBulletinLink(bulletin) {
  if (!bulletin) return null;
  const { area, date, days, origin, timezone, index_title: indexTitle } = bulletin;
  const path = `bulletins/${encodeURIComponent(area)}`;
  const link = buildPageLinkAttributes(`${area}-${date}`, path, { date, format: "html" });
  const overrides = days
    .filter(({ override }) => override)
    .map(({ date: day, override: { author, category, note } }) =>
      h("p.notice", `${author} set ${formatDate(day)} to “${category}” (${indexTitle}): ${note}`),
    );
  const caption = h("span.muted", ` · forecast from ${formatDateTime(origin, timezone)}`);
  return h(
    "div.bulletin",
    h("p", h("a", link, `Bulletin of ${formatDate(date)}`), caption),
    overrides,
  );
}

/** `bulletins` is a result of `fetchLatestBulletins`. */
export function renderAreaCard(index, outlook, bulletins, pollutant) {
  const link = h("a", { href: buildAreaUrl(outlook.area, pollutant) }, outlook.area);
  const days = outlook.days.map((day) => h("div.tile.day", renderDayOutlook(index, day, outlook)));
  return h(
    "section.card.area-card",
    { "data-key": outlook.area },
    h("div.toolbar", h("h2.area-name", link), h("p.muted", describeAreaMethod(outlook))),
    h("div.area-days", days),
    renderBulletinLink(bulletins.get(outlook.area)),
  );
}
