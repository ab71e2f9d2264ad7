// The images that wait beside the message being written, as data URLs.

import { $, element } from "./common.js";

/** A larger file is made smaller, because the browser keeps only about 5 MB of chats. */
const MAX_BYTES = 300_000;
const MAX_SIDE = 1536;
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const [tray, picker, button] = [$("#attached"), $("#picker"), $("#attach")];

export const thumbnail = (src) => element("img", { src, alt: "Attached image" });
export const hasImages = () => tray.querySelector("img") !== null;

export function takeImages() {
  const images = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  return images;
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    return new Promise((resolve, onerror) => {
      Object.assign(new FileReader(), { onload: (event) => resolve(event.target.result), onerror }).readAsDataURL(file);
    });
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const pen = Object.assign(element("canvas", { width, height }).getContext("2d"), { fillStyle: "white" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return pen.canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  for (const file of files) {
    const problem = (text) => element("span", { className: "error", role: "alert" }, text);
    const shown = button.hidden
      ? problem("Images need a server that was started with --vision.")
      : await dataUrl(file).then(thumbnail, () => problem(`${file.name} is not an image that can be read.`));
    const onclick = (event) => event.currentTarget.remove();
    tray.append(element("button", { type: "button", title: `Remove ${file.name}`, onclick }, shown));
  }
}

function receive(event) {
  const { files } = event.clipboardData ?? event.dataTransfer;
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

button.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
$("#draft").addEventListener("paste", receive);
$("#chat").addEventListener("drop", receive);
$("#chat").addEventListener("dragover", (event) => event.preventDefault());
