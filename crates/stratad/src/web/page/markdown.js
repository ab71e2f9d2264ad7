// Markdown and maths as elements. No string is ever parsed as HTML, and an image is only a link.

import { copyButton, element } from "./common.js";
import MarkdownIt from "./vendor/markdown-it.js";
import temml from "./vendor/temml.js";

/** @import { StateBlock, StateInline, Token } from "markdown-it" */

// Bounded, so that a mark which is never closed costs little. "$5 and $6" is money.
const MATHS =
  /\$\$(?<shown>[^$]{1,4000})\$\$|\\\[(?<bracketed>.{1,4000}?)\\\]|\\\((?<inline>.{1,1000}?)\\\)|\$(?<dollars>[^\s$](?:[^$\n`]{0,500}[^\s$`\\])?)\$(?!\w)/sy;
const MAX_MATHS_LINES = 100;
/** As in `x**2` and `2*(3)`, which Markdown would take for emphasis. */
const OPERATOR = /(?<=[\w)\]])\*{1,2}(?=[A-Za-z0-9(])/y;

const parser = MarkdownIt({ linkify: true });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);
parser.inline.ruler.before("escape", "maths", inlineMaths);
parser.inline.ruler.before("emphasis", "operator", operator);
parser.block.ruler.before("fence", "maths", blockMaths, { alt: ["paragraph"] });

/**
 * @param {RegExp} sticky
 * @param {StateInline} state
 */
function matchAt(sticky, state) {
  sticky.lastIndex = state.pos;
  const found = sticky.exec(state.src);
  return sticky.lastIndex <= state.posMax ? found : null;
}

/**
 * @param {StateInline} state
 * @param {boolean} isProbe
 */
function operator(state, isProbe) {
  const found = matchAt(OPERATOR, state);
  if (!found) return false;
  if (!isProbe) state.pending += found[0];
  state.pos += found[0].length;
  return true;
}

/**
 * @param {StateInline} state
 * @param {boolean} isProbe
 */
function inlineMaths(state, isProbe) {
  const found = matchAt(MATHS, state);
  if (!found?.groups) return false;
  const { shown, bracketed, inline, dollars } = found.groups;
  if (!isProbe)
    state.push(shown || bracketed ? "shown_maths" : "maths", "", 0).content = shown ?? bracketed ?? inline ?? dollars;
  state.pos += found[0].length;
  return true;
}

/**
 * Between lines of their own, the marks also hold what looks like a list or a heading.
 * @param {StateBlock} state
 * @param {number} start
 * @param {number} end
 * @param {boolean} isProbe
 */
function blockMaths(state, start, end, isProbe) {
  /** @param {number} line */
  const text = (line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]).trim();
  if (!["$$", "\\["].includes(text(start))) return false;
  const closing = text(start) === "$$" ? "$$" : "\\]";
  for (let line = start + 1; line < Math.min(end, start + MAX_MATHS_LINES); line++) {
    if (text(line) !== closing) continue;
    if (isProbe) return true;
    state.push("shown_maths", "", 0).content = state.getLines(start + 1, line, 0, false);
    state.line = line + 1;
    return true;
  }
  return false;
}

/** @param {string} text */
export const markdown = (text) => [...fill(element("div"), parser.parse(text, {})).children];

/**
 * @param {HTMLElement} root
 * @param {Token[]} tokens
 */
function fill(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    const parent = open[open.length - 1];
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting > 0) {
      const made = container(token);
      parent.append(token.tag === "table" ? element("div", { className: "scrolls" }, made) : made);
      open.push(made);
    } else if (token.type === "inline") {
      fill(parent, token.children ?? []);
    } else {
      parent.append(leaf(token));
    }
  }
  return root;
}

/** @param {Token} token */
function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  if (token.tag === "ol") return element("ol", { start: Number(token.attrGet("start") ?? 1) });
  // The page has the only first heading.
  if (token.type === "heading_open") return document.createElement(`h${Math.min(Number(token.tag[1]) + 1, 6)}`);
  const made = document.createElement(token.tag);
  made.style.textAlign = String(token.attrGet("style") ?? "").replace("text-align:", "");
  return made;
}

/** @param {Token} token */
function leaf(token) {
  switch (token.type) {
    case "softbreak":
    case "hardbreak":
      return "\n";
    case "hr":
      return element("hr");
    case "code_inline":
      return element("code", {}, token.content);
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim(), token.content.replace(/\n$/, ""));
    case "image":
      return link(token.attrGet("src"), token.content || String(token.attrGet("src")));
    case "maths":
    case "shown_maths":
      return maths(token.content, token.type === "shown_maths");
    default:
      return token.content;
  }
}

/**
 * @param {unknown} address
 * @param {string} [text]
 */
function link(address, text) {
  return element("a", { href: String(address), target: "_blank", rel: "noopener noreferrer" }, text);
}

/**
 * @param {string} language
 * @param {string} code
 */
function codeBlock(language, code) {
  const copy = copyButton(() => code);
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}

/**
 * @param {string} tex
 * @param {boolean} displayMode
 */
function maths(tex, displayMode) {
  const made = element("span", { className: displayMode ? "maths scrolls" : "" });
  try {
    temml.render(tex, made, { displayMode, throwOnError: true, maxSize: [20, 200] });
  } catch {
    return element("code", {}, tex);
  }
  // A label could take the name of one of the page's own elements.
  for (const labelled of made.querySelectorAll("[id]")) labelled.removeAttribute("id");
  return made;
}
