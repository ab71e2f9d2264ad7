// Switches between the views, and follows the daemon's state.

import "./chat.js";
import { $, request, size } from "./common.js";
import { showModels } from "./models.js";
import { drawMonitor, record } from "./monitor.js";
import { openSettings, settings } from "./settings.js";

const INTERVAL_MS = 1000;
let hasAskedForKey = false;
let knownEngine = null;

const get = async (route) => (await request(route, settings.key, { signal: AbortSignal.timeout(10_000) })).json();

function showView() {
  const view = location.hash === "#monitor" ? "monitor" : "chat";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

/** Screen readers announce every change of these texts, so only real ones are made. */
function showState(state, notice, progress) {
  const set = (target, text) => target.textContent === text || (target.textContent = text);
  set($("#state"), ($("#state").dataset.state = state));
  set($("#notice span"), notice ?? "");
  $("#notice").hidden = !notice;
  const bar = Object.assign($("#notice progress"), { hidden: !progress?.total_bytes });
  if (!bar.hidden) bar.value = progress.done_bytes / progress.total_bytes;
}

async function look() {
  const status = await get("status");
  const shown = showModels(status);
  const { state, progress, last_error, engine, device } = shown;
  const named = `?model=${encodeURIComponent(shown.model)}`;
  const stage = progress && progress.stage + (progress.total_bytes ? `: ${size(progress.total_bytes)}` : "");
  showState(state, state === "failed" ? last_error : stage, progress);
  record(status);
  // Only a new engine can change this. `/health` is a 503 until one is ready, with the same fields.
  const engineId = `${shown.starts} ${shown.model}`;
  if (knownEngine !== engineId) $("#attach").hidden = !(await (await fetch(`health${named}`)).json()).images;
  knownEngine = state === "loading" ? null : engineId;
  if ($("#monitor").hidden || !shown.model) return;
  drawMonitor({ ...status, engine, device }, ...(await Promise.all([get(`api/strata${named}`), get("api/requests")])));
}

function showProblem(error) {
  if (error.status !== 401) return showState("offline", error.status ? error.message : "The server does not answer.");
  showState("locked", "This server needs its API key. Enter it under Settings.");
  if (!hasAskedForKey) openSettings("key");
  hasAskedForKey = true;
}

addEventListener("hashchange", showView);
showView();
for (;;) {
  if (!document.hidden) await look().catch(showProblem);
  await new Promise((resume) => {
    onhashchange = resume;
    setTimeout(resume, INTERVAL_MS);
  });
}
