// One reply in the chat, as it streams: folded thinking, the answer in Markdown, and its speed.

import { copyButton } from "./actions.js";
import { element, setText } from "./dom.js";
import { count, counted, duration, facts, percent, rate } from "./format.js";
import { MarkdownView } from "./markdown.js";

const MIN_MEASURED_SECONDS = 0.5;
const RESTORED_AT_ONCE = 50_000; // characters. The daemon parses up to twice as many
const NO_TOKEN_YET = "Waiting for the first token";

export class Reply {
  record = { content: "", reasoning: "", note: "Interrupted", error: "" }; // what is saved of it
  #id = "";
  #tokensPerSecond = null;
  #started = performance.now();
  #firstToken = null;
  #thoughtEnded = null;
  #timings = null;
  #finishReason = null;
  #waitingFor = null;
  #ended = false;

  #summary = element("summary");
  #thought = element("p", { className: "thought" });
  #thinking = element("details", { hidden: true }, [this.#summary, this.#thought]);
  #answer = new MarkdownView();
  #error = element("p", { className: "error" });
  #speed = element("span", { className: "speed muted" }, [NO_TOKEN_YET]);
  #footer = element("footer", {}, [this.#speed]);
  node = element("article", { className: "reply" }, [this.#thinking, this.#answer.node, this.#error, this.#footer]);

  constructor() {
    this.node.setAttribute("aria-busy", true);
  }

  static restored(record) {
    const reply = Object.assign(new Reply(), { record });
    reply.#thought.append(record.reasoning);
    reply.#thinking.hidden = !record.reasoning;
    setText(reply.#summary, "Thought");
    (async () => {
      for (let start = 0; start < record.content.length; start += RESTORED_AT_ONCE) {
        reply.#answer.append(record.content.slice(start, start + RESTORED_AT_ONCE));
        await reply.#answer.drawn;
      }
      reply.#finish();
    })();
    return reply;
  }

  add({ choices: [choice], timings, id }) {
    this.#id = id;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    this.#timings = timings ?? this.#timings;
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    if (!content && !reasoning) return;
    this.#waitingFor = null;
    this.#firstToken ??= performance.now();
    if (content) this.#thoughtEnded ??= performance.now();
    this.record.content += content ?? "";
    this.record.reasoning += reasoning ?? "";
    if (content) this.#answer.append(content);
    if (reasoning) this.#thought.append(reasoning);
    this.#draw();
  }

  /** Chunks do not say how many tokens they hold, or why none come, so that is read from the daemon's status. */
  observe(requests) {
    const request = requests.find((request) => this.#id.endsWith(request.id));
    if (!request || this.#ended) return;
    const [tokens, seconds] = [request.completion_tokens, (performance.now() - this.#firstToken) / 1000];
    if (this.#firstToken && tokens > 1 && seconds > MIN_MEASURED_SECONDS) this.#tokensPerSecond = (tokens - 1) / seconds;
    this.#waitingFor = request.waiting_for;
    this.#draw();
  }

  end({ stopped, error = "" }) {
    this.#ended = true;
    this.#thoughtEnded ??= performance.now();
    this.#draw();
    this.record.note = facts(stopped && "Stopped", this.#finishReason === "length" && "Cut off", this.#figures());
    this.record.error = error;
    this.#answer.drawn.then(() => this.#finish());
  }

  #finish() {
    const { content, note, error } = this.record;
    setText(this.#error, error);
    setText(this.#speed, note);
    const source = element("pre", { className: "source" }, [content]);
    const toggle = element("button", { className: "quiet", title: "Show it exactly as written", ariaPressed: false }, ["Source"]);
    toggle.onclick = () => {
      const [shown, wanted] = source.isConnected ? [source, this.#answer.node] : [this.#answer.node, source];
      shown.replaceWith(wanted);
      toggle.ariaPressed = source.isConnected;
    };
    if (content) this.#footer.append(toggle, copyButton(() => content, "Copy the reply"));
    this.node.removeAttribute("aria-busy");
  }

  #draw() {
    this.#thinking.hidden = !this.record.reasoning;
    const seconds = (this.#thoughtEnded - this.#firstToken) / 1000;
    setText(this.#summary, this.#thoughtEnded ? `Thought for ${duration(seconds)}` : "Thinking…");
    if (this.#ended) return;
    setText(this.#speed, this.#waitingFor ? `Waiting for ${this.#waitingFor}` : this.#figures() || NO_TOKEN_YET);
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
}
