// The chat. Each conversation is kept under its own key, so that two tabs do not overwrite each other's.

import { $, element, number, request, storage } from "./common.js";
import { hasImages, takeImages, thumbnail } from "./images.js";
import { copyButton, markdown } from "./markdown.js";
import { pickedModel } from "./models.js";
import { requestOptions, settings } from "./settings.js";

const PREFIX = "strata.chat.";
const [log, draft] = [$("#messages"), $("#draft")];

/** `{key, messages}`. A message is as the API takes it, with its `images` apart, and a `note` or an `error`. */
let chat;
/** Aborts the answer that is being written. */
let writing = null;

function saved() {
  const keys = storage.keys().filter((key) => key.startsWith(PREFIX));
  const chats = keys
    .sort()
    .reverse()
    .map((key) => ({ key, messages: storage.get(key) }));
  return chats.filter(({ messages }) => Array.isArray(messages) && typeof messages[0]?.content === "string");
}

function save({ key, messages, isDeleted }) {
  if (isDeleted || !messages.length) return;
  if (!storage.set(key, messages)) messages.at(-1).error ??= "The browser has no room to keep this chat.";
  drawChats();
}

function open(other = { key: PREFIX + Date.now(), messages: [] }) {
  writing?.abort();
  chat = other;
  drawChats();
  drawMessages();
  draft.focus();
}

function remove(key) {
  storage.remove(key);
  if (key !== chat.key) return drawChats();
  chat.isDeleted = true;
  open();
}

function drawChats() {
  const entry = (each) => {
    const [title, isOpen] = [each.messages[0].content.trim().slice(0, 80) || "Image", each.key === chat.key];
    return element(
      "li",
      {},
      element("button", { ariaCurrent: String(isOpen), onclick: () => isOpen || open(each) }, title),
      element("button", { ariaLabel: `Delete ${title}`, title: "Delete", onclick: () => remove(each.key) }, "×"),
    );
  };
  $("#chats").replaceChildren(...saved().map(entry));
}

function drawMessages() {
  const draw = (message) =>
    message.role === "user"
      ? element("article", { className: "user" }, message.images?.map(thumbnail), message.content)
      : answerView(message);
  log.replaceChildren(...chat.messages.map(draw));
  log.scrollTop = log.scrollHeight;
}

/** Its `update` keeps the elements, so that the reasoning stays as the reader folded it. */
function answerView(message) {
  const [thought, text, foot] = [element("div"), element("div"), element("footer")];
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thought);
  const view = element("article", { className: "assistant" }, reasoning, text, foot);
  view.update = (isDone) => {
    view.ariaBusy = String(!isDone);
    reasoning.hidden = !message.reasoning_content;
    thought.textContent = message.reasoning_content;
    replaceChanged(text, markdown(message.content));
    if (!isDone) return;
    foot.replaceChildren(copyButton(() => message.content));
    if (message === chat.messages.at(-1)) foot.append(element("button", { onclick: retry }, "Retry"));
    foot.append(element("span", {}, message.note));
    if (message.error) foot.before(element("p", { className: "error", role: "alert" }, message.error));
  };
  view.update(!writing || writing.signal.aborted || message !== chat.messages.at(-1));
  return view;
}

/** Finished paragraphs stay, and with them the reader's selection. */
function replaceChanged(parent, nodes) {
  const same = nodes.findIndex((node, index) => !node.isEqualNode(parent.children[index]));
  if (same < 0) return;
  while (parent.children.length > same) parent.lastChild.remove();
  parent.append(...nodes.slice(same));
}

function retry() {
  chat.messages.pop();
  answer();
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

function forApi({ role, content, reasoning_content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, reasoning_content, content: [...parts, { type: "text", text: content }] };
}

async function receive(history, message, signal, changed) {
  const said = history.filter((each) => each.content || each.reasoning_content || each.images?.length);
  const messages = said.map(forApi);
  if (settings.system) messages.unshift({ role: "system", content: settings.system });
  const body = JSON.stringify({ model: pickedModel(), messages, stream: true, ...requestOptions() });
  const response = await request("v1/chat/completions", settings.key, { method: "POST", body, signal });
  for await (const { error, choices, timings } of events(response)) {
    if (error) throw new Error(error.message);
    message.content += choices[0].delta.content ?? "";
    message.reasoning_content += choices[0].delta.reasoning_content ?? "";
    changed();
    if (!timings) continue;
    const cut = choices[0].finish_reason === "length" ? ", cut off at the limit" : "";
    return `${number(timings.predicted_n)} tokens, ${number(timings.predicted_per_second, 1)} per second${cut}`;
  }
  throw new Error("The connection ended before the answer did.");
}

async function answer() {
  const [own, history, message] = [chat, [...chat.messages], { role: "assistant", content: "", reasoning_content: "" }];
  own.messages.push(message);
  setWriting(new AbortController());
  drawMessages();
  const [view, { signal }] = [log.lastChild, writing];
  const update = (isDone) => {
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    view.update(isDone);
    if (isFollowing) log.scrollTop = log.scrollHeight;
  };
  let frame = 0;
  const changed = () => (frame ||= requestAnimationFrame(() => ((frame = 0), update(false))));
  try {
    message.note = await receive(history, message, signal, changed);
  } catch (error) {
    Object.assign(message, signal.aborted ? { note: "Stopped" } : { error: error.message });
  }
  cancelAnimationFrame(frame);
  setWriting(null);
  save(own);
  update(true);
}

function setWriting(controller) {
  writing = controller;
  $("#send").textContent = writing ? "Stop" : "Send";
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing) return writing.abort();
  if (!draft.value.trim() && !hasImages()) return;
  chat.messages.push({ role: "user", content: draft.value, images: takeImages() });
  draft.value = "";
  save(chat);
  answer();
});
draft.addEventListener("keydown", (event) => {
  if (event.key === "Escape") writing?.abort();
  // A phone's keyboard has no other way to break a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!writing) $("#composer").requestSubmit();
});
$("#new-chat").addEventListener("click", () => open());
addEventListener("storage", drawChats);
addEventListener("pagehide", () => writing && save(chat));
open(saved()[0]);
