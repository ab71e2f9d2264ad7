// Asks for an answer, and writes it into the store as it comes. It goes on whichever chat is shown.

import { isLive, messagesOf, newMessage } from "./chats.js";
import { number, percent, reason, request } from "./common.js";
import { pickedModel } from "./models.js";
import { requestOptions } from "./settings.js";
import { commit, entry, follow, image, setting } from "./store.js";

/**
 * @import { Message } from "./store.js"
 * @typedef {{message: Message, controller: AbortController}} Writing
 */

const SAVE_MS = 1000;
/** What is new is saved, and so shown, at most this often. */
const SHOW_MS = 60;

/** Those of this tab. @type {Set<Writing>} */
const writings = new Set();

/** @param {Message} message */
export const isBeingWritten = (message) =>
  isLive(message) || [...writings].some((writing) => writing.message.id === message.id && "writtenAt" in message);

/** @param {string} chat */
export const isAnswering = (chat) => messagesOf(chat).some(isBeingWritten);

/** @param {string} chat */
export const stop = (chat) => commit({ stop: chat });

/** Answers the chat's last question. Its earlier answers stay until the new one is whole. @param {string} chat */
export async function answer(chat) {
  const messages = messagesOf(chat);
  const end = messages.findLastIndex(({ role }) => role === "user") + 1;
  const earlier = messages.slice(end);
  const message = { ...newMessage(chat, "assistant"), replaces: earlier.map(({ id }) => id) };
  const writing = { message, controller: new AbortController() };
  const { signal } = writing.controller;
  let savedAt = 0;
  let timer = 0;
  const save = () => {
    clearTimeout(timer);
    if (signal.aborted) return;
    savedAt = Date.now();
    timer = setTimeout(save, SAVE_MS);
    commit({ put: [{ ...message, writtenAt: savedAt }] });
  };
  const changed = () => {
    clearTimeout(timer);
    // A hidden tab's timers are slow, but its stream is not.
    if (Date.now() - savedAt >= SHOW_MS) save();
    else timer = setTimeout(save, SHOW_MS);
  };

  save();
  writings.add(writing);
  let outdone = earlier;
  try {
    message.note = await receive(messages.slice(0, end), message, signal, changed);
  } catch (error) {
    Object.assign(message, signal.aborted ? { note: "Stopped" } : { note: "", error: reason(error) });
    outdone = earlier.filter((each) => !hasText(each));
  }
  clearTimeout(timer);
  writings.delete(writing);
  if (entry(message.id)) commit({ put: [{ ...message, replaces: [] }], remove: outdone.map(({ id }) => id) });
}

/** @param {Message} message */
const hasText = ({ content, reasoning_content }) => Boolean(content || reasoning_content);

/** Of several answers to one question, the model sees the first. @param {Message[]} history */
async function forApi(history) {
  const messages = [];
  if (setting("system")) messages.push({ role: "system", content: setting("system") });
  for (const message of history) {
    const { role, reasoning_content, images = [] } = message;
    if (role === "assistant" && (!hasText(message) || messages.at(-1)?.role === role)) continue;
    const parts = [];
    for (const id of images) parts.push({ type: "image_url", image_url: { url: await image(id) } });
    messages.push({ role, reasoning_content, content: [...parts, { type: "text", text: message.content }] });
  }
  return messages;
}

/**
 * Resolves to the note on a whole answer.
 * @param {Message[]} history
 * @param {Message} message
 * @param {AbortSignal} signal
 * @param {() => void} changed
 */
async function receive(history, message, signal, changed) {
  const messages = await forApi(history);
  const body = JSON.stringify({
    model: pickedModel(),
    messages,
    stream: true,
    return_progress: true,
    ...requestOptions(),
  });
  const response = await request("v1/chat/completions", setting("key"), { method: "POST", body, signal });
  for await (const { error, choices, timings, prompt_progress: read } of events(response)) {
    if (error) throw new Error(error.message);
    const [{ delta, finish_reason }] = choices;
    message.content += delta.content ?? "";
    message.reasoning_content = (message.reasoning_content ?? "") + (delta.reasoning_content ?? "");
    message.note =
      read && `Reading the prompt: ${number(percent(read.processed, read.total))}% of ${number(read.total)} tokens`;
    changed();
    if (!timings) continue;
    const cut = finish_reason === "length" ? ", cut off at the limit" : "";
    return `${number(timings.predicted_n)} tokens, ${number(timings.predicted_per_second, 1)} per second${cut}`;
  }
  throw new Error("The connection ended before the answer did.");
}

/** Ends when the connection does, in whatever way. @param {Response} response */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) return;
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

follow((change) => {
  for (const { message, controller } of writings) {
    if (change.stop === message.chat || !entry(message.id)) controller.abort();
  }
});
addEventListener("pagehide", () => {
  commit({ put: [...writings].map(({ message }) => ({ ...message, writtenAt: 0 })) });
});
