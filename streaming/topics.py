"""Topic names, without the deployment's prefix."""

from typing import Final

READINGS: Final = "readings"
FORECASTS: Final = "forecasts"
ALERTS: Final = "alerts"
REJECTED: Final = "rejected"
BULLETINS: Final = "bulletins"
AREAS: Final = "areas"
"""Internal: forecasts that are keyed again by area, and overrides and cancellations to apply."""
RETENTION_DAYS: Final = {
    READINGS: 35,
    FORECASTS: 7,
    ALERTS: 35,
    REJECTED: 35,
    BULLETINS: 35,
    AREAS: 7,
}
"""Windows and alert episodes last up to 30 days, and are rebuilt from readings and alerts."""
FORECASTER: Final = "forecaster"
"""The name of the stage that reads READINGS and writes FORECASTS and REJECTED."""
AREA_ALERTER: Final = "alerter-areas"
"""The name of the stage that reads AREAS and writes ALERTS and BULLETINS."""
DELIVERED_TOPICS: Final = (ALERTS, BULLETINS)
