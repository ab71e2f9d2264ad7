// What the chat and the monitor share. Routes are relative, so the page also works under a proxy's prefix.

export const $ = (selector) => document.querySelector(selector);

/** Children that are strings become text, never HTML. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined));
  return made;
}

/** Resolves to a successful response. Otherwise throws the server's own words, with its `status`. */
export async function request(route, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

/** What is kept in the browser. It may be full, turned off or damaged. */
export const storage = {
  keys: () => attempt(() => Object.keys(localStorage), []),
  get: (key) => attempt(() => JSON.parse(localStorage.getItem(key)), null),
  set: (key, value) => attempt(() => (localStorage.setItem(key, JSON.stringify(value)), true), false),
  remove: (key) => attempt(() => localStorage.removeItem(key)),
};

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

export function size(bytes) {
  return bytes < 2 ** 30 ? `${number(bytes / 2 ** 20, 1)} MiB` : `${number(bytes / 2 ** 30, 1)} GiB`;
}
