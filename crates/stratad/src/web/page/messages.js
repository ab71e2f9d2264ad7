// The open chat's messages.

import { answer, isAnswering, isBeingWritten } from "./answer.js";
import { followOpenChat, messagesOf, openChat, removeQuestion } from "./chats.js";
import { $, button, copyButton, element, setChildren, setText } from "./common.js";
import { thumbnail } from "./images.js";
import { markdown } from "./markdown.js";
import { commit, entry, follow } from "./store.js";

/**
 * @import { Message } from "./store.js"
 * @typedef {{node: HTMLElement, update: (message: Message, isLast: boolean) => void}} View
 */

const log = $("#messages");
/** By message. They last, so that folds, edits and selections do. @type {Map<string, View>} */
let views = new Map();
/** Until the reader scrolls up, the view stays at the end. */
let isFollowing = true;
let scrolledTo = 0;
let frame = 0;

function draw() {
  frame = 0;
  const messages = messagesOf(openChat());
  const replaced = messages.filter(isBeingWritten).flatMap(({ replaces }) => replaces ?? []);
  const shown = new Map();
  for (const message of messages) {
    if (replaced.includes(message.id)) continue;
    const view = views.get(message.id) ?? (message.role === "user" ? questionView(message) : answerView());
    view.update(message, message === messages.at(-1));
    shown.set(message.id, view);
  }
  views = shown;
  setChildren(
    log,
    [...views.values()].map(({ node }) => node),
  );
  keepFollowing();
}

function keepFollowing() {
  if (!isFollowing) return;
  log.scrollTop = log.scrollHeight;
  scrolledTo = log.scrollTop;
}

function drawSoon() {
  if (!frame) frame = requestAnimationFrame(draw);
}

/** @param {string} chat */
export function ask(chat) {
  isFollowing = true;
  $("#draft").focus();
  if (!isAnswering(chat)) answer(chat);
}

/**
 * @param {Message} question
 * @returns {View}
 */
function questionView(question) {
  const text = element("div");
  const actions = element("footer", {}, button("Edit", edit), button("Remove", remove));
  const bubble = element("article", { className: "user" }, question.images?.map(thumbnail), text);
  const node = element("div", { className: "question" }, bubble, actions);

  function remove() {
    removeQuestion(question);
    $("#draft").focus();
  }

  function edit() {
    const box = element("textarea", { value: question.content, ariaLabel: "Question" });
    const close = () => {
      node.replaceChildren(bubble, actions);
      $("#draft").focus();
    };
    const save = () => {
      close();
      if (!entry(question.id)) return;
      commit({ put: [{ ...question, content: box.value }] });
      const last = messagesOf(question.chat).findLast(({ role }) => role === "user");
      if (last?.id === question.id) ask(question.chat);
    };
    node.replaceChildren(box, element("footer", {}, button("Save", save), button("Cancel", close)));
    box.focus();
  }

  return {
    node,
    update(message) {
      question = message;
      setText(text, message.content);
    },
  };
}

/** @returns {View} */
function answerView() {
  const thought = element("div");
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thought);
  const text = element("div");
  const problem = element("p", { className: "error", role: "alert" });
  const note = element("span");
  const copy = copyButton(() => content);
  const retry = button("Retry", () => ask(openChat()));
  const foot = element("footer");
  const node = element("article", { className: "assistant" });
  let content = "";
  return {
    node,
    update(message, isLast) {
      const isBusy = isBeingWritten(message);
      const isCut = !isBusy && message.writtenAt !== undefined;
      node.ariaBusy = String(isBusy);
      reasoning.hidden = !message.reasoning_content;
      setText(thought, message.reasoning_content ?? "");
      if (message.content !== content) replaceChanged(text, markdown(message.content));
      content = message.content;
      setText(problem, isCut ? "This answer was cut off when its tab was closed." : (message.error ?? ""));
      setText(note, isCut ? "" : (message.note ?? ""));
      const buttons = isLast ? [copy, retry] : [copy];
      setChildren(foot, isBusy ? [note] : [...buttons, note]);
      setChildren(node, problem.textContent ? [reasoning, text, problem, foot] : [reasoning, text, foot]);
    },
  };
}

/**
 * Finished paragraphs stay, and with them the reader's selection.
 * @param {Element} parent
 * @param {Element[]} nodes
 */
function replaceChanged(parent, nodes) {
  const old = parent.children;
  setChildren(
    parent,
    nodes.map((node, index) => (node.isEqualNode(old[index] ?? null) ? old[index] : node)),
  );
}

log.addEventListener("scroll", () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 30) isFollowing = true;
  else if (log.scrollTop < scrolledTo) isFollowing = false;
  scrolledTo = log.scrollTop;
});
// An image that arrives, a growing draft and a return from the monitor all move the end.
log.addEventListener("load", keepFollowing, true);
new ResizeObserver(keepFollowing).observe(log);
follow(drawSoon);
followOpenChat(() => {
  isFollowing = true;
  draw();
});
// The tab that was writing an answer may have died without a word.
setInterval(drawSoon, 1000);
