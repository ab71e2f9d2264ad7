// Messages about the page itself, which stay until they are closed.

import { $, button, element } from "./common.js";

const MAX_TOASTS = 3;
const toasts = $("#toasts");

/**
 * @param {string} text
 * @param {() => unknown} [undo]
 */
export function tell(text, undo) {
  if (!undo && [...toasts.children].some((toast) => toast.firstChild?.textContent === text)) return;
  const toast = element("p", {}, element("span", {}, text));
  if (undo) {
    const undoOnce = () => {
      toast.remove();
      undo();
    };
    toast.append(button("Undo", undoOnce));
  }
  toast.append(button("×", () => toast.remove(), "Close"));
  toasts.append(toast);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild?.remove();
}
