// The settings dialog.

import { $, RequestError, request } from "./common.js";
import { follow, setSetting, setting } from "./store.js";
import { tell } from "./toast.js";

const NUMBERS = ["temperature", "top_p", "max_tokens"];
const dialog = $("#settings", HTMLDialogElement);
const form = $("#settings form", HTMLFormElement);
const keyField = $("#settings [name=key]", HTMLInputElement);
const fields = /** @type {NodeListOf<HTMLInputElement>} */ (form.querySelectorAll("[name]"));
/** Those that were edited and not yet saved. @type {Set<HTMLInputElement>} */
const edited = new Set();

export function askForKey() {
  dialog.showModal();
  keyField.focus();
}

/** The fields of a chat request that the user has set. */
export function requestOptions() {
  const options = Object.fromEntries(NUMBERS.filter(setting).map((name) => [name, Number(setting(name))]));
  return { ...options, reasoning_effort: setting("reasoning_effort") || null };
}

function draw() {
  for (const field of fields) {
    if (!edited.has(field) && field.value.trim() !== setting(field.name)) field.value = setting(field.name);
  }
  document.documentElement.style.colorScheme = setting("theme");
}

/** @param {HTMLInputElement} field */
function save(field) {
  if (field.validity.valid && edited.delete(field)) setSetting(field.name, field.value.trim());
}

for (const field of fields) {
  field.addEventListener("input", () => {
    edited.add(field);
    field.setCustomValidity("");
    // Half of a number is another number, so those wait.
    if (field.type !== "number" && field !== keyField) save(field);
  });
  if (field !== keyField) field.addEventListener("change", () => save(field));
}
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const failure = await request("status", keyField.value.trim(), { signal: AbortSignal.timeout(3000) }).catch(
    (error) => error,
  );
  if (!(failure instanceof RequestError && failure.status === 401)) return dialog.close();
  keyField.setCustomValidity("The server does not accept this key.");
  keyField.reportValidity();
  $("#key-problem").hidden = false;
});
dialog.addEventListener("close", () => {
  for (const field of edited) {
    save(field);
    const label = field.labels?.[0].firstChild?.textContent?.trim();
    if (edited.delete(field)) tell(`${label} was not changed: ${field.validationMessage}`);
  }
  keyField.setCustomValidity("");
  $("#key-problem").hidden = true;
  draw();
});
$("#open-settings").addEventListener("click", () => dialog.showModal());
follow(draw);
draw();
