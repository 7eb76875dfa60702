// The labels and explanations of stations that are not rated.

import { formatDateTime } from "./format.js";
import { getVariableLabel } from "./variables.js";

export const STATUS_LABELS = {
  faulty: "Faulty sensor",
  unconfirmed: "Unconfirmed",
  retracted: "Reading withdrawn",
  misdated: "Wrong clock",
  maintenance: "In maintenance",
  stale: "Stale",
  waiting: "Waiting for readings",
};

const CAUSE_DESCRIPTIONS = {
  jump: "rose suddenly, and no other reading confirms it yet",
  drop: "fell suddenly, and no other reading confirms it yet",
  stuck: "is stuck at one value",
  near_zero: "is stuck near zero",
  scale: "is hundreds of times its previous level, which suggests a wrong unit",
};

export function describeCause(health, pollutant) {
  const description = CAUSE_DESCRIPTIONS[health?.cause];
  return description && `${getVariableLabel(pollutant)} ${description}`;
}

/** Returns why a station whose status is not `current` has no rating. */
export function describeStatus({ status, health, pollutant, origin, timezone, no_forecast }) {
  switch (status) {
    case "waiting":
      return no_forecast
        ? `No forecast: ${no_forecast.reason}`
        : "A forecast needs readings for 24 of the last 72 hours";
    case "maintenance":
      return "Its readings are not used for now";
    case "stale":
      return `No forecast since ${formatDateTime(origin, timezone)}`;
    case "misdated":
      return `Its newest reading is dated ${formatDateTime(origin, timezone)}, in the future`;
    case "retracted":
      return "A reading behind its latest forecast was retracted or corrected";
    default:
      return describeCause(health, pollutant);
  }
}
