// Chats as the store holds them, and which one this tab has open.

import { allEntries, commit, entry, newId, removeWithUndo } from "./store.js";

/**
 * @import { Draft, Entry, Message } from "./store.js"
 * @typedef {{id: string, title: string, messages: Message[]}} Chat
 */

/** The chat that has no message yet. Only its draft is kept. */
export const NEW = "new";
const TITLE_LENGTH = 60;
/** An answer whose tab has not saved it for this long was cut off. */
const SILENCE_MS = 5000;

/** @type {(() => void)[]} */
const followers = [];
let opened = NEW;

/** @returns {Chat[]} The one used last comes first. */
export function chats() {
  const found = [];
  for (const [id, messages] of Map.groupBy(messagesAmong(allEntries()), ({ chat }) => chat)) {
    const named = entry(`title ${id}`);
    found.push({ id, title: (named?.kind === "title" && named.text) || firstWords(messages), messages });
  }
  return found.sort((a, b) => lastUse(b.messages) - lastUse(a.messages));
}

/** @param {Message[]} messages */
function lastUse(messages) {
  return messages.at(-1)?.at ?? 0;
}

/** @param {Message[]} messages */
function firstWords(messages) {
  const start = messages.find(({ role }) => role === "user")?.content.slice(0, 1000) ?? "";
  const words = start.replace(/```\w*|`|^[#>*\s-]+/gm, "").split(/\s+/);
  const letters = [...words.join(" ").trim()];
  if (letters.length <= TITLE_LENGTH) return letters.join("") || "Image";
  const cut = letters.slice(0, TITLE_LENGTH).join("");
  return `${cut.replace(/ \S{0,20}$/, "")}…`;
}

/** @param {string} chat */
export const messagesOf = (chat) => messagesAmong(allEntries().filter((each) => each.chat === chat));

/** In their order. @param {Entry[]} entries */
function messagesAmong(entries) {
  return entries.filter((each) => each.kind === "message").sort((a, b) => a.at - b.at || a.id.localeCompare(b.id));
}

export const openChat = () => opened;

/** @param {() => void} follower */
export const followOpenChat = (follower) => followers.push(follower);

/** @param {string} chat */
export function open(chat) {
  opened = chat;
  history.replaceState({ chat }, "");
  for (const follower of followers) follower();
}

/** Whether some tab is still writing it. @param {Message} message */
export const isLive = ({ writtenAt }) => writtenAt !== undefined && Date.now() - writtenAt < SILENCE_MS;

/**
 * One that comes after all of the chat's others.
 * @param {string} chat
 * @param {Message["role"]} role
 * @returns {Message}
 */
export function newMessage(chat, role) {
  const at = Math.max(Date.now(), lastUse(messagesOf(chat)) + 1);
  return { kind: "message", id: newId(), chat, at, role, content: "" };
}

/**
 * @param {string} chat
 * @returns {Draft}
 */
export function draftOf(chat) {
  const found = entry(`draft ${chat}`);
  return found?.kind === "draft" ? found : { kind: "draft", id: `draft ${chat}`, chat, text: "", images: [] };
}

/**
 * @param {string} chat
 * @param {string} text
 */
export const rename = (chat, text) => commit({ put: [{ kind: "title", id: `title ${chat}`, chat, text }] });

/** @param {Chat} chat */
export function deleteChat({ id, title }) {
  const doomed = allEntries().filter(({ chat }) => chat === id);
  return removeWithUndo(doomed, `Deleted “${title}”.`);
}

/** With its answers. @param {Message} question */
export function removeQuestion(question) {
  const messages = messagesOf(question.chat);
  const start = messages.findIndex(({ id }) => id === question.id);
  const end = messages.findIndex(({ role }, index) => index > start && role === "user");
  return removeWithUndo(messages.slice(start, end < 0 ? undefined : end), "Removed the question and its answer.");
}
