// Markdown within a block: emphasis, code and links, in one pass with a stack of open marks.
// A mark that is never closed stays text. An image becomes a link, so that a reply can fetch nothing.

import { element } from "./dom.js";

const MAX_OPEN = 16;
const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;
const WORD = /[\p{L}\p{N}]/u;
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<emphasis>\*+|_+|~~)/,
    /(?<bracket>!?\[)/,
    /\](?:\((?<address>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"()]*")?\))?/,
    /(?<bare>https?:\/\/[^\s<>()[\]`]*[\w/=#-])/,
    /\n/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function renderInline(text) {
  const spans = new Spans();
  const codeEnds = pairTicks(text);
  let at = 0;
  for (let match; (TOKEN.lastIndex = at), (match = TOKEN.exec(text)); ) {
    spans.add(text.slice(at, match.index));
    at = TOKEN.lastIndex;
    const { escaped, ticks, emphasis, bracket, address, bare } = match.groups;
    if (ticks && codeEnds.has(match.index)) {
      const end = codeEnds.get(match.index);
      spans.add(element("code", {}, [text.slice(at, end)]));
      at = end + ticks.length;
    } else if (emphasis) spans.emphasis(emphasis, text[match.index - 1] ?? " ", text[at] ?? " ");
    else if (bracket) spans.open(bracket);
    else if (match[0].startsWith("]")) spans.closeBracket(match[0], address);
    else if (bare && !spans.inBrackets()) spans.add(link(bare, [bare]));
    else spans.add(match[0] === "\n" ? element("br") : (escaped ?? match[0]));
  }
  spans.add(text.slice(at));
  return spans.finish();
}

/** From the place of each run of backticks to that of the next run of its length. */
function pairTicks(text) {
  const [ends, previous] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (previous.has(run)) ends.set(previous.get(run), index);
    previous.set(run, index);
  }
  return ends;
}

const link = (href, children) => element("a", { href, target: "_blank", rel: "noopener noreferrer" }, children);

class Spans {
  #stack = [{ mark: "", nodes: [] }];

  add(node) {
    if (node) this.#stack.at(-1).nodes.push(node);
  }

  open(mark) {
    if (this.#stack.length > MAX_OPEN) this.add(mark);
    else this.#stack.push({ mark, nodes: [] });
  }

  inBrackets() {
    return this.#find("[") > 0;
  }

  closeBracket(source, address) {
    const depth = this.#find("[");
    if (depth > 0 && SAFE_ADDRESS.test(address ?? "")) {
      this.#unwindTo(depth);
      const { nodes } = this.#stack.pop();
      this.add(link(address, nodes.length ? nodes : [address]));
    } else {
      if (depth > 0) this.#unwindTo(depth - 1);
      this.add(source);
    }
  }

  emphasis(run, before, after) {
    const [sign, inWord] = [run[0], WORD.test(before) && WORD.test(after)];
    // snake_case and 2*3 are not emphasis.
    if (run.length > 3 || (inWord && (sign === "_" || /\d/.test(before)))) return this.add(run);
    for (let depth; run && /\S/.test(before) && (depth = this.#find(sign)) > 0; ) {
      // In `**a *b* c**` the second mark opens, and in `**a*b*c**` too.
      if (WORD.test(after) && run.length !== this.#stack[depth].mark.length) break;
      this.#unwindTo(depth);
      const span = this.#stack.at(-1);
      const used = Math.min(2, run.length, span.mark.length);
      span.nodes = [element(sign === "~" ? "del" : used === 2 ? "strong" : "em", {}, span.nodes)];
      span.mark = span.mark.slice(used);
      run = run.slice(used);
      if (!span.mark) this.#unwindTo(depth - 1);
    }
    if (run && /\S/.test(after) && !(sign === "_" && WORD.test(before))) this.open(run);
    else this.add(run);
  }

  finish() {
    this.#unwindTo(0);
    return this.#stack[0].nodes;
  }

  #find(sign) {
    return this.#stack.findLastIndex(({ mark }) => mark.endsWith(sign));
  }

  /** Gives up the spans above `depth`: their marks become text. */
  #unwindTo(depth) {
    while (this.#stack.length > depth + 1) {
      const { mark, nodes } = this.#stack.pop();
      for (const node of [mark, ...nodes]) this.add(node);
    }
  }
}
