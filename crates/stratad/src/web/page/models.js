// The model's name or, on a server with several, the picker.

import { $, element, setText } from "./common.js";
import { setSetting, setting } from "./store.js";

/** @import { Status } from "./status.js" */

const picker = $("#model-picker", HTMLSelectElement);

/** The name for requests. A server with one model takes any. */
export const pickedModel = () => (picker.hidden ? undefined : picker.value);

/** Returns the status of the model that is picked. @param {Status} status */
export function showModels(status) {
  const all = Object.values(status.models ?? {});
  const names = all.filter(({ purpose }) => (purpose ?? "generation") === "generation").map(({ model }) => model);
  picker.hidden = !names.length;
  $("#model").hidden = !picker.hidden;
  $("#model").title = status.model;
  setText($("#model"), status.model);
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((value) => element("option", { value }, value)));
  }
  const wanted = [setting("model"), status.model, ...names].find((name) => names.includes(name));
  if (wanted && picker.value !== wanted) picker.value = wanted;
  return status.models?.[picker.value] ?? all[0] ?? status;
}

picker.addEventListener("change", () => setSetting("model", picker.value));
