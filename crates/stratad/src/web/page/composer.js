// The message that is being written. Each chat has its own draft.

import { isAnswering, stop } from "./answer.js";
import { draftOf, followOpenChat, NEW, newMessage, open, openChat } from "./chats.js";
import { $, setText } from "./common.js";
import { imagesAreReady } from "./images.js";
import { ask } from "./messages.js";
import { commit, follow, newId } from "./store.js";

const form = $("#composer", HTMLFormElement);
const box = $("#draft", HTMLTextAreaElement);

function draw() {
  const { text } = draftOf(openChat());
  if (box.value !== text) box.value = text;
  setText($("#send"), isAnswering(openChat()) ? "Stop" : "Send");
}

/** @param {string} from */
async function send(from) {
  if (!(await imagesAreReady())) return;
  const { id, text, images } = draftOf(from);
  if (!text.trim() && !images.length) return;
  const chat = from === NEW ? newId() : from;
  commit({ put: [{ ...newMessage(chat, "user"), content: text, images }], remove: [id] });
  if (openChat() === from) open(chat);
  ask(chat);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (isAnswering(openChat())) stop(openChat());
  else send(openChat());
});
box.addEventListener("input", () => commit({ put: [{ ...draftOf(openChat()), text: box.value }] }));
box.addEventListener("keydown", (event) => {
  // A phone's keyboard has no other way to break a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!isAnswering(openChat())) form.requestSubmit();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("dialog[open]") && isAnswering(openChat())) stop(openChat());
});
follow(draw);
followOpenChat(() => {
  draw();
  box.focus();
});
// The tab that was writing an answer may have died without a word.
setInterval(draw, 1000);
