// One alert in a list. A message is published only on a significant change, so its numbers age: an
// open alert shows its condition and the latest forecast, and the message only on request.

import { h } from "./dom.js";
import { CONCENTRATION_UNIT, formatDate, formatDateTime, HOUR_MS } from "./format.js";
import { buildAreaUrl, buildStationUrl } from "./navigation.js";
import { findLevel, renderDayLabel, renderRating } from "./ratings.js";
import { STATUS_LABELS } from "./statuses.js";
import { getVariableLabel } from "./variables.js";

const buildSubjectUrl = ({ area, station, outlook }) =>
  area ? buildAreaUrl(area.name) : buildStationUrl(station, outlook?.pollutant);

/** Returns the time up to which the alert's subject has been measured, in milliseconds. */
function getElapsedTime(alert, newestOrigin) {
  const isReplayed = Date.parse(alert.expires) <= Date.parse(alert.issued_at);
  const eventTime = Math.max(Date.parse(alert.origin), Date.parse(newestOrigin) || 0);
  return isReplayed ? eventTime : Math.max(eventTime, Date.now());
}

/** Returns the rule's category, with the index's title if that is not `displayedIndex`. */
function formatCondition(outlook, indices, displayedIndex) {
  const { threshold, min_category: minCategory, pollutant = "pm25" } = outlook;
  const index = indices.find(({ name }) => name === outlook.index);
  const suffix = index === displayedIndex ? "" : ` (${index?.title ?? outlook.index})`;
  if (minCategory) return `“${minCategory}” or worse${suffix}`;
  const limit = `${getVariableLabel(pollutant)} above ${threshold} ${CONCENTRATION_UNIT}`;
  // `category` is null unless the rule averages as the index does.
  const level = index && outlook.category ? findLevel(index, pollutant, threshold + 1e-6) : null;
  return level === null ? limit : `“${index.bands[level].name}” or worse${suffix}, ${limit}`;
}

/** Returns the part of the period at risk that follows `elapsedTime`, or all if it is over. */
function formatPeriod({ outlook, timezone }, elapsedTime) {
  const [start, end] = [outlook.start, outlook.end].map(Date.parse);
  const first = elapsedTime < end ? Math.max(start, elapsedTime) : start;
  const labels =
    outlook.averaging === "hourly"
      ? [first - ((first - start) % HOUR_MS), end].map((time) => formatDateTime(time, timezone))
      : [first, end - 1].map((time) => formatDate(time, timezone));
  return [...new Set(labels)].join(" to ");
}

function renderLatestForecast(index, subject) {
  if (!subject?.days.length) {
    const label = STATUS_LABELS[subject?.status];
    return h("p.muted", `No current forecast${label ? `: ${label.toLowerCase()}` : ""}.`);
  }
  const days = subject.days.map((day) =>
    h("div", h("div.day-label", renderDayLabel(day.date, subject)), renderRating(index, day)),
  );
  return [h("p.muted", `Latest forecast, ${index.title}`), h("div.latest-days", days)];
}

function renderItem(alert, tag, headline, body) {
  const link = h("a", { href: buildSubjectUrl(alert) }, headline);
  return h("li.tagged-item", h(`span.tag.${tag}`, tag), h("div", link, body));
}

const formatSource = ({ rule, issued_at: issuedAt, timezone }) =>
  `Rule “${rule}” · issued ${formatDateTime(issuedAt, timezone)}`;

/** `subject` is the station's or area's outlook. Null omits it, where the page already shows it. */
export function renderOpenAlert({ index, indices }, alert, newestOrigin, subject) {
  const { outlook } = alert;
  let item;
  if (outlook) {
    const elapsedTime = getElapsedTime(alert, newestOrigin);
    const condition = formatCondition(outlook, indices, index);
    const period = formatPeriod(alert, elapsedTime);
    const message = h(
      "details",
      h("summary", "Last message"),
      h("p", `${alert.headline}. ${alert.description}`),
      h("p.muted", formatSource(alert)),
    );
    item = renderItem(
      alert,
      elapsedTime < Date.parse(outlook.end) ? "open" : "over",
      `${alert.name ?? alert.station}: alert for ${condition}, ${period}`,
      [subject !== null && renderLatestForecast(index, subject), message],
    );
  } else {
    const body = [h("p", alert.description), h("p.muted", formatSource(alert))];
    item = renderItem(alert, "open", alert.headline, body);
  }
  item.dataset.key = alert.episode;
  return item;
}

/** Renders a message as it was published. `isEpisodeOpen` is false once a later one closed it. */
export function renderPastMessage(alert, newestOrigin, isEpisodeOpen) {
  const { outlook, status } = alert;
  const hasExpired = outlook && getElapsedTime(alert, newestOrigin) >= Date.parse(outlook.end);
  const isOver = ["raised", "updated"].includes(status) && (hasExpired || !isEpisodeOpen);
  const body = [h("p", alert.description), h("p.muted", formatSource(alert))];
  const tag = alert.cancellation ? "cancelled" : status;
  const item = renderItem(alert, isOver ? "over" : tag, alert.headline, body);
  item.dataset.key = alert.id;
  return item;
}
