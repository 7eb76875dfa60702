// Loads everything that the station page shows about one forecast.

import { fetchOpenAlerts } from "./alerts.js";
import { fetchCsv, fetchJson, saveCsv } from "./api.js";
import { HOUR_MS } from "./format.js";

const PAST_HOURS = 72;

export const shiftTime = (time, hours) =>
  new Date(Date.parse(time) + hours * HOUR_MS).toISOString();

/** The archive lags the topic, so an origin that it lacks may be the latest forecast's. */
async function fetchRatedForecast(query, origin) {
  const archived = origin && (await fetchJson("forecasts/rated", { ...query, origin }));
  const rated = archived || (await fetchJson("forecasts/rated", query));
  return !origin || Date.parse(rated?.forecast.origin) === Date.parse(origin) ? rated : null;
}

/** Returns a Map from time in milliseconds to concentration, from the window or the archive. */
async function fetchMeasurements(station, pollutant, forecast) {
  const recent = await fetchJson("window", { station });
  const from = forecast && shiftTime(forecast.origin, -PAST_HOURS);
  if (!forecast || Date.parse(recent?.time[0]) <= Date.parse(from)) {
    return new Map(recent?.time.map((time, i) => [Date.parse(time), recent.values[pollutant][i]]));
  }
  const to = shiftTime(forecast.origin, forecast.quantiles.q50.length);
  const { items } = await fetchJson("readings", { station, from, to, limit: 500 });
  return new Map(items.map(({ time, values }) => [Date.parse(time), values[pollutant]]));
}

/** `state` has `id`, and optionally `pollutant` and `origin`. `station` is null if it is unknown. */
export async function loadStationData(index, state) {
  const { id, origin } = state;
  const query = { station: id, index: index.name };
  const overview = id && (await fetchJson("stations", query));
  const station = overview?.items?.[0];
  if (!station) return { station: null };
  const firstCurrent = Object.keys(station.statuses).find((n) => station.statuses[n] === "current");
  const pollutant = state.pollutant || firstCurrent || station.pollutant || "pm25";
  const [rated, alerts] = await Promise.all([
    fetchRatedForecast({ ...query, pollutant }, origin),
    fetchOpenAlerts({ station: station.station }),
  ]);
  const measuredByTime = await fetchMeasurements(station.station, pollutant, rated?.forecast);
  const newestOrigin = overview.newest;
  return { station, pollutant, origin, rated, alerts, measuredByTime, newestOrigin };
}

/** Saves exactly `forecast`, whether or not it is the latest or has been archived. */
export async function saveForecastCsv({ station, pollutant, origin }) {
  const query = { station, pollutant };
  let text = await fetchCsv("forecasts", { ...query, from: origin, to: origin });
  if (!text.includes(origin)) text = await fetchCsv("forecasts/latest", query);
  if (!text.includes(origin)) throw new Error("The forecast is not archived yet. Try again.");
  saveCsv(`${station}-${pollutant}-${origin.replaceAll(":", "")}`, text);
}

export async function saveReadingsCsv(station) {
  saveCsv(`${station}-readings`, await fetchCsv("window", { station }));
}
