// The monitor: plots of the last two minutes, memory, the map of experts, the models and recent requests.

import { $, element, number, percent, size } from "./common.js";

/**
 * @import { Engine, LoggedRequest, Status, Strata } from "./status.js"
 * @typedef {"generated" | "queue" | "cached"} Plot
 */

const SAMPLES = 120;
const REQUESTS = 30;
/** @type {Record<Plot, number>[]} */
let samples = [];
/** @type {{time: number, tokens: number} | null} */
let before = null;

/** @param {number[]} values */
const sum = (values) => values.reduce((all, value) => all + value, 0);

/** Takes a sample for the plots, whichever view is shown. @param {Status} status */
export function record({ totals, running, queued }) {
  const now = { time: performance.now(), tokens: totals.generated_tokens };
  const sample = {
    generated: before ? (1000 * Math.max(0, now.tokens - before.tokens)) / (now.time - before.time) : 0,
    queue: running.length + queued,
    cached: percent(totals.cached_tokens, totals.prompt_tokens),
  };
  before = now;
  samples = [...samples, sample].slice(-SAMPLES);
}

/** Figures of the present would be untrue once the daemon no longer answers. */
export function clearMonitor() {
  before = null;
  samples = [];
  for (const figure of $("#monitor").querySelectorAll("b")) figure.textContent = "–";
  for (const part of $("#monitor").querySelectorAll("svg, section > small, dl, #models tbody")) part.replaceChildren();
  $("#experts canvas").hidden = true;
}

/**
 * @param {Status} status
 * @param {Strata} strata
 * @param {LoggedRequest[]} requests
 */
export function drawMonitor(status, strata, requests) {
  const { totals, engine, running, queued, parallel } = status;
  const latest = samples[samples.length - 1];
  const peak = Math.max(...samples.map(({ generated }) => generated));
  const reading = running.filter(({ generated_tokens }) => !generated_tokens);
  const prompts = sum(reading.map(({ prompt_tokens }) => prompt_tokens));
  const read = sum(reading.map(({ read_tokens }) => read_tokens));
  let speed = `${number(latest.generated, 1)} tokens/s`;
  let caption = `Peak ${number(peak, 1)}; ${number(totals.generated_tokens)} tokens in all`;
  if (reading.length) caption = `${number(read)} of ${number(prompts)} prompt tokens read. ${caption}`;
  if (reading.length && reading.length === running.length) speed = `Reading, ${number(percent(read, prompts))}%`;
  drawPlot("generated", speed, caption, peak);

  const most = Math.max(parallel, ...samples.map(({ queue }) => queue));
  drawPlot("queue", `${running.length} running`, `${queued} waiting; up to ${parallel} run together`, most);

  const reused = `${number(totals.cached_tokens)} of ${number(totals.prompt_tokens)} prompt tokens`;
  const disk = engine?.prefix_cache.disk;
  const held = `holds ${size(engine?.prefix_cache_bytes ?? 0)}${disk ? `, and ${size(disk.bytes)} on disk` : ""}`;
  drawPlot("cached", `${number(latest.cached)}% reused`, `${reused}; ${held}`, 100);

  drawMemory(status, strata);
  drawExperts(strata.expert_use, engine);
  const models = Object.values(status.models ?? {});
  $("#models").hidden = !models.length;
  drawTable("models", models.map(modelCells));
  drawTable("requests", requests.slice(0, REQUESTS).map(requestCells));
}

/**
 * @param {Plot} name
 * @param {string} figure
 * @param {string} caption
 * @param {number} top
 */
function drawPlot(name, figure, caption, top) {
  const plot = $(`#${name} svg`);
  const first = SAMPLES - samples.length + 1;
  const heights = samples.map((sample) => 100 - percent(sample[name], top) * 0.95);
  const points = heights.map((height, index) => `${first + index},${height}`).join(" ");
  const area = document.createElementNS(plot.namespaceURI, "polyline");
  area.setAttribute("points", `${first},104 ${points} ${SAMPLES + 2},${heights.at(-1)} ${SAMPLES + 2},104`);
  plot.setAttribute("viewBox", `1 0 ${SAMPLES - 1} 102`);
  plot.setAttribute("preserveAspectRatio", "none");
  plot.replaceChildren(area);
  $(`#${name} b`).textContent = figure;
  $(`#${name} small`).textContent = caption;
}

/**
 * @param {Status} status
 * @param {Strata} strata
 */
function drawMemory({ engine, device }, { ram_bytes, mapped_bytes }) {
  const cards = engine?.gpu?.cards ?? [];
  const vram =
    cards.length > 1
      ? cards.map((card) => ({ name: `GPU ${card.name.split(" ").at(-1)}`, value: card.vram_used_bytes }))
      : [{ name: "VRAM", value: engine?.gpu?.vram_used_bytes ?? 0 }];
  const strata = [...vram, { name: "RAM", value: ram_bytes }, { name: "Mapped", value: mapped_bytes }];
  const max = Math.max(1, ...strata.map(({ value }) => value));
  $("#memory dl").replaceChildren();
  for (const { name, value } of strata) {
    const bar = element("progress", { max, value, ariaHidden: "true" });
    $("#memory dl").append(element("div", {}, element("dt", {}, name), element("dd", {}, bar, size(value))));
  }
  $("#memory small").textContent = device
    ? `${size(engine?.kv_bytes ?? 0)} of it is context. On ${device}`
    : "No model is loaded.";
}

/**
 * A pixel for each expert. One that gets its even share of the layer's tokens is a third as strong as the strongest.
 * @param {number[][]} layers
 * @param {Engine | null} engine
 */
function drawExperts(layers, engine) {
  const canvas = $("#experts canvas", HTMLCanvasElement);
  const caption = $("#experts small");
  canvas.hidden = !layers.some(sum);
  caption.textContent = "No expert has been used yet.";
  if (canvas.hidden) return;
  canvas.width = Math.max(...layers.map((counts) => counts.length));
  canvas.height = layers.length;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.fillStyle = getComputedStyle(canvas).color;
  for (const [layer, counts] of layers.entries()) {
    const even = sum(counts) / counts.length || 1;
    for (const [expert, count] of counts.entries()) {
      pen.globalAlpha = Math.min(1, count / even / 3);
      pen.fillRect(expert, layer, 1, 1);
    }
  }
  caption.textContent = `${layers.length} layers from the top down, ${canvas.width} experts each; stronger is busier.`;
  if (engine?.gpu) {
    const { cached_experts, hits, misses } = engine.gpu;
    caption.append(
      ` ${number(cached_experts)} are in VRAM and served ${number(percent(hits, hits + misses))}% of uses.`,
    );
  }
  if (engine?.experts?.on_disk) caption.append(` ${number(engine.experts.on_disk)} are only on disk.`);
}

/**
 * @param {string} name
 * @param {(string | HTMLElement)[][]} rows
 */
function drawTable(name, rows) {
  const headings = $(`#${name}`).querySelectorAll("th");
  const body = element("tbody");
  for (const cells of rows) {
    const row = body.insertRow();
    for (const [column, content] of cells.entries()) {
      const cell = row.insertCell();
      // A phone shows it in the place of the table's head.
      cell.dataset.heading = headings[column].textContent;
      cell.append(content);
    }
  }
  if (!body.isEqualNode($(`#${name} tbody`))) $(`#${name} tbody`).replaceWith(body);
}

/** @param {Status} status */
function modelCells({ model, state, purpose, running, queued, totals, last_error }) {
  const counts = [running.length, queued, totals.prompt_tokens, totals.generated_tokens].map((count) => number(count));
  return [model, state === "failed" ? `failed: ${last_error}` : state, purpose ?? "", ...counts];
}

/** @param {LoggedRequest} request */
function requestCells(request) {
  const { prompt_tokens, cached_tokens, generated_tokens, generation_ms, outcome, error } = request;
  return [
    new Date(request.time).toLocaleTimeString(),
    [request.route, request.model].join(" ").trim(),
    element("span", { className: outcome }, error ? `${error.code}: ${error.message}` : outcome),
    ...[prompt_tokens, cached_tokens, generated_tokens].map((count) => number(count)),
    generation_ms ? number((1000 * (generated_tokens - 1)) / generation_ms, 1) : "",
    `${number(request.duration_ms / 1000, 2)} s`,
  ];
}
