// Generic UI components.

import { h } from "./dom.js";
import { getVariableLabel } from "./variables.js";

export const renderMeter = (fraction) =>
  h("span.meter", h("span", { style: `width: ${100 * fraction}%` }));

export const renderEmptyState = (title, ...content) =>
  h("div.empty-state", h("strong", title), h("p", ...content));

export const renderCard = (title, subtitle, body) =>
  h("section.card", h("h2", title), h("p.muted", subtitle), body);

/** Uses `aria-disabled`, because a button that becomes `disabled` loses the keyboard focus. */
export function renderButton(label, isEnabled, onclick) {
  const attributes = isEnabled ? { onclick } : { "aria-disabled": "true" };
  return h("button", attributes, label);
}

export function renderTable(headings, rows, className = "data-table") {
  const headerCells = headings.map((text) => h("th", { scope: "col" }, text));
  const renderCell = (content, column) => h("td", { "data-label": headings[column] }, content);
  const bodyRows = rows.map((cells) => h("tr", cells.map(renderCell)));
  const table = h(`table.${className}`, h("thead", h("tr", headerCells)), h("tbody", bodyRows));
  return h("div.table-scroll", table);
}

/** A null among `pollutants` means all of them. Returns null if there is no choice. */
export function renderPollutantButtons(pollutants, selected, onSelect) {
  const choices = [...new Set([...pollutants, selected])];
  if (choices.filter(Boolean).length < 2 && (!selected || choices.length < 2)) return null;
  const buttons = choices.map((name) =>
    h(
      "button",
      { "aria-pressed": String(name === selected), onclick: () => onSelect(name) },
      name ? getVariableLabel(name) : "All",
    ),
  );
  const attributes = { role: "group", "aria-label": "Pollutant", "data-key": "pollutants" };
  return h("div.segmented", attributes, buttons);
}
