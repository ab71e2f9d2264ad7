// The Markdown that models write, as elements. No string is ever parsed as HTML, and an image is only a link.

import { element } from "./common.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *(?:-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ *> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Bounded, so that a mark which is never closed costs little.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>[\]])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,999})\]\((?<address>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>()]*[^\s<>().,;:!?*_'"`])/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

export function copyButton(text) {
  // Browsers offer the clipboard only to localhost and HTTPS.
  const button = element("button", { hidden: !navigator.clipboard }, "Copy");
  button.onclick = () => navigator.clipboard.writeText(text()).then(() => (button.textContent = "Copied"));
  return button;
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const isProse = (line) =>
    line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(line)) && !isTable();

  while ((take((line) => !line.trim()), at < lines.length)) {
    const line = lines[at];
    let found;
    if ((found = FENCE.exec(line))) {
      const [, indent, fence, language] = found;
      at++;
      const code = take((each) => !each.trim().startsWith(fence) || /[^\s`~]/.test(each));
      nodes.push(codeBlock(language.trim(), code.map((each) => unindent(each, indent.length)).join("\n")));
      at++;
    } else if ((found = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(found[1].length + 1, 6)}`, {}, inline(found[2], depth)));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      const list = found[2] ? element("ol", { start: found[2] }) : element("ul");
      for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !found[2];) {
        const first = lines[at++].slice(item[0].length);
        const rest = take((each) => !each.trim() || each.startsWith(`${item[1]}  `));
        const body = [first, ...rest.map((each) => unindent(each, item[0].length))];
        list.append(element("li", {}, blocks(body, depth + 1)));
      }
      nodes.push(list);
    } else if (isTable()) {
      at += 2;
      nodes.push(
        table(
          line,
          take((each) => each.includes("|")),
          depth,
        ),
      );
    } else {
      nodes.push(element("p", {}, inline(take(isProse).join("\n"), depth)));
    }
  }
  return nodes;
}

const unindent = (line, most) => line.slice(Math.min(most, line.search(/[^ ]|$/)));

function codeBlock(language, code) {
  const caption = element(
    "figcaption",
    {},
    element("span", {}, language),
    copyButton(() => code),
  );
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}

function table(head, rows, depth) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||(?<!\\)\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (line, tag) =>
    element(
      "tr",
      {},
      cells(line).map((cell) => element(tag, {}, inline(cell.trim(), depth))),
    );
  const whole = element(
    "table",
    {},
    row(head, "th"),
    rows.map((line) => row(line, "td")),
  );
  return element("div", { className: "scrolls" }, whole);
}

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const found of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, found.index), span(found.groups, depth));
    done = found.index + found[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span(groups, depth) {
  const href = groups.address ?? groups.bare;
  if (href) return element("a", { href, target: "_blank", rel: "noopener noreferrer" }, groups.label || href);
  if (groups.code) return element("code", {}, groups.code);
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return tag ? element(tag, {}, inline(groups[tag], depth + 1)) : groups.escaped;
}
