// The images that wait beside the draft.

import { draftOf, followOpenChat, openChat } from "./chats.js";
import { $, button, element } from "./common.js";
import { commit, follow, image, newId } from "./store.js";

/** A larger file is made smaller, because every later question sends it again. */
const MAX_BYTES = 300_000;
const MAX_SIDE = 1536;
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

const tray = $("#attached");
const problems = $("#attach-problems");
const picker = $("#picker", HTMLInputElement);
const attachButton = $("#attach");
/** One file after another. */
let preparing = Promise.resolve();
let drawn = "";

/** Waits for those that are being prepared. False if one of them has failed, which its sender should see first. */
export async function imagesAreReady() {
  const known = problems.children.length;
  await preparing;
  if (problems.children.length > known) return false;
  problems.replaceChildren();
  return true;
}

/** @param {string} id */
export function thumbnail(id) {
  const made = element("img", { alt: "Attached image" });
  image(id).then((src) => Object.assign(made, { src }));
  return made;
}

function draw() {
  const { images } = draftOf(openChat());
  if (images.join() === drawn) return;
  drawn = images.join();
  tray.replaceChildren();
  for (const id of images) {
    const remover = button("", () => detach(id), "Remove image");
    remover.append(thumbnail(id));
    tray.append(remover);
  }
}

/** @param {string} id */
function detach(id) {
  const draft = draftOf(openChat());
  commit({ put: [{ ...draft, images: draft.images.filter((other) => other !== id) }] }, new Map(), [id]);
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return String(reader.result);
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const pen = /** @type {CanvasRenderingContext2D} */ (element("canvas", { width, height }).getContext("2d"));
  pen.fillStyle = "white";
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return pen.canvas.toDataURL("image/jpeg", 0.9);
}

/** @param {string} text */
function refuse(text) {
  problems.append(element("p", { className: "error", role: "alert" }, text));
}

/**
 * @param {File} file
 * @param {string} chat
 */
async function attachOne(file, chat) {
  const url = await dataUrl(file).catch(() => null);
  if (!url) return refuse(`${file.name} is not an image that can be read.`);
  const id = newId();
  const draft = draftOf(chat);
  await commit({ put: [{ ...draft, images: [...draft.images, id] }] }, new Map([[id, url]]));
}

/** @param {Iterable<File>} files */
function attach(files) {
  problems.replaceChildren();
  if (attachButton.hidden) return refuse("Images need a server that was started with --vision.");
  const chat = openChat();
  for (const file of files) preparing = preparing.then(() => attachOne(file, chat));
}

attachButton.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files ?? []);
  picker.value = "";
});
$("#draft").addEventListener("paste", (event) => {
  if (!event.clipboardData?.files.length) return;
  // Any text that comes along is pasted as usual.
  if (!event.clipboardData.getData("text/plain")) event.preventDefault();
  attach(event.clipboardData.files);
});
$("#chat").addEventListener("drop", (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
$("#chat").addEventListener("dragover", (event) => event.preventDefault());
follow(draw);
followOpenChat(draw);
