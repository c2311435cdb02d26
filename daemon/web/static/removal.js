// Removing a model or a profile. The daemon carries it out, so it goes on through a reload.

import { actionButton } from "./actions.js";
import { admin } from "./api.js";
import { element, setText } from "./dom.js";
import { bytes } from "./format.js";

function question(name, { size, dependents, in_config: inConfig }) {
  if (size === null) return `Delete ${name} and its settings from config.toml? No weights are deleted.`;
  const names = dependents.length ? `\n\nThese need it, and will stop working: ${dependents.join(", ")}.` : "";
  const table = inConfig ? "\n\nconfig.toml names it, so it will show as missing until you delete its table there." : "";
  return `Delete ${name} (${bytes(size)}) from the disk?${names}${table}`;
}

/** A row's line that says how its removal stands, and its buttons. */
export function removalControls(model) {
  const line = element("p", { className: "removal", role: "status" });
  const remove = actionButton("Remove", model, async () => {
    if (confirm(question(model, await admin("remove", { model, dry_run: true })))) await admin("remove", { model });
  }, "quiet for-owner");
  const keep = actionButton("Keep", model, () => admin("remove", { model, cancel: true }), "for-owner");
  function update({ removable, removals }) {
    const removal = Object.hasOwn(removals, model) && removals[model];
    const progress = removal.waiting_for ? `To be removed: waiting for ${removal.waiting_for}` : "Deleting";
    setText(line, !removal ? "" : removal.error ? `Not removed: ${removal.error}` : progress);
    remove.hidden = !removable.includes(model) || Boolean(removal && !removal.error);
    keep.hidden = !(removal.waiting_for || removal.error);
  }
  return { line, buttons: [remove, keep], update };
}
