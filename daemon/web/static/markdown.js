// A reply's Markdown, as it streams. The daemon parses it, and every string that comes back becomes a text node.

import { copyButton } from "./actions.js";
import { parseMarkdown } from "./api.js";
import { element } from "./dom.js";

const DRAW_MS = 50;
const REST_PER_DRAW = 3; // so a long block, which is parsed whole each time, leaves the daemon mostly free
const MATHML = "http://www.w3.org/1998/Math/MathML";

function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, children] = tree;
  const node = tag.startsWith("m") ? document.createElementNS(MATHML, tag) : element(tag); // no HTML tag here does
  for (const child of children) node.append(build(child));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (tag !== "pre") return node;
  const language = element("span", {}, [node.dataset.language ?? ""]);
  const copy = copyButton(() => copy.closest("figure").querySelector("pre").textContent, "Copy the code");
  return element("figure", {}, [element("figcaption", {}, [language, copy]), node]);
}

/** Makes `shown` equal to `wanted`. What has not changed stays, and so does a selection or a click in it. */
function reconcile(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  const parts = [...wanted.childNodes];
  if (!shown.cloneNode().isEqualNode(wanted.cloneNode()) || shown.childNodes.length > parts.length) return shown.replaceWith(wanted);
  if (shown.nodeName === "BUTTON") return; // it may say "Copied"
  parts.forEach((part, index) => (shown.childNodes[index] ? reconcile(shown.childNodes[index], part) : shown.append(part)));
}

export class MarkdownView {
  node = element("div", { className: "markdown" });
  drawn = Promise.resolve(); // resolves once all the text so far shows
  #open = ""; // the text after the settled blocks, which are never sent again
  #settled = 0;
  #parsed = { blocks: [], length: 0 }; // what the daemon last made of it, and of how much
  #waiting = false;
  #notBefore = 0;

  append(text) {
    this.#open += text;
    if (this.#waiting) return;
    this.#waiting = true;
    this.drawn = this.drawn.then(() => this.#draw());
  }

  async #draw() {
    await new Promise((resolve) => setTimeout(resolve, this.#notBefore - performance.now()));
    this.#waiting = false;
    const [text, began] = [this.#open, performance.now()];
    const answer = await parseMarkdown(text).catch(() => null);
    // If the daemon cannot be asked, what it has parsed stays, and only the rest is plain.
    const plain = { blocks: [...this.#parsed.blocks, ["p", {}, [text.slice(this.#parsed.length)]]] };
    const { blocks, settled_blocks: settled = 0, settled_lines: lines } = answer ?? plain;
    const shown = [...this.node.children].slice(this.#settled);
    const built = blocks.map((block) => Object.assign(build(block), { dir: "auto" }));
    built.forEach((block, index) => (shown[index] ? reconcile(shown[index], block) : this.node.append(block)));
    for (const extra of shown.slice(blocks.length)) extra.remove();
    this.#settled += settled;
    const cut = lines ? [...text.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length)[lines - 1] : 0;
    this.#open = this.#open.slice(cut);
    if (answer) this.#parsed = { blocks: blocks.slice(settled), length: text.length - cut };
    this.#notBefore = performance.now() + Math.max(DRAW_MS, REST_PER_DRAW * (performance.now() - began));
  }
}
