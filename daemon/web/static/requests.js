// The requests in flight, with their progress and a way to cancel them.

import { actionButton } from "./actions.js";
import { admin } from "./api.js";
import { byId, element, keyedList, row, setBadge, setText } from "./dom.js";
import { count, counted, duration, facts } from "./format.js";

const PHASES = {
  queued: ["Queued", "idle"],
  prefill: ["Prefill", "busy"],
  decode: ["Decoding", "good"],
  paused: ["Paused", "busy"],
  ended: ["Ended", "idle"],
};
const LINGER_MS = 2000; // an ended request's row keeps its place this long, since a finger gives no warning
const AIMING_MS = 30_000; // and for as long as the pointer is over the list, unless it was left there

export function requestsPanel() {
  const list = byId("requests");
  const show = keyedList(list, (request) => request.id, createRow);
  const rows = new Map();
  let pointed = -Infinity;
  list.onpointermove = () => (pointed = performance.now());
  list.onpointerleave = () => (pointed = -Infinity);
  return ({ requests, counters }) => {
    const now = performance.now();
    for (const [id, shown] of rows) {
      rows.set(id, { ended: now, ...shown, phase: "ended", waiting_for: null });
      if (now - shown.ended > LINGER_MS && now - pointed > AIMING_MS) rows.delete(id);
    }
    for (const request of requests) rows.set(request.id, request);
    show([...rows.values()]);
    const failed = counters.errors && `${count(counters.errors)} failed`;
    setText(byId("requests-count"), facts(`${requests.length} running`, `${count(counters.requests)} ended`, failed));
  };
}

const isPrefilling = (request) => request.phase === "prefill" && request.prompt_tokens > 0;

function describe(request) {
  const read = isPrefilling(request) ? `${count(request.computed_tokens)} of ` : "";
  return facts(
    request.waiting_for && `Waiting for ${request.waiting_for}`,
    request.id,
    request.operation !== "generate" && request.operation,
    request.prompt_tokens && read + counted(request.prompt_tokens, "prompt token"),
    request.cached_tokens && `${count(request.cached_tokens)} cached`,
    request.completion_tokens && `${count(request.completion_tokens)} written`,
    duration(request.seconds),
  );
}

function createRow(id) {
  const model = element("span");
  const details = element("p", { className: "muted" });
  const progress = element("progress", { ariaLabel: "Prefill" });
  const phase = element("span", { className: "badge" });
  const node = row(model, [details, progress], [actionButton("Cancel", id, () => admin("cancel", { id }))], phase);
  function update(request) {
    node.style.minHeight = `${node.offsetHeight}px`; // a row that shrank would move those below it
    node.classList.toggle("ended", request.phase === "ended");
    setText(model, request.model);
    setText(details, describe(request));
    setBadge(phase, PHASES[request.phase]);
    progress.hidden = !isPrefilling(request);
    progress.value = request.computed_tokens / Math.max(1, request.prompt_tokens);
  }
  return { node, update };
}
