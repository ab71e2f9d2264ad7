// What the views share. Routes are relative, so the page also works under a proxy's prefix.

/** @typedef {Node | string | null | undefined} Child */

/**
 * @template {Element} [T=HTMLElement]
 * @param {string} selector
 * @param {new () => T} [_type]
 */
export const $ = (selector, _type) => /** @type {T} */ (document.querySelector(selector));

/**
 * Children that are strings become text, never HTML.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Child | Child[])} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child) made.append(child);
  }
  return made;
}

/**
 * The second click of a double one is dropped, since it may land on a button that has taken the first one's place.
 * @param {string} text
 * @param {() => unknown} action
 * @param {string} [label]
 */
export function button(text, action, label) {
  const made = element("button", { type: "button", onclick: (event) => event.detail > 1 || action() }, text);
  return label ? Object.assign(made, { ariaLabel: label, title: label }) : made;
}

/** @param {() => string} text */
export function copyButton(text) {
  const made = button("Copy", async () => {
    made.textContent = (await copy(text())) ? "Copied" : "Could not copy";
  });
  return made;
}

/** @param {string} text */
async function copy(text) {
  if (navigator.clipboard) {
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  }
  // Browsers offer that only to localhost and HTTPS.
  const focused = /** @type {HTMLElement} */ (document.activeElement);
  const box = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  const hasCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  return hasCopied;
}

/**
 * Screen readers announce every change of a text, so only real ones are made.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Leaves the children that stay in their places alone, and with them the focus and the reader's selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) {
    if (!kept.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** In the server's own words. Without an answer, the status is 0. */
export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Resolves to a successful response.
 * @param {string} route
 * @param {string} key
 * @param {RequestInit} options
 */
export async function request(route, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(() => null);
  if (!response) throw new RequestError("The server does not answer.", 0);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new RequestError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

/** @param {unknown} error */
export const reason = (error) => (error instanceof Error ? error.message || error.name : String(error));

/** @param {number} value */
export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

/**
 * @param {number} part
 * @param {number} whole
 */
export const percent = (part, whole) => (whole ? (100 * part) / whole : 0);

/** @param {number} bytes */
export function size(bytes) {
  return bytes < 2 ** 30 ? `${number(bytes / 2 ** 20, 1)} MiB` : `${number(bytes / 2 ** 30, 1)} GiB`;
}
