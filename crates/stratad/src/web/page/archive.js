// Chats from and to elsewhere: files, and the local storage in which version 1 of the page kept them.

import { chats } from "./chats.js";
import { element, reason } from "./common.js";
import { commit, entry, image, newId, setSetting } from "./store.js";
import { tell } from "./toast.js";

/** @import { Entry, Images, Message } from "./store.js" */

const FORMAT = "strata-chats";
const VERSION = 1;
const OLD_CHAT = "strata.chat.";

export async function exportChats() {
  // In parts, since all images together may be too long for one string.
  const parts = [];
  for (const { id, title, messages } of chats()) {
    const whole = [];
    for (const { kind, chat, replaces, images = [], ...message } of messages) {
      whole.push({ ...message, images: await Promise.all(images.map(image)) });
    }
    parts.push(parts.length ? ",\n" : "\n", JSON.stringify({ id, title, messages: whole }));
  }
  const file = new Blob([`{"format":"${FORMAT}","version":${VERSION},"chats":[`, ...parts, "\n]}\n"]);
  const href = URL.createObjectURL(file);
  element("a", { href, download: "strata-chats.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Adds the messages that are not here yet. @param {File} file */
export async function importChats(file) {
  try {
    const found = JSON.parse(await file.text());
    if (found?.format !== FORMAT || !Array.isArray(found.chats)) throw new Error("it is not an export of this page");
    if (found.version !== VERSION) throw new Error("it is from a newer Strata; upgrade this one");
    /** @type {Entry[]} */
    const put = [];
    /** @type {Images} */
    const images = new Map();
    for (const { id, title, messages } of found.chats) {
      if (typeof id !== "string" || !Array.isArray(messages)) throw new Error("a chat in it is damaged");
      for (const [index, saved] of messages.entries()) {
        const own = text(saved?.id) ?? `${id} ${index}`;
        if (!entry(own)) put.push(readMessage(saved, id, own, Number(saved?.at) || index, images));
      }
      if (text(title) && !entry(`title ${id}`)) put.push({ kind: "title", id: `title ${id}`, chat: id, text: title });
    }
    await commit({ put }, images);
    tell(`Imported ${put.filter(({ kind }) => kind === "message").length} new messages.`);
  } catch (error) {
    tell(`${file.name} was not imported: ${reason(error)}.`);
  }
}

/** @param {unknown} value */
const text = (value) => (typeof value === "string" ? value : undefined);

/**
 * @param {Record<string, unknown>} saved
 * @param {string} chat
 * @param {string} id
 * @param {number} at
 * @param {Images} images Gets the message's own.
 * @returns {Message}
 */
function readMessage(saved, chat, id, at, images) {
  const content = text(saved?.content);
  if (content === undefined) throw new Error("a message in it is damaged");
  const own = [];
  for (const url of Array.isArray(saved.images) ? saved.images : []) {
    if (!text(url)?.startsWith("data:image/")) continue;
    const imageId = newId();
    images.set(imageId, url);
    own.push(imageId);
  }
  return {
    kind: "message",
    id,
    chat,
    at,
    role: saved.role === "user" ? "user" : "assistant",
    content,
    reasoning_content: text(saved.reasoning_content),
    images: own,
    note: text(saved.note),
    error: text(saved.error),
    writtenAt: saved.writtenAt === undefined ? undefined : 0,
  };
}

/** A key is dropped only once the store has kept what it held. One that cannot be read stays. */
async function migrate() {
  for (const key of Object.keys(localStorage)) {
    try {
      if (await migrateKey(key, localStorage[key])) localStorage.removeItem(key);
    } catch (error) {
      tell(`What the browser kept as ${key} cannot be read: ${reason(error)}.`);
    }
  }
}

/**
 * @param {string} key
 * @param {string} json
 */
async function migrateKey(key, json) {
  if (key === "strata.settings") {
    const fields = Object.entries(JSON.parse(json));
    return (await Promise.all(fields.map(([name, value]) => setSetting(name, String(value))))).every(Boolean);
  }
  if (!key.startsWith(OLD_CHAT)) return false;
  const start = Number(key.slice(OLD_CHAT.length)) || 0;
  /** @type {Images} */
  const images = new Map();
  const put = [];
  for (const [index, saved] of JSON.parse(json).entries()) {
    put.push(readMessage(saved, key, `${key} ${index}`, start + index, images));
  }
  return commit({ put }, images);
}

// A browser that blocks its storage has nothing there.
await migrate().catch(() => {});
