// The blocks of Markdown that models write, as DOM nodes. HTML in the source stays text.

import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12; // of lists and quotes; anything deeper is a paragraph
const MAX_COLUMNS = 64;

const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(.*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const ALIGNMENT = /^:?-+:?$/;

// Each reader gets the lines and a place. It returns a node and the place after it, or nothing.
const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable];

export function renderMarkdown(text) {
  return readBlocks(text.split(/\r?\n/), 0);
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(width && line[0] === "\t" ? 1 : Math.min(width, indentOf(line)));
const startsBlock = (lines, at) =>
  [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(lines[at])) || alignments(lines, at);

/** The first place from `at` on where `holds` fails. */
function runEnd(lines, at, holds) {
  while (at < lines.length && holds(lines[at], at)) at++;
  return at;
}

function readBlocks(lines, depth) {
  const nodes = [];
  let at = 0;
  while ((at = runEnd(lines, at, isBlank)) < lines.length) {
    let block;
    if (depth < MAX_DEPTH) for (const read of READERS) block ??= read(lines, at, depth);
    const [node, end] = block ?? readParagraph(lines, at);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

function readParagraph(lines, at) {
  const end = runEnd(lines, at + 1, (line, place) => !isBlank(line) && !startsBlock(lines, place));
  return [element("p", {}, renderInline(lines.slice(at, end).join("\n").trim())), end];
}

/** A fence that is still open runs to the end, so code looks right while it streams. */
function readFence(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = runEnd(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  const node = element("pre", {}, [element("code", {}, [code.join("\n")])]);
  if (language) node.dataset.language = language;
  return [node, end + 1];
}

function readHeading(lines, at) {
  const [, hashes, text] = HEADING.exec(lines[at]) ?? [];
  // The page's own headings take the first two levels.
  if (hashes) return [element(`h${Math.min(6, hashes.length + 2)}`, {}, renderInline(text.trim())), at + 1];
}

function readRule(lines, at) {
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
}

function readQuote(lines, at, depth) {
  const end = runEnd(lines, at, (line) => QUOTE.test(line));
  const quoted = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return [element("blockquote", {}, readBlocks(quoted, depth + 1)), end];
}

function readList(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const list = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  for (let item = first; item && !item[2] === !first[2] && !RULE.test(lines[at]); item = ITEM.exec(lines[at] ?? "")) {
    const [marker, indent] = item;
    // Models indent by two even under a number, or by a tab, so any deeper line belongs to the item.
    const deeper = (line) => line[0] === "\t" || indentOf(line) > indent.length + 1;
    const belongs = (line, place) =>
      isBlank(line) || deeper(line) || !(isBlank(lines[place - 1]) || startsBlock(lines, place));
    const end = runEnd(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, marker.length));
    list.append(element("li", {}, readBlocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  return [list, at];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The class of each column, if a table starts here. */
function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const cells = cellsOf(lines[at + 1]);
  if (cells.length > MAX_COLUMNS || cells.length !== cellsOf(lines[at]).length) return;
  if (!cells.every((cell) => ALIGNMENT.test(cell))) return;
  return cells.map((cell) => (!cell.endsWith(":") ? "left" : cell.startsWith(":") ? "center" : "right"));
}

function readTable(lines, at) {
  const classes = alignments(lines, at);
  if (!classes) return;
  const end = runEnd(lines, at + 2, (line) => line.includes("|"));
  const row = (line, tag) =>
    element("tr", {}, cellsOf(line).map((cell, index) => element(tag, { className: classes[index] ?? "" }, renderInline(cell))));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, [element("thead", {}, [row(lines[at], "th")]), element("tbody", {}, body)]), end];
}
