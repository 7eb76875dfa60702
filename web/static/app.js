// Routes on the URL fragment, and refreshes the current page when the activity revision changes.
// A page factory takes { index, indices, state, setState, getActivity }, and returns
// { title, element, refresh }.

import { createAlertsPage } from "./alerts.js";
import { fetchJson } from "./api.js";
import { createAreaPage, createAreasPage } from "./area_pages.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { createModelsPage } from "./models_page.js";
import { buildUrl, enterHistoryEntry, parseAddress, savePosition } from "./navigation.js";
import { createOverviewPage } from "./overview_page.js";
import { addDisplayColours } from "./ratings.js";
import { createReferencePage } from "./reference_page.js";
import { createRejectionsPage } from "./rejections_page.js";
import { createStationPage } from "./station_page.js";
import { loadVariableLabels } from "./variables.js";

const PAGES = new Map([
  ["", { create: createOverviewPage, section: "" }],
  ["station", { create: createStationPage, section: "" }],
  ["areas", { create: createAreasPage, section: "areas" }],
  ["area", { create: createAreaPage, section: "areas" }],
  ["alerts", { create: createAlertsPage, section: "alerts" }],
  ["models", { create: createModelsPage, section: "models" }],
  ["rejected", { create: createRejectionsPage, section: "rejected" }],
  ["api", { create: createReferencePage, section: "api" }],
]);
const IDLE_ROLE_MESSAGES = {
  forecaster: "No forecaster is serving, so these forecasts are not being renewed.",
  latest: "No daemon runs the role “latest”, so new forecasts do not reach this page.",
};
const POLL_INTERVAL_MS = 1500;
// The revision does not change when the archive catches up or a station becomes stale.
const MAX_REFRESH_INTERVAL_MS = 10_000;

const main = document.querySelector("main");
const indexSelect = document.querySelector("#index-select");
const alertCountBadge = document.querySelector("#open-alert-count");
const statusBanner = document.querySelector("#status-banner");
let indices, activity, currentPage, renderedActivity, refreshedAt;

const findIndex = (indexName) => indices.find(({ name }) => name === indexName);

function setStatusMessage(text) {
  if (statusBanner.textContent !== text) statusBanner.textContent = text;
  statusBanner.hidden = !text;
}

async function openPage() {
  if (!activity) return;
  savePosition();
  const { pageName, state } = parseAddress();
  const index = findIndex(state.index) ?? findIndex(indexSelect.value);
  // A level identifies a band only within its index.
  if (state.index && state.index !== index.name) state.level = null;
  state.index = indexSelect.value = index.name;
  const { setState, restorePosition } = enterHistoryEntry(pageName, state);
  const { create, section } = PAGES.get(pageName) ?? PAGES.get("");
  const isFirstPage = !currentPage;
  currentPage = create({ index, indices, state, setState, getActivity: () => activity });
  document.title = `${currentPage.title} · smogcast`;
  main.replaceChildren(currentPage.element);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === buildUrl(section) ? "page" : null;
  }
  if (!isFirstPage && document.activeElement !== indexSelect) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  await currentPage.refresh();
  restorePosition();
}

async function loadIndices() {
  const [definitions] = await Promise.all([fetchJson("indices"), loadVariableLabels()]);
  indices = definitions.map((index) => ({ ...index, bands: index.bands.map(addDisplayColours) }));
  indexSelect.append(...indices.map(({ name, title }) => h("option", { value: name }, title)));
  const initialIndex = findIndex(localStorage.index) ?? indices.find((index) => index.default);
  indexSelect.value = initialIndex.name;
  indexSelect.hidden = false;
}

async function pollActivity() {
  if (!indices) await loadIndices();
  activity = await fetchJson("activity");
  alertCountBadge.textContent = formatCount(activity.open_alerts);
  alertCountBadge.hidden = !activity.open_alerts;
  const isRefreshDue = Date.now() - refreshedAt > MAX_REFRESH_INTERVAL_MS;
  if (JSON.stringify(activity) !== renderedActivity || isRefreshDue) {
    await (currentPage ? currentPage.refresh() : openPage());
    [renderedActivity, refreshedAt] = [JSON.stringify(activity), Date.now()];
  }
  setStatusMessage(activity.idle_roles.map((role) => IDLE_ROLE_MESSAGES[role]).join(" "));
}

function handleError(error) {
  setStatusMessage(`${error.message} What is shown may be out of date.`);
  renderedActivity = null; // Forces a refresh on the next successful poll.
}

indexSelect.onchange = () => {
  const { pageName, state } = parseAddress();
  localStorage.index = indexSelect.value;
  location.hash = buildUrl(pageName, { ...state, index: indexSelect.value, level: null });
};
history.scrollRestoration = "manual";
onhashchange = openPage;
onpagehide = savePosition;
onunhandledrejection = (event) => {
  event.preventDefault();
  handleError(event.reason);
};

for (;;) {
  if (!document.hidden || !currentPage) await pollActivity().catch(handleError);
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
