// The models page: live skill against persistence, model versions and the decision log.

import { createRefresher, fetchJson, throttle } from "./api.js";
import { renderEmptyState, renderPollutantButtons, renderTable } from "./components.js";
import { h, patchChildren, s } from "./dom.js";
import {
  CONCENTRATION_UNIT,
  formatCount,
  formatDateTime,
  formatDecimal,
  formatPercent,
  formatPlural,
} from "./format.js";
import { buildUrl } from "./navigation.js";
import { fetchPage, renderPagination } from "./pagination.js";
import { buildPath, computeTicks, createLinearScale, observeWidth } from "./scales.js";
import { getVariableLabel } from "./variables.js";

const SKILL_PERIOD_DAYS = 30;
const PAGE_SIZE = 20;
const VERSION_HEADINGS = [
  "Version",
  "Trained on",
  "Error",
  "Persistence",
  "80% range held",
  "Hours",
];
const VERSION_FLAGS = ["champion", "pinned", "rolled_back", "damaged"];

/** The `group` of each score is its lead in hours. */
function renderLeadChart(width, scores) {
  const [height, left, bottom] = [260, 36, 236];
  const maxLead = Math.max(scores.at(-1).group, 6);
  const maxError =
    1.1 * Math.max(1, ...scores.flatMap((score) => [score.mae, score.persistence_mae]));
  const xScale = createLinearScale(0, maxLead, left, width - 14);
  const yScale = createLinearScale(0, maxError, bottom, 22);
  const buildMetricPath = (metric) =>
    buildPath(scores.map((score) => [xScale(score.group), yScale(score[metric])]));
  const tickHours = width > 600 ? 6 : 12;
  const leadTicks = Array.from({ length: maxLead / tickHours + 1 }, (_, i) => i * tickHours);
  return s(
    "svg",
    { width, height, role: "img", "aria-label": "Mean absolute error by lead" },
    s("text", { y: 11 }, CONCENTRATION_UNIT),
    computeTicks(0, maxError, 6).map((value) => [
      s("line.grid", { x1: left, x2: xScale(maxLead), y1: yScale(value), y2: yScale(value) }),
      s("text.anchor-end", { x: left - 6, y: yScale(value) + 4 }, value),
    ]),
    leadTicks.map((lead) => s("text.tick-label", { x: xScale(lead), y: bottom + 17 }, `${lead} h`)),
    s("path.baseline", { d: buildMetricPath("persistence_mae") }),
    s("path.median", { d: buildMetricPath("mae") }),
  );
}

const renderStatTile = (title, value, caption) =>
  h("section.card.tile", h("h2", title), h("div.stat-value", value), h("p.muted", caption));

/** Renders one version's `score`. Pooling versions would hide a bad champion behind a good one. */
export function renderSkillTiles({ hours, mae, persistence_mae: persistenceMae, coverage }) {
  const skill = 1 - mae / persistenceMae;
  const comparison = `${formatPercent(Math.abs(skill))} ${skill < 0 ? "more" : "less"} error`;
  return [
    renderStatTile(
      "Mean absolute error",
      `${formatDecimal(mae)} ${CONCENTRATION_UNIT}`,
      `Over ${formatPlural(hours, "forecast hour")}.`,
    ),
    renderStatTile(
      "Compared with persistence",
      persistenceMae ? comparison : "–",
      `Repeating the last value gave an error of ${formatDecimal(persistenceMae)}.`,
    ),
    renderStatTile(
      "The 80% range held",
      formatPercent(coverage),
      "Of the hours that were then measured.",
    ),
  ];
}

function renderVersionCells(version, scores) {
  const score = scores.find(({ group }) => group === version.name);
  const href = buildUrl("models", { pollutant: version.pollutant, model: version.name });
  const flags = VERSION_FLAGS.filter((flag) => version[flag]);
  const trainedUntil = version.trained_until ? `, to ${version.trained_until.slice(0, 10)}` : "";
  const scoreCells = score
    ? [
        formatDecimal(score.mae),
        formatDecimal(score.persistence_mae),
        formatPercent(score.coverage),
        formatCount(score.hours),
      ]
    : ["–", "–", "–", "–"];
  return [
    [
      h("a", { href }, h("strong", version.name)),
      flags.map((flag) => h(`span.tag.${flag}`, flag.replace("_", " "))),
      version.parent && h("div.muted", `from ${version.parent}`),
    ],
    formatPlural(version.stations, "station") + trainedUntil,
    ...scoreCells,
  ];
}

function renderDecisionItem({ time, action, version, reason, trigger }) {
  const footer = h("p.muted", `${formatDateTime(time)} · trigger: ${trigger}`);
  const body = h("div", h("strong", version), h("p", reason), footer);
  return h("li.tagged-item", h("span.tag", action), body);
}

export function createModelsPage(context) {
  const { state, setState } = context;
  const header = h("div.page-header");
  const tiles = h("div.tiles");
  const plot = h("div.plot");
  const lists = h("div.stack");
  const legend = h(
    "div.legend",
    h("span.legend-item.median", "smogcast"),
    h("span.legend-item.baseline", "Persistence"),
  );
  const chartCard = h(
    "section.card",
    { hidden: true },
    h("h2", "Error by hours ahead"),
    plot,
    legend,
  );
  const setDrawCallback = observeWidth(plot);
  const refresh = createRefresher(loadPage, renderPage);

  function selectPollutant(pollutant) {
    setState({ pollutant, model: null, offset: null });
    refresh();
  }

  async function loadPage() {
    const { pollutants } = await fetchJson("stations", { limit: 1 });
    const pollutant = state.pollutant || pollutants[0] || "pm25";
    const skillQuery = { pollutant, days: SKILL_PERIOD_DAYS, limit: 500 };
    const [modelScores, versions, decisions] = await Promise.all([
      fetchJson("skill", { ...skillQuery, by: "model" }),
      fetchJson("models", { pollutant }),
      fetchPage(context, "models/decisions", { pollutant }, PAGE_SIZE),
    ]);
    const champion = versions.items.find((version) => version.champion)?.name;
    const model = state.model || champion;
    const leadScores = model && (await fetchJson("skill", { ...skillQuery, by: "lead", model }));
    return { pollutants, pollutant, champion, model, modelScores, leadScores, versions, decisions };
  }

  function renderPage(page) {
    const { pollutant, champion, model, modelScores, leadScores, versions, decisions } = page;
    const subtitle = [
      model && [model === champion ? "The champion, " : "The version ", h("strong", model), ": "],
      `${getVariableLabel(pollutant)} forecasts of the last ${SKILL_PERIOD_DAYS} days, `,
      "against what was then measured.",
    ];
    patchChildren(
      header,
      h("div", h("h1", "Models"), h("p.muted", subtitle)),
      renderPollutantButtons(page.pollutants, pollutant, selectPollutant),
    );
    const score = modelScores.items.find(({ group }) => group === model);
    const emptyState = renderEmptyState(
      "Nothing is scored yet",
      "A forecast is scored as its hours are measured.",
    );
    patchChildren(tiles, score ? renderSkillTiles(score) : h("div.card", emptyState));
    chartCard.hidden = !leadScores?.total;
    if (leadScores?.total) {
      setDrawCallback((width) => patchChildren(plot, renderLeadChart(width, leadScores.items)));
    }
    const rows = versions.items.map((version) => renderVersionCells(version, modelScores.items));
    patchChildren(
      lists,
      h("section.card", h("h2", "Versions"), renderTable(VERSION_HEADINGS, rows)),
      h(
        "section.card.flush",
        h("div.toolbar", h("h2", "Decisions, and the gate's reasons")),
        h("ul", decisions.items.map(renderDecisionItem)),
        renderPagination(context, decisions, refresh),
      ),
    );
  }

  const element = h("div.stack", header, tiles, chartCard, lists);
  return { title: "Models", element, refresh: throttle(refresh) };
}
