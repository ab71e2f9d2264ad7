// Switches between the views, and follows the daemon's state.

import "./composer.js";
import "./sidebar.js";
import { chats, NEW, open, openChat } from "./chats.js";
import { $, number, percent, RequestError, reason, request, setText, size } from "./common.js";
import { showModels } from "./models.js";
import { clearMonitor, drawMonitor, record } from "./monitor.js";
import { askForKey } from "./settings.js";
import { setting } from "./store.js";

/** @import { Status } from "./status.js" */

const INTERVAL_MS = 1000;
let hasAskedForKey = false;
let isWatchingLoad = false;
/** Why the daemon is about to exit, if it has said. */
let lastWords = "";
/** The failure that is shown, and the one that the reader has closed. */
let failure = "";
let dismissed = "";

/** @param {string} route */
async function get(route, limitMs = 10_000) {
  return (await request(route, setting("key"), { signal: AbortSignal.timeout(limitMs) })).json();
}

function showView() {
  const view = location.hash === "#monitor" ? "monitor" : "chat";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const link of $("nav").querySelectorAll("a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

/**
 * @param {string} state
 * @param {Status["progress"]} progress
 */
function showState(state, problem = "", progress = null) {
  setText($("#state"), state);
  $("#state").dataset.state = problem && state === "ready" ? "troubled" : state;
  setText($("#problem span"), problem);
  $("#problem").hidden = !problem;
  $("#problem button").hidden = !["ready", "unloaded"].includes(state);
  $("#notice").hidden = !progress;
  if (!progress) return;
  const { stage, done_bytes, total_bytes } = progress;
  const part = percent(done_bytes, total_bytes);
  setText($("#notice span"), stage);
  setText($("#notice small"), total_bytes ? `${size(done_bytes)} of ${size(total_bytes)}, ${number(part)}%` : "");
  Object.assign($("#notice progress"), { hidden: !total_bytes, value: part / 100 });
}

/** A daemon whose first load fails exits at once, so only a request that is waiting hears why. @param {string} named */
async function watchLoad(named) {
  isWatchingLoad = true;
  /** @type {Status | null} */
  const status = await get(`api/loaded${named}`, 60_000).catch(() => null);
  isWatchingLoad = false;
  if (status && ["failed", "stopping"].includes(status.state)) lastWords = status.last_error ?? "";
}

async function look() {
  /** @type {Status} */
  const status = await get("status");
  const shown = showModels(status);
  const { state, progress, last_error, engine, device } = shown;
  const named = `?model=${encodeURIComponent(shown.model)}`;
  if (state === "loading" && !isWatchingLoad) watchLoad(named);
  if (!["failed", "stopping"].includes(state)) lastWords = "";
  failure = `${shown.pid} ${shown.starts} ${last_error}`;
  const isShown = last_error && (state === "failed" || failure !== dismissed);
  showState(state, isShown ? `${state === "failed" ? "" : "Last error: "}${last_error}` : "", progress);
  $("#attach").hidden = !shown.images;
  record(status);
  if ($("#monitor").hidden || !shown.model) return;
  const [strata, requests] = await Promise.all([get(`api/strata${named}`), get("api/requests")]);
  drawMonitor({ ...status, engine, device }, strata, requests);
}

/** @param {unknown} error */
function showProblem(error) {
  clearMonitor();
  if (!(error instanceof RequestError && error.status === 401)) {
    return showState("offline", lastWords ? `The server has stopped: ${lastWords}` : reason(error));
  }
  const problem = setting("key") ? "The server does not accept this API key." : "This server needs its API key.";
  showState("locked", `${problem} Enter it under Settings.`);
  if (!hasAskedForKey) askForKey();
  hasAskedForKey = true;
}

$("#problem button").addEventListener("click", () => {
  dismissed = failure;
  $("#problem").hidden = true;
});
// The tab's history keeps the open chat over a reload.
addEventListener("hashchange", () => {
  history.replaceState({ chat: openChat() }, "");
  showView();
});
showView();
$("#draft", HTMLTextAreaElement).disabled = false;
open(history.state?.chat ?? chats()[0]?.id ?? NEW);
for (;;) {
  if (!document.hidden) await look().catch(showProblem);
  await new Promise((resume) => {
    window.onhashchange = resume;
    setTimeout(resume, INTERVAL_MS);
  });
}
