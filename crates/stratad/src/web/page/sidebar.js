// The list of chats.

import { exportChats, importChats } from "./archive.js";
import { chats, deleteChat, followOpenChat, NEW, open, openChat, rename } from "./chats.js";
import { $, button, element } from "./common.js";
import { follow } from "./store.js";

/** @import { Chat } from "./chats.js" */

const list = $("#chats");
const search = $("#search", HTMLInputElement);
const picker = $("#import-picker", HTMLInputElement);
let drawn = "";

function draw() {
  const all = chats();
  if (openChat() !== NEW && !all.some(({ id }) => id === openChat())) return open(NEW);
  const wanted = search.value.trim().toLowerCase();
  /** @param {string} text */
  const matches = (text) => !wanted || text.toLowerCase().includes(wanted);
  const shown = all.filter(({ title, messages }) => matches(title) || messages.some(({ content }) => matches(content)));
  const summary = JSON.stringify([openChat(), shown.map(({ id, title }) => [id, title])]);
  if (summary === drawn || list.querySelector("input")) return;
  drawn = summary;
  list.replaceChildren(...shown.map(row));
}

/** @param {Chat} chat */
function row(chat) {
  const title = button(chat.title, () => open(chat.id));
  title.title = chat.title;
  title.ariaCurrent = String(chat.id === openChat());
  const item = element("li", {}, title);
  item.append(
    button("✎", () => editTitle(item, chat), `Rename ${chat.title}`),
    button("×", () => deleteChat(chat).then(() => $("#draft").focus()), `Delete ${chat.title}`),
  );
  return item;
}

/**
 * @param {HTMLElement} item
 * @param {Chat} chat
 */
function editTitle(item, chat) {
  const box = element("input", { value: chat.title, ariaLabel: "Title" });
  box.onkeydown = (event) => {
    event.stopPropagation();
    if (event.key === "Escape") box.value = chat.title;
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    $("#draft").focus();
  };
  box.onblur = () => {
    box.onblur = null;
    const text = box.value.trim();
    item.replaceWith(row({ ...chat, title: text || chat.title }));
    if (text === chat.title) draw();
    else rename(chat.id, text);
  };
  item.replaceChildren(box);
  box.select();
}

search.addEventListener("input", draw);
$("#new-chat").addEventListener("click", () => open(NEW));
$("#export").addEventListener("click", exportChats);
$("#import").addEventListener("click", () => picker.click());
picker.addEventListener("change", async () => {
  for (const file of picker.files ?? []) await importChats(file);
  picker.value = "";
});
follow(draw);
followOpenChat(draw);
