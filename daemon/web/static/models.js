// The models on offer, with load, unload, pin and remove.

import { actionButton, relabel } from "./actions.js";
import { admin, deleteModel } from "./api.js";
import { byId, element, keyedList, setBadge, setText } from "./dom.js";
import { bytes, count, counted, duration, facts, percent } from "./format.js";

const KINDS = { generate: "Chat", embed: "Embeddings", rerank: "Reranker" };
const STATES = {
  stopped: ["On disk", "idle"],
  starting: ["Loading", "busy"],
  ready: ["Loaded", "good"],
  unloading: ["Unloading", "busy"],
  stopping: ["Unloading", "busy"],
  failed: ["Failed", "bad"],
};

export function modelsPanel(refresh) {
  const show = keyedList(byId("models"), (model) => model.name, (name) => createRow(name, refresh));
  const ranks = new Map();
  const [summary, list] = byId("unusable").children;
  const showUnusable = keyedList(list, ([name]) => name, (name) => createUnusableRow(name, refresh));
  return ({ models, unusable }) => {
    showUnusable(Object.entries(unusable));
    byId("unusable").hidden = !list.children.length;
    setText(summary, `${counted(list.children.length, "model")} on disk cannot be served`);
    // Failed models come first, then those that have been in use. No row moves from under the user's hand.
    if (!byId("models").matches(":hover, :focus-within")) {
      for (const { name, state } of models) {
        if (state !== "stopped" || ranks.has(name)) ranks.set(name, state === "failed" ? 2 : 1);
      }
    }
    show(models.toSorted((a, b) => (ranks.get(b.name) ?? 0) - (ranks.get(a.name) ?? 0)));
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

function removeButton(name, refresh) {
  const remove = async () => confirm(`Delete ${name} from the disk?`) && deleteModel(name);
  const button = actionButton(remove, refresh, "Remove");
  button.classList.add("quiet", "for-owner");
  button.setAttribute("aria-label", `Remove ${name}`);
  return button;
}

function createUnusableRow(name, refresh) {
  const details = element("p", { className: "muted" });
  const node = element("li", {}, [
    element("div", {}, [element("p", { className: "name" }, [name]), details]),
    element("div", { className: "actions" }, [removeButton(name, refresh)]),
  ]);
  return { node, update: ([, reason]) => setText(details, reason) };
}

function createRow(name, refresh) {
  let model;
  const isUp = () => model.state === "ready" || model.state === "starting";
  const details = element("p", { className: "muted" });
  const parts = element("div");
  const showParts = keyedList(parts, (part) => part.rank, createPartRow);
  const error = element("p", { className: "error" });
  const state = element("span", { className: "badge" });
  const pin = actionButton(() => admin("pin", { model: name, pinned: !model.pinned }), refresh);
  const toggle = actionButton(() => admin(isUp() ? "unload" : "load", { model: name }), refresh);
  const clear = actionButton(() => admin("unload", { model: name }), refresh, "Clear");
  const remove = removeButton(name, refresh);
  clear.setAttribute("aria-label", `Clear the failure of ${name}`);
  pin.setAttribute("aria-label", `Pin ${name}`);
  pin.title = "A pinned model stays in memory";
  const node = element("li", {}, [
    element("div", {}, [element("p", { className: "name" }, [name]), details, parts, error]),
    state,
    element("div", { className: "actions" }, [remove, clear, pin, toggle]),
  ]);
  function update(current) {
    model = current;
    setText(details, describe(model));
    showParts(model.parts);
    setText(error, model.error ?? model.info?.warnings.join(". ") ?? "");
    clear.hidden = model.state !== "failed" || !model.size; // one whose folder is missing would fail again at once
    remove.hidden = !model.folder.includes(`/models--${name.replace("/", "--")}/snapshots/`); // the Hub's cache
    setBadge(state, STATES[model.state]);
    setText(pin, model.pinned ? "Pinned" : "Pin");
    pin.setAttribute("aria-pressed", model.pinned);
    relabel(toggle, isUp() ? "Unload" : "Load");
    toggle.setAttribute("aria-label", `${toggle.textContent} ${name}`);
  }
  return { node, update };
}
