// The monitor: plots of the last two minutes, memory, the map of experts and recent requests.

import { $, element, number, size } from "./common.js";

const SAMPLES = 120;
const REQUESTS = 30;
const series = { generated: [], queue: [], cached: [] };
let before = null;

const percent = (part, whole) => (whole ? (100 * part) / whole : 0);
const sum = (values) => values.reduce((all, value) => all + value, 0);

/** Takes a sample for the plots, whichever view is shown. */
export function record({ totals, running, queued }) {
  const now = { time: performance.now(), tokens: totals.generated_tokens };
  const sample = {
    generated: before ? (1000 * Math.max(0, now.tokens - before.tokens)) / (now.time - before.time) : 0,
    queue: running.length + queued,
    cached: percent(totals.cached_tokens, totals.prompt_tokens),
  };
  before = now;
  for (const name in series) series[name] = [...series[name], sample[name]].slice(-SAMPLES);
}

export function drawMonitor(status, strata, requests) {
  const { totals, engine } = status;
  const peak = Math.max(...series.generated);
  drawPlot(
    "generated",
    `${number(series.generated.at(-1), 1)} tokens/s`,
    `Peak ${number(peak, 1)}; ${number(totals.generated_tokens)} tokens in all`,
    peak,
  );
  drawPlot(
    "queue",
    `${status.running.length} running`,
    `${status.queued} waiting; up to ${status.parallel} run together`,
    Math.max(status.parallel, ...series.queue),
  );
  const reused = `${number(totals.cached_tokens)} of ${number(totals.prompt_tokens)} prompt tokens`;
  drawPlot(
    "cached",
    `${number(series.cached.at(-1))}% reused`,
    `${reused}; holds ${size(engine?.prefix_cache_bytes ?? 0)}`,
    100,
  );
  drawMemory(status, strata);
  drawExperts(strata.expert_use, engine?.gpu);
  const rows = requests.slice(0, REQUESTS).map(requestRow);
  const body = element("tbody", {}, rows);
  if (!body.isEqualNode($("#requests tbody"))) $("#requests tbody").replaceWith(body);
}

function drawPlot(name, figure, caption, top) {
  const [values, plot] = [series[name], $(`#${name} svg`)];
  const points = values.map(
    (value, index) => `${SAMPLES - values.length + index + 1},${100 - percent(value, top) * 0.95}`,
  );
  const area = document.createElementNS(plot.namespaceURI, "polyline");
  area.setAttribute(
    "points",
    `${SAMPLES - values.length + 1},104 ${points.join(" ")} ${SAMPLES + 2},${points.at(-1).split(",")[1]} ${SAMPLES + 2},104`,
  );
  plot.setAttribute("viewBox", `1 0 ${SAMPLES - 1} 102`);
  plot.setAttribute("preserveAspectRatio", "none");
  plot.replaceChildren(area);
  $(`#${name} b`).textContent = figure;
  $(`#${name} small`).textContent = caption;
}

function drawMemory({ engine, device }, { ram_bytes, mapped_bytes }) {
  const cards = engine?.gpu?.cards ?? [];
  const vram =
    cards.length > 1
      ? cards.map((card) => [`GPU ${card.name.split(" ").at(-1)}`, card.vram_used_bytes])
      : [["VRAM", engine?.gpu?.vram_used_bytes ?? 0]];
  const strata = [...vram, ["RAM", ram_bytes], ["Mapped", mapped_bytes]];
  const max = Math.max(1, ...strata.map(([, bytes]) => bytes));
  const row = ([name, value]) =>
    element(
      "div",
      {},
      element("dt", {}, name),
      element("dd", {}, element("progress", { max, value, ariaHidden: true }), size(value)),
    );
  $("#memory dl").replaceChildren(...strata.map(row));
  $("#memory small").textContent = device
    ? `${size(engine?.kv_bytes ?? 0)} of it is context. On ${device}`
    : "No model is loaded.";
}

/** A pixel for each expert. One that gets its even share of the layer's tokens is a third as strong as the strongest. */
function drawExperts(layers, gpu) {
  const [canvas, caption] = [$("#experts canvas"), $("#experts small")];
  canvas.hidden = !layers.some(sum);
  if (canvas.hidden) return (caption.textContent = "No expert has been used yet.");
  const width = Math.max(...layers.map((counts) => counts.length));
  const pen = Object.assign(canvas, { width, height: layers.length }).getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).color;
  layers.forEach((counts, layer) => {
    const even = sum(counts) / counts.length || 1;
    counts.forEach((count, expert) => {
      pen.globalAlpha = Math.min(1, count / even / 3);
      pen.fillRect(expert, layer, 1, 1);
    });
  });
  const hits =
    gpu &&
    ` ${number(gpu.cached_experts)} are in VRAM and served ${number(percent(gpu.hits, gpu.hits + gpu.misses))}% of uses.`;
  caption.textContent = `${layers.length} layers from the top down, ${width} experts each; stronger is busier.${hits ?? ""}`;
}

function requestRow(request) {
  const { prompt_tokens, cached_tokens, generated_tokens, generation_ms, error } = request;
  const speed = generation_ms ? number((1000 * (generated_tokens - 1)) / generation_ms, 1) : "";
  const counts = [prompt_tokens, cached_tokens, generated_tokens].map((count) => number(count));
  return element(
    "tr",
    {},
    [new Date(request.time).toLocaleTimeString(), [request.route, request.model].join(" ").trim()].map((text) => element("td", {}, text)),
    element("td", { className: request.outcome, title: error?.message ?? "" }, error?.code ?? request.outcome),
    [...counts, speed, `${number(request.duration_ms / 1000, 2)} s`].map((text) => element("td", {}, text)),
  );
}
