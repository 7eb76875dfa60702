// The API client: token authentication, timeouts, downloads and request scheduling.

import { h } from "./dom.js";

const REQUEST_TIMEOUT_MS = 20_000;
const MIN_THROTTLE_MS = 5000;
const THROTTLE_DURATION_FACTOR = 10;
// Without a byte order mark, Excel misreads non-ASCII names such as 顺义.
const BYTE_ORDER_MARK = "\ufeff";

// Shared by concurrent requests, so that the dialog opens only once.
let pendingTokenPrompt = null;

function promptForToken() {
  const dialog = document.querySelector("#login");
  if (sessionStorage.token) {
    dialog.querySelector("#login-prompt").textContent = "That token was refused. Enter it again.";
  }
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const form = dialog.querySelector("form");
      if (form.checkValidity()) sessionStorage.token = form.token.value.trim();
      form.reset();
      pendingTokenPrompt = null;
      resolve();
    };
  });
}

/** Builds a query string, omitting null, undefined and empty values. An array repeats its key. */
export function buildQuery(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
}

/** Returns { status, headers, text }. The timeout includes the transfer of the body. */
export async function fetchText(url, headers = {}) {
  try {
    const response = await fetch(url, { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    return { status: response.status, headers: response.headers, text: await response.text() };
  } catch {
    throw new Error("The server is not answering.");
  }
}

export const buildApiUrl = (path, parameters) => `api/v1/${path}?${buildQuery(parameters)}`;

/** Sends a GET request. On status 401, prompts for the token and retries. */
async function sendRequest(path, parameters) {
  for (;;) {
    const token = sessionStorage.token;
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetchText(buildApiUrl(path, parameters), headers);
    if (response.status !== 401) return response;
    if (token === sessionStorage.token) await (pendingTokenPrompt ??= promptForToken());
  }
}

export function checkStatus(response) {
  if (response.status < 400) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  const detail = isJson && JSON.parse(response.text).detail;
  throw new Error(detail || `The server answered ${response.status}.`);
}

/** Returns the parsed response body, or null on status 404. Throws on any other error. */
export async function fetchJson(path, parameters = {}) {
  const response = await sendRequest(path, parameters);
  return response.status === 404 ? null : JSON.parse(checkStatus(response).text);
}

/** Returns every page of `path` as one CSV text. */
export async function fetchCsv(path, parameters) {
  const pages = [];
  let pageParameters = { ...parameters, format: "csv" };
  while (pageParameters) {
    const { text, headers } = checkStatus(await sendRequest(path, pageParameters));
    // Keep the header row of the first page only.
    pages.push(pages.length ? text.slice(text.indexOf("\n") + 1) : text);
    const nextQuery = headers.get("Link")?.match(/\?([^>]*)>/)?.[1];
    pageParameters = nextQuery && Object.fromEntries(new URLSearchParams(nextQuery));
  }
  return pages.join("");
}

function saveFile(fileName, type, ...parts) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  h("a", { href, download: `smogcast-${fileName}` }).click();
  URL.revokeObjectURL(href);
}

export const saveCsv = (fileStem, text) =>
  saveFile(`${fileStem}.csv`, "text/csv", BYTE_ORDER_MARK, text);

/** Returns the attributes of a link to an HTML route. A link cannot send a token, so it saves. */
export function buildPageLinkAttributes(fileStem, path, parameters) {
  async function savePage(event) {
    event.preventDefault();
    const { text } = checkStatus(await sendRequest(path, parameters));
    saveFile(`${fileStem}.html`, "text/html", text);
  }
  return { href: buildApiUrl(path, parameters), onclick: sessionStorage.token ? savePage : null };
}

/** Returns a function that calls `render(await load())` and discards out-of-order results. */
export function createRefresher(load, render) {
  let lastStartedId = 0;
  let lastRenderedId = 0;
  return async () => {
    const requestId = ++lastStartedId;
    const result = await load();
    if (requestId < lastRenderedId) return;
    lastRenderedId = requestId;
    render(result);
  };
}

/** Rate-limits an archive query. The interval grows with the duration of the previous call. */
export function throttle(load) {
  let nextAllowedAt = 0;
  return async () => {
    const startedAt = Date.now();
    if (startedAt < nextAllowedAt) return;
    await load();
    const durationMs = Date.now() - startedAt;
    nextAllowedAt = startedAt + Math.max(MIN_THROTTLE_MS, THROTTLE_DURATION_FACTOR * durationMs);
  };
}
