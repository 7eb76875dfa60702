// Page state in the URL fragment, and the scroll position and focus of each history entry.

import { buildQuery } from "./api.js";

let entryId = null;

export function buildUrl(pageName, state = {}) {
  const query = String(buildQuery(state));
  return `#/${pageName}${query && "?"}${query}`;
}

export const buildStationUrl = (id, pollutant) => buildUrl("station", { id, pollutant });
export const buildAreaUrl = (name, pollutant) => buildUrl("area", { name, pollutant });

/** Returns { pageName, state }. The values of `state` are strings. */
export function parseAddress() {
  const [, pageName, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  return { pageName, state: Object.fromEntries(new URLSearchParams(query)) };
}

/** Saves the position of the history entry that is being left. */
export function savePosition() {
  if (!entryId) return;
  const href = document.activeElement.closest("main a")?.getAttribute("href");
  sessionStorage[`position:${entryId}`] = JSON.stringify({ scrollY, href });
}

/**
 * Starts the display of the current history entry. Returns { setState, restorePosition }.
 * `setState(changes)` updates `state` and the address, unless another entry has been opened since.
 */
export function enterHistoryEntry(pageName, state) {
  const id = (entryId = history.state?.id ?? `${Date.now()}-${Math.random()}`);

  function setState(changes) {
    Object.assign(state, changes);
    const isCurrent = id === entryId && id === history.state?.id;
    if (isCurrent) history.replaceState({ id }, "", buildUrl(pageName, state));
  }

  function restorePosition() {
    const position = JSON.parse(sessionStorage[`position:${id}`] ?? "null");
    if (!position || id !== entryId) return;
    const links = [...document.querySelectorAll("main a")];
    const link = links.find((element) => element.getAttribute("href") === position.href);
    link?.focus({ preventScroll: true });
    scrollTo(0, position.scrollY);
  }

  history.replaceState({ id }, "", buildUrl(pageName, state));
  return { setState, restorePosition };
}
