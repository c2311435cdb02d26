// One reply in the chat, as it streams: folded thinking, the answer in Markdown, and its speed.

import { element, setText } from "./dom.js";
import { count, counted, duration, facts, percent, rate } from "./format.js";
import { renderMarkdown } from "./markdown.js";

const DRAW_MS = 50;
const REST_PER_DRAW = 4; // a draw reads the whole reply, so a long one is drawn less often
const MIN_MEASURED_SECONDS = 0.5;

export class Reply {
  content = "";
  #reasoning = "";
  #id = "";
  #tokensPerSecond = null;
  #started = performance.now();
  #firstToken = null;
  #thoughtEnded = null;
  #timings = null;
  #finishReason = null;
  #timer = null;
  #restMs = DRAW_MS;
  #following;

  #summary = element("summary");
  #thought = element("p", { className: "thought" });
  #thinking = element("details", { hidden: true }, [this.#summary, this.#thought]);
  #answer = element("div", { className: "markdown" });
  #error = element("p", { className: "error" });
  #speed = element("span", { className: "speed muted" }, ["Waiting for the first token"]);
  #footer = element("footer", {}, [this.#speed]);
  node = element("article", { className: "reply" }, [this.#thinking, this.#answer, this.#error, this.#footer]);

  /** `following(change)` makes a change to the page, and keeps the end of the chat in view. */
  constructor(following) {
    this.#following = following;
    this.node.setAttribute("aria-busy", true);
  }

  add({ choices: [choice], timings, id }) {
    this.#id = id;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    this.#timings = timings ?? this.#timings;
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    if (!content && !reasoning) return;
    this.#firstToken ??= performance.now();
    if (content) this.#thoughtEnded ??= performance.now();
    this.content += content ?? "";
    this.#reasoning += reasoning ?? "";
    this.#timer ??= setTimeout(() => {
      const began = performance.now();
      this.#following(() => this.#draw());
      this.#restMs = Math.max(DRAW_MS, REST_PER_DRAW * (performance.now() - began));
    }, this.#restMs);
  }

  /** Chunks do not say how many tokens they hold, so until the end the speed comes from the daemon's status. */
  measure(requests) {
    const tokens = requests.find((request) => this.#id.endsWith(request.id))?.completion_tokens;
    const seconds = (performance.now() - this.#firstToken) / 1000;
    if (this.#firstToken && tokens > 1 && seconds > MIN_MEASURED_SECONDS) this.#tokensPerSecond = (tokens - 1) / seconds;
  }

  end({ stopped, error } = {}) {
    clearTimeout(this.#timer);
    this.#thoughtEnded ??= performance.now();
    this.#following(() => {
      this.#draw();
      setText(this.#error, error?.message ?? "");
      setText(this.#speed, facts(stopped && "Stopped", this.#finishReason === "length" && "Cut off", this.#figures()));
      if (this.content && navigator.clipboard) this.#footer.append(this.#copyButton());
    });
    this.node.removeAttribute("aria-busy");
  }

  message() {
    return { role: "assistant", content: this.content, reasoning_content: this.#reasoning || undefined };
  }

  #draw() {
    this.#timer = null;
    this.#thinking.hidden = !this.#reasoning;
    const seconds = (this.#thoughtEnded - this.#firstToken) / 1000;
    setText(this.#summary, this.#thoughtEnded ? `Thought for ${duration(seconds)}` : "Thinking…");
    setText(this.#thought, this.#reasoning);
    setText(this.#speed, this.#figures());
    // Blocks that have not changed stay, and so does a selection in them.
    const shown = [...this.#answer.children];
    const blocks = renderMarkdown(this.content);
    blocks.forEach((block, index) => {
      if (index >= shown.length) this.#answer.append(block);
      else if (!block.isEqualNode(shown[index])) shown[index].replaceWith(block);
    });
    for (const extra of shown.slice(blocks.length)) extra.remove();
  }

  #figures() {
    const wait = this.#firstToken && `first token in ${duration((this.#firstToken - this.#started) / 1000)}`;
    const timings = this.#timings;
    const speed = timings?.predicted_per_second ?? this.#tokensPerSecond;
    return facts(
      speed && `${rate(speed)} tokens/s`,
      timings && counted(timings.predicted_n, "token"),
      wait,
      timings?.cache_n && `${count(timings.cache_n)} cached`,
      timings?.draft_n && `${percent(timings.draft_n_accepted / timings.draft_n)} of drafts kept`,
    );
  }

  #copyButton() {
    const button = element("button", { className: "quiet" }, ["Copy"]);
    button.onclick = () => navigator.clipboard.writeText(this.content).then(() => setText(button, "Copied"));
    button.onblur = () => setText(button, "Copy");
    return button;
  }
}
