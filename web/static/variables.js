// Display labels of the measured variables. The server generates them from its variable registry.

import { checkStatus, fetchText } from "./api.js";

// `weather_forecast` is an input that has an attention weight, not a variable.
const labels = { weather_forecast: "Weather forecast" };

export async function loadVariableLabels() {
  Object.assign(labels, JSON.parse(checkStatus(await fetchText("variables.json")).text));
}

export const getVariableLabel = (name) => labels[name] ?? name;
export const formatVariableList = (names) => names.map(getVariableLabel).join(", ");
