// The settings dialog, whose fields are kept in the browser.

import { $, storage } from "./common.js";

const KEY = "strata.settings";
const form = $("#settings form");

export const settings = {};

export function openSettings(field) {
  $("#settings").showModal();
  form.elements[field]?.focus();
}

/** The fields of a chat request that the user has set. */
export function requestOptions() {
  const numbers = ["temperature", "top_p", "max_tokens"].filter((name) => settings[name]);
  const options = Object.fromEntries(numbers.map((name) => [name, Number(settings[name])]));
  return { ...options, reasoning_effort: settings.reasoning_effort || null };
}

function read() {
  for (const field of form.querySelectorAll("[name]:valid")) settings[field.name] = field.value.trim();
  document.documentElement.style.colorScheme = settings.theme;
}

for (const field of form.querySelectorAll("[name]")) field.value = storage.get(KEY)?.[field.name] ?? "";
read();
form.addEventListener("input", () => {
  read();
  storage.set(KEY, settings);
});
$("#open-settings").addEventListener("click", () => openSettings());
