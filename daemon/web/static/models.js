// The models on offer, with load, unload, pin, settings and remove.

import { actionButton, relabel } from "./actions.js";
import { admin } from "./api.js";
import { byId, element, keyedList, row, setBadge, setText } from "./dom.js";
import { bytes, count, counted, duration, facts, percent } from "./format.js";
import { removalControls } from "./removal.js";
import { showModelSettings } from "./settings.js";

const KINDS = { generate: "Chat", embed: "Embeddings", rerank: "Reranker", transcribe: "Transcription" };
const STATES = {
  stopped: ["On disk", "idle"],
  starting: ["Loading", "busy"],
  ready: ["Loaded", "good"],
  unloading: ["Unloading", "busy"],
  stopping: ["Unloading", "busy"],
  failed: ["Failed", "bad"],
};

export function modelsPanel() {
  const show = keyedList(byId("models"), (model) => model.name, createRow);
  const ranks = new Map();
  const [summary, list] = byId("unusable").children;
  const showUnusable = keyedList(list, ([name]) => name, createUnusableRow);
  return ({ models, unusable, library }) => {
    showUnusable(Object.entries(unusable), library);
    byId("unusable").hidden = !list.children.length;
    setText(summary, `${counted(list.children.length, "model")} on disk cannot be served`);
    // Failed models come first, then those that have been in use. No row moves from under the user's hand.
    if (!byId("models").matches(":hover, :focus-within")) {
      for (const { name, state } of models) {
        if (state !== "stopped" || ranks.has(name)) ranks.set(name, state === "failed" ? 2 : 1);
      }
    }
    show(models.toSorted((a, b) => (ranks.get(b.name) ?? 0) - (ranks.get(a.name) ?? 0)), library);
    const loaded = models.filter((model) => model.state === "ready").length;
    setText(byId("models-count"), `${loaded} of ${models.length} loaded`);
  };
}

function describe(model) {
  const left = model.expires - Date.now() / 1000;
  return facts(
    KINDS[model.kind],
    model.vision && "vision",
    model.size && bytes(model.size),
    model.quantization,
    model.context && `${count(model.context)} context`,
    ...Object.entries(model.stats?.drafts ?? {}).map(([name, [drafted, accepted]]) =>
      drafted ? `${name} drafts ${percent(accepted / drafted)} kept` : `${name} drafts ready`,
    ),
    model.worker !== model.name && `shares ${model.worker}`,
    model.restarts && counted(model.restarts, "restart"),
    left >= 1 && `unloads in ${duration(left)}`,
  );
}

function describePart({ node, split, rank, layers, state, memory_used, memory_budget, link, round_trip }) {
  return facts(
    node ?? "This Mac",
    split === "pipeline" ? `layers ${layers.join("–")}` : `shard ${rank}`,
    state !== "ready" && state,
    `${bytes(memory_used)} of ${bytes(memory_budget)}`,
    node && `${link}, ${(1000 * round_trip).toFixed(1)} ms`,
  );
}

function createPartRow() {
  const node = element("p", { className: "muted" });
  return { node, update: (part) => setText(node, describePart(part)) };
}

function createUnusableRow(name) {
  const [details, removal] = [element("p", { className: "muted" }), removalControls(name)];
  function update([, reason], library) {
    setText(details, reason);
    removal.update(library);
  }
  return { node: row(name, [details, removal.line], removal.buttons), update };
}

function createRow(name) {
  let model;
  const isUp = () => model.state === "ready" || model.state === "starting";
  const details = element("p", { className: "muted" });
  const parts = element("div");
  const showParts = keyedList(parts, (part) => part.rank, createPartRow);
  const error = element("p", { className: "error" });
  const notes = element("p", { className: "muted notes" });
  const state = element("span", { className: "badge" });
  const pin = actionButton("Pin", name, () => admin("pin", { model: name, pinned: !model.pinned }));
  const toggle = actionButton("Load", name, () => admin(isUp() ? "unload" : "load", { model: name }));
  const clear = actionButton("Clear", `the failure of ${name}`, () => admin("unload", { model: name }));
  const settings = actionButton("Settings", `of ${name}`, () => showModelSettings(model), "quiet for-owner");
  const removal = removalControls(name);
  pin.title = "A pinned model stays in memory";
  const node = row(name, [details, parts, notes, error, removal.line], [...removal.buttons, settings, clear, pin, toggle], state);
  function update(current, library) {
    model = current;
    setText(details, describe(model));
    showParts(model.parts);
    setText(notes, model.info?.warnings.join("\n") ?? "");
    setText(error, model.error ?? "");
    clear.hidden = model.state !== "failed";
    settings.hidden = !model.folder;
    removal.update(library);
    setBadge(state, STATES[model.state]);
    setText(pin, model.pinned ? "Pinned" : "Pin");
    pin.setAttribute("aria-pressed", model.pinned);
    relabel(toggle, isUp() ? "Unload" : "Load");
    toggle.setAttribute("aria-label", `${toggle.textContent} ${name}`);
  }
  return { node, update };
}
