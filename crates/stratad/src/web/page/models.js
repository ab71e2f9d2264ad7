// On a server with several models: the picker, and the monitor's table of them.

import { $, element, number, storage } from "./common.js";

const KEY = "strata.model";
const picker = $("#model-picker");

/** The name for requests. A server with one model takes any. */
export const pickedModel = () => (picker.hidden ? undefined : picker.value);

/** Returns the status of the model that is picked. */
export function showModels(status) {
  const all = Object.values(status.models ?? {});
  const names = all.filter(({ purpose }) => (purpose ?? "generation") === "generation").map(({ model }) => model);
  picker.hidden = !names.length;
  $("#model").hidden = !picker.hidden;
  $("#model").textContent = $("#model").title = status.model;
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    const wanted = [picker.value, storage.get(KEY), status.model, names[0]].find((name) => names.includes(name));
    picker.replaceChildren(...names.map((value) => element("option", { value, selected: value === wanted }, value)));
  }
  $("#models").hidden = !all.length;
  const body = element("tbody", {}, all.map(row));
  if (!body.isEqualNode($("#models tbody"))) $("#models tbody").replaceWith(body);
  return status.models?.[pickedModel()] ?? all[0] ?? status;
}

function row({ model, state, purpose, running, queued, totals, last_error }) {
  const counts = [running.length, queued, totals.prompt_tokens, totals.generated_tokens].map((count) => number(count));
  const cells = [model, state === "failed" ? `failed: ${last_error}` : state, purpose ?? "", ...counts];
  return element(
    "tr",
    {},
    cells.map((text) => element("td", {}, text)),
  );
}

picker.addEventListener("change", () => storage.set(KEY, picker.value));
