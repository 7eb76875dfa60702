// The controls that select one of a station's forecasts by its origin.

import { renderButton } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatDateTime } from "./format.js";

/** Returns { element, update }. `onSelect` receives an origin, or null for the latest forecast. */
export function createOriginPicker(onSelect) {
  let origins = [];
  let timeZone;
  const buttons = h("div.steps");
  const slider = h("input", {
    type: "range",
    disabled: true,
    "aria-label": "Earlier forecasts",
    oninput: () => showPosition(slider.valueAsNumber),
    onchange: () => selectPosition(slider.valueAsNumber),
  });
  const label = h("span.origin-label");

  function showPosition(position) {
    slider.value = position;
    slider.ariaValueText = label.textContent = formatDateTime(origins[position], timeZone);
    const lastPosition = origins.length - 1;
    const renderStep = (text, target) => {
      const isEnabled = target >= 0 && target <= lastPosition && target !== position;
      return renderButton(text, isEnabled, () => selectPosition(target));
    };
    patchChildren(
      buttons,
      renderStep("Earlier", position - 1),
      renderStep("Later", position + 1),
      renderStep("Latest", lastPosition),
    );
  }

  function selectPosition(position) {
    showPosition(position);
    onSelect(position < origins.length - 1 ? origins[position] : null);
  }

  /** `selectedOrigin` is null for the last of `availableOrigins`, which may repeat. */
  function update(availableOrigins, selectedOrigin, stationTimeZone) {
    if (slider.matches(":active")) return; // A refresh must not interrupt a drag.
    origins = [...new Set([...availableOrigins, selectedOrigin])].filter(Boolean).sort();
    timeZone = stationTimeZone;
    slider.max = origins.length - 1;
    slider.disabled = origins.length < 2;
    showPosition(selectedOrigin ? origins.indexOf(selectedOrigin) : origins.length - 1);
  }

  return { element: h("div.origin-picker", buttons, slider, label), update };
}
