// The models on offer, with load, unload and pin.

import { actionButton } from "./actions.js";
import { byId, element, keyedList, setBadge, setText } from "./dom.js";
import { bytes, count, counted, duration, facts } from "./format.js";

const KINDS = { generate: "Chat", embed: "Embeddings", rerank: "Reranker" };
const STATES = {
  stopped: ["On disk", "idle"],
  starting: ["Loading", "busy"],
  ready: ["Loaded", "good"],
  stopping: ["Unloading", "busy"],
  failed: ["Failed", "bad"],
};

export function modelsPanel(refresh) {
  const show = keyedList(byId("models"), (model) => model.name, (name) => createRow(name, refresh));
  const wasInUse = new Set();
  return ({ models }) => {
    // Models in use come first. They stay there once unloaded, and no row moves from under the user's hand.
    if (!byId("models").matches(":hover, :focus-within")) {
      for (const model of models) if (model.state !== "stopped") wasInUse.add(model.name);
    }
    show(models.toSorted((a, b) => wasInUse.has(b.name) - wasInUse.has(a.name)));
    const loaded = models.filter((model) => model.state === "ready").length;
    setText(byId("models-count"), `${loaded} of ${models.length} loaded`);
  };
}

function describe(model) {
  const left = model.expires - Date.now() / 1000;
  return facts(
    KINDS[model.kind],
    bytes(model.size),
    model.quantization_bits && `${model.quantization_bits}-bit`,
    model.context && `${count(model.context)} context`,
    model.worker !== model.name && `shares ${model.worker}`,
    model.restarts && counted(model.restarts, "restart"),
    left >= 1 && `unloads in ${duration(left)}`,
  );
}

function createRow(name, refresh) {
  let model;
  const isUp = () => model.state === "ready" || model.state === "starting";
  const details = element("p", { className: "muted" });
  const error = element("p", { className: "error" });
  const state = element("span", { className: "badge" });
  const pin = actionButton(() => ["pin", { model: name, pinned: !model.pinned }], refresh);
  const toggle = actionButton(() => [isUp() ? "unload" : "load", { model: name }], refresh);
  pin.setAttribute("aria-label", `Pin ${name}`);
  pin.title = "A pinned model stays in memory";
  const node = element("li", {}, [
    element("div", {}, [element("p", { className: "name" }, [name]), details, error]),
    state,
    element("div", { className: "actions" }, [pin, toggle]),
  ]);
  function update(current) {
    model = current;
    setText(details, describe(model));
    setText(error, model.error ?? "");
    setBadge(state, STATES[model.state]);
    setText(pin, model.pinned ? "Pinned" : "Pin");
    pin.setAttribute("aria-pressed", model.pinned);
    setText(toggle, isUp() ? "Unload" : "Load");
    toggle.setAttribute("aria-label", `${toggle.textContent} ${name}`);
  }
  return { node, update };
}
