// The API reference page, rendered from the OpenAPI document.

import { checkStatus, fetchText } from "./api.js";
import { h, patchChildren } from "./dom.js";

const renderInlineCode = (text = "") =>
  text.split("`").map((segment, i) => (i % 2 ? h("code", segment) : segment));

function renderParameter({ name, required, description, schema }) {
  const choices = (schema.anyOf?.[0] ?? schema.items ?? schema).enum;
  const sentences = [
    required && "Required.",
    description,
    choices && `One of ${choices.join(", ")}.`,
    String(schema.default ?? "") && `By default, ${schema.default}.`,
  ];
  return [h("dt", h("code", name)), h("dd", renderInlineCode(sentences.filter(Boolean).join(" ")))];
}

function formatCurlCommand(path, example) {
  const quoteArgument = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const options = [
    `curl ${quoteArgument(new URL(`.${path}`, location).href)}`,
    sessionStorage.token && '-H "Authorization: Bearer $SMOGCAST_TOKEN"',
    "-H 'Content-Type: application/json'",
    `-d ${quoteArgument(JSON.stringify(example))}`,
  ];
  return options.filter(Boolean).join(" \\\n  ");
}

function renderOperation(path, method, { description, parameters = [], requestBody }) {
  const example = requestBody?.content["application/json"]?.example;
  return h(
    "li.route",
    h("h2", h("span.tag", method), " ", h("code", path)),
    h("p", renderInlineCode(description)),
    parameters.length > 0 && h("dl", parameters.map(renderParameter)),
    example && h("pre", formatCurlCommand(path, example)),
  );
}

export function createReferencePage() {
  const element = h("div.stack");

  async function refresh() {
    if (element.firstChild) return;
    const { info, paths } = JSON.parse(checkStatus(await fetchText("openapi.json")).text);
    const listItems = Object.entries(paths).map(([path, operations]) =>
      Object.entries(operations).map(([method, operation]) =>
        renderOperation(path, method, operation),
      ),
    );
    const link = h("a", { href: "openapi.json" }, "openapi.json");
    const subtitle = h("p.muted", `${info.summary} The schemas are in `, link, ".");
    patchChildren(element, h("div", h("h1", "HTTP API"), subtitle), h("ul.card.flush", listItems));
  }
  return { title: "API", element, refresh };
}
