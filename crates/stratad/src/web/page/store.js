// The one store of chats, drafts and settings, which every tab and view follows.
//
// It is a set of small records. A tab holds them all, writes only those that it changes, and tells the other tabs. So two
// tabs never overwrite each other's turns, and what the browser refuses to keep still lasts as long as the tab.

import { reason } from "./common.js";
import { tell } from "./toast.js";
import { openDB } from "./vendor/idb.js";

/**
 * @typedef {object} Message
 * @property {"message"} kind
 * @property {string} id
 * @property {string} chat
 * @property {number} at Its time, and so its place in the chat.
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning_content]
 * @property {string[]} [images] Their ids.
 * @property {string} [note]
 * @property {string} [error]
 * @property {number} [writtenAt] Until an answer has ended: when its tab last saved it.
 * @property {string[]} [replaces] The answers that go once this one is whole.
 *
 * @typedef {{kind: "title", id: string, chat: string, text: string}} Title
 * @typedef {{kind: "draft", id: string, chat: string, text: string, images: string[]}} Draft
 * @typedef {{kind: "setting", id: string, chat?: undefined, text: string}} Setting
 * @typedef {Message | Title | Draft | Setting} Entry
 * @typedef {{put?: Entry[], remove?: string[], stop?: string}} Change `stop` asks whoever answers in that chat to stop.
 * @typedef {Map<string, string>} Images Data URLs by id. They are large, so they are read when they are needed.
 */

const VERSION = 1;

/** @type {Map<string, Entry>} */
const entries = new Map();
/** @type {Images} */
const unsavedImages = new Map();
/** @type {((change: Change) => void)[]} */
const followers = [];
const tabs = new BroadcastChannel("strata");

/** @param {unknown} error */
function tellOfLoss(error) {
  tell(`The browser cannot keep your changes (${reason(error)}). Export your chats before you close this tab.`);
}

const opening = openDB("strata", VERSION, {
  upgrade(created) {
    created.createObjectStore("entries", { keyPath: "id" });
    created.createObjectStore("images");
  },
});
const loading = opening
  .then((database) => database.getAll("entries"))
  .then((saved) => apply({ put: saved }))
  .catch(tellOfLoss);
tabs.onmessage = (event) => loading.then(() => apply(event.data));
await loading;

/** @param {Change} change */
function apply(change) {
  for (const entry of change.put ?? []) entries.set(entry.id, entry);
  for (const id of change.remove ?? []) entries.delete(id);
  for (const follower of followers) follower(change);
}

/** @param {(change: Change) => void} follower */
export const follow = (follower) => followers.push(follower);

export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

/** @param {string} id */
export const entry = (id) => entries.get(id);

export const allEntries = () => [...entries.values()];

/**
 * Takes effect at once, and resolves to whether the browser has kept it.
 * @param {Change} change
 * @param {Images} images
 * @param {string[]} removedImages
 */
export async function commit(change, images = new Map(), removedImages = []) {
  for (const [id, url] of images) unsavedImages.set(id, url);
  apply(change);
  // Other tabs read an image from the database, so they must not hear of it sooner.
  if (!images.size) tabs.postMessage(change);
  const isKept = await write(change, images, removedImages).then(() => true, tellOfLoss);
  if (images.size) tabs.postMessage({ put: change.put?.flatMap(({ id }) => entries.get(id) ?? []) });
  if (!isKept) return false;
  for (const id of images.keys()) unsavedImages.delete(id);
  return true;
}

/**
 * @param {Change} change
 * @param {Images} images
 * @param {string[]} removedImages
 */
async function write({ put = [], remove = [] }, images, removedImages) {
  const transaction = (await opening).transaction(["entries", "images"], "readwrite");
  const steps = [
    transaction.done,
    ...put.map((each) => transaction.objectStore("entries").put(each)),
    ...remove.map((id) => transaction.objectStore("entries").delete(id)),
    ...[...images].map(([id, url]) => transaction.objectStore("images").put(url, id)),
    ...removedImages.map((id) => transaction.objectStore("images").delete(id)),
  ];
  // Now, as the tab may be closing.
  transaction.commit();
  await Promise.all(steps);
}

/**
 * @param {string} id
 * @returns {Promise<string>}
 */
export async function image(id) {
  return unsavedImages.get(id) ?? (await (await opening).get("images", id)) ?? "";
}

/**
 * Deletes entries with their images, and offers to bring them back.
 * @param {Entry[]} doomed
 * @param {string} news
 */
export async function removeWithUndo(doomed, news) {
  /** @type {Images} */
  const images = new Map();
  for (const id of doomed.flatMap((each) => ("images" in each && each.images) || [])) images.set(id, await image(id));
  commit({ remove: doomed.map(({ id }) => id) }, new Map(), [...images.keys()]);
  tell(news, () => commit({ put: doomed }, images));
}

/** @param {string} name */
export function setting(name) {
  const found = entries.get(`setting ${name}`);
  return found?.kind === "setting" ? found.text : "";
}

/**
 * @param {string} name
 * @param {string} text
 */
export const setSetting = (name, text) => commit({ put: [{ kind: "setting", id: `setting ${name}`, text }] });
