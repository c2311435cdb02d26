// The dialog of settings, for a conversation and for a model's table in config.toml.

import { afterAction } from "./actions.js";
import { admin } from "./api.js";
import { byId, element, setText } from "./dom.js";

const number = (min, max, step = "any") => ({ type: "number", min, max, step });
// By key: a label, and the input's properties or the values to choose from.
export const CHAT_FIELDS = {
  system: ["System prompt", { rows: 4 }],
  temperature: ["Temperature", number(0, 100)],
  top_p: ["Top p", number(0, 1)],
  top_k: ["Top k", number(0, "", 1)],
  min_p: ["Min p", number(0, 1)],
  repetition_penalty: ["Repetition penalty", number(0.01, 100)],
  presence_penalty: ["Presence penalty", number(-2, 2)],
  max_tokens: ["Longest reply, in tokens", number(1, "", 1)],
  seed: ["Seed", number(0, Number.MAX_SAFE_INTEGER, 1)],
};
const MODEL_FIELDS = {
  context: ["Context, in tokens", number(2, "", 1)],
  idle_timeout: ["Unload when idle for", { type: "text", placeholder: "15m, 2h or never" }],
  pinned: ["Always loaded", [true, false]],
};
const TEXT_MODEL_FIELDS = {
  ...CHAT_FIELDS,
  thinking: ["Thinking", [true, false]],
  reasoning_effort: ["Reasoning effort", ["low", "medium", "high"]],
  kv_bits: ["KV cache bits", [8, 4]],
  speculation: ["Speculation", [true, false]],
  ...MODEL_FIELDS,
};
const spoken = (value) => ({ true: "On", false: "Off" })[value] ?? String(value);

function createField(key, [label, kind], value, usual) {
  const choices = Array.isArray(kind) && [...new Set([null, ...kind, value])];
  const input = choices
    ? element("select", {}, choices.map((each) => new Option(spoken(each ?? "Default"), each ?? "")))
    : element(kind.rows ? "textarea" : "input", { placeholder: usual ?? "Default", ...kind });
  input.value = value ?? "";
  const first = input.value;
  const typed = () => (input.value === "" ? null : kind.type === "number" ? input.valueAsNumber : input.value);
  const change = () => (input.value === first ? [] : [[key, choices ? choices[input.selectedIndex] : typed()]]);
  return { node: element("label", {}, [label, input]), change };
}

/** `save(changes)` gets the keys that were changed, with null for those that were emptied. */
export function showSettings({ title, fields, stated, usual = {}, save }) {
  const [dialog, error] = ["settings", "settings-error"].map(byId);
  const inputs = Object.entries(fields).map(([key, field]) =>
    createField(key, field, stated[key] ?? null, key in stated ? null : usual[key]),
  );
  setText(byId("settings-title"), title);
  setText(error, "");
  byId("fields").replaceChildren(...inputs.map((input) => input.node));
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    const changes = Object.fromEntries(inputs.flatMap((input) => input.change()));
    await save(changes).then(() => dialog.close(), ({ message }) => setText(error, message));
  };
  dialog.showModal();
}

export async function showModelSettings({ name: model, kind }) {
  const { stated, in_force: usual } = await admin("settings", { model });
  const profile = ["Save as a new profile named", { type: "text", placeholder: "Leave empty to change this model" }];
  async function save({ profile, ...settings }) {
    const previous = Object.fromEntries(Object.keys(settings).map((key) => [key, stated[key] ?? null]));
    await admin("settings", { model, settings, previous, profile: profile?.trim() || null });
    await afterAction.refresh();
  }
  showSettings({ title: model, fields: { ...(kind === "generate" ? TEXT_MODEL_FIELDS : MODEL_FIELDS), profile }, stated, usual, save });
}
