// The list of saved conversations.

import { actionButton, steadily } from "./actions.js";
import { byId, element, row, setText } from "./dom.js";
import * as store from "./store.js";

/** `open(conversation)` shows one, and `deleted(id)` is told of one that is about to go. */
export async function showHistory(open, deleted) {
  const dialog = byId("history");
  const complain = (error) => setText(dialog.querySelector(".error"), `The browser's storage failed: ${error.message}`);

  function createRow(entry) {
    const readable = store.isReadable(entry);
    const onclick = () => store.load(entry.id).then((record) => (dialog.close(), open(record)), complain);
    const title = element("button", { className: "quiet title", disabled: !readable, onclick }, [entry.title]);
    const when = readable ? new Date(entry.updated).toLocaleString() : "Saved by another version of mlxd";
    const remove = actionButton("Delete", entry.title, async () => {
      if (!confirm(`Delete the conversation “${entry.title}”?`)) return;
      deleted(entry.id);
      await store.forget(entry.id).then(() => steadily(() => node.remove()), complain);
    });
    const node = row(title, [element("p", { className: "muted" }, [when])], readable ? [remove] : []);
    return node;
  }

  setText(dialog.querySelector(".error"), "");
  await store.list().then((entries) => dialog.querySelector("ul").replaceChildren(...entries.map(createRow)), complain);
  dialog.showModal();
}
