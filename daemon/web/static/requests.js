// The requests in flight, with their progress and a way to cancel them.

import { actionButton } from "./actions.js";
import { byId, element, keyedList, setBadge, setText } from "./dom.js";
import { count, counted, duration, facts } from "./format.js";

const PHASES = {
  queued: ["Queued", "idle"],
  prefill: ["Prefill", "busy"],
  decode: ["Decoding", "good"],
  paused: ["Paused", "busy"],
};

export function requestsPanel(refresh) {
  const list = byId("requests");
  const show = keyedList(list, (request) => request.id, (id) => createRow(id, refresh));
  return ({ requests, counters }) => {
    const hadFocus = list.contains(document.activeElement);
    show(requests);
    if (hadFocus && !list.contains(document.activeElement)) byId("requests-title").focus();
    const failed = counters.errors && `${count(counters.errors)} failed`;
    setText(byId("requests-count"), facts(`${requests.length} running`, `${count(counters.requests)} ended`, failed));
  };
}

const isPrefilling = (request) => request.phase === "prefill" && request.prompt_tokens > 0;

function describe(request) {
  const read = isPrefilling(request) ? `${count(request.computed_tokens)} of ` : "";
  return facts(
    request.id,
    request.operation !== "generate" && request.operation,
    request.prompt_tokens && read + counted(request.prompt_tokens, "prompt token"),
    request.cached_tokens && `${count(request.cached_tokens)} cached`,
    request.completion_tokens && `${count(request.completion_tokens)} written`,
    duration(request.seconds),
  );
}

function createRow(id, refresh) {
  const model = element("p", { className: "name" });
  const details = element("p", { className: "muted" });
  const progress = element("progress");
  const phase = element("span", { className: "badge" });
  const cancel = actionButton(() => ["cancel", { id }], refresh);
  cancel.textContent = "Cancel";
  cancel.setAttribute("aria-label", `Cancel ${id}`);
  progress.setAttribute("aria-label", "Prefill");
  const node = element("li", {}, [
    element("div", {}, [model, details, progress]),
    phase,
    element("div", { className: "actions" }, [cancel]),
  ]);
  function update(request) {
    setText(model, request.model);
    setText(details, describe(request));
    setBadge(phase, PHASES[request.phase]);
    progress.hidden = !isPrefilling(request);
    progress.value = request.computed_tokens / Math.max(1, request.prompt_tokens);
  }
  return { node, update };
}
