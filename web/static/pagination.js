// Paginated lists, whose `offset` is part of the page's state.

import { fetchJson } from "./api.js";
import { renderButton } from "./components.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";

/**
 * Fetches the page at `state.offset`, or the last page if the list has shrunk below that.
 * Returns the response body with `offset` and `limit` added.
 */
export async function fetchPage({ state, setState }, path, parameters, limit) {
  const requestedOffset = state.offset;
  let offset = Math.max(parseInt(requestedOffset) || 0, 0);
  let page = await fetchJson(path, { ...parameters, limit, offset });
  while (offset > 0 && offset >= page.total) {
    offset = Math.max(Math.ceil(page.total / limit) - 1, 0) * limit;
    page = await fetchJson(path, { ...parameters, limit, offset });
  }
  if (state.offset === requestedOffset) setState({ offset: offset || null });
  return { ...page, offset, limit };
}

/** Takes a result of `fetchPage`. Returns null if one page holds every item. */
export function renderPagination({ setState }, { total, offset, limit }, refresh) {
  if (total <= limit && !offset) return null;

  async function goToOffset(targetOffset, button) {
    const list = button.closest(".card");
    setState({ offset: Math.max(targetOffset, 0) || null });
    await refresh();
    if (list.getBoundingClientRect().top < 0) list.scrollIntoView();
  }

  const renderStep = (label, step, isEnabled) =>
    renderButton(label, isEnabled, ({ target }) => goToOffset(offset + step, target));
  const [first, last] = [offset + 1, Math.min(offset + limit, total)].map(formatCount);
  return h(
    "div.pagination",
    { "data-key": "pagination" },
    h("span.muted", `${first}–${last} of ${formatCount(total)}`),
    renderStep("Previous", -limit, offset > 0),
    renderStep("Next", limit, offset + limit < total),
  );
}
