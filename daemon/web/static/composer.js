// The box in which a question is written, or an earlier one is edited.

import { isRepeat, relabel } from "./actions.js";
import { keepInTab, tabStorage } from "./api.js";
import { attachmentTray } from "./attachments.js";
import { byId, setText } from "./dom.js";

const [form, prompt, send, cancel] = ["composer", "prompt", "send", "cancel-edit"].map(byId);

/** `ask(question, at)` sends one, in place of turn `at` if it was edited. */
export function createComposer({ ask, stop, changed }) {
  const tray = attachmentTray(changed);
  let editing = null; // the turn's place, and the draft that it displaced
  let canSend = false;

  const remember = () => keepInTab(editing ? "edit" : "draft", prompt.value);

  function fill({ text, files }) {
    prompt.value = text;
    remember();
    tray.show(files);
  }

  function setEditing(state) {
    editing = state;
    keepInTab("editAt", String(state?.at ?? ""));
    cancel.hidden = !state;
    byId("transcript").querySelector(".edited")?.classList.remove("edited");
    byId("transcript").children[state?.at]?.classList.add("edited");
  }

  function endEdit() {
    if (!editing) return;
    const { draft } = editing;
    setEditing(null);
    fill(draft);
  }

  function edit(turn, at) {
    setEditing({ at, draft: editing?.draft ?? { text: prompt.value, files: tray.files() } });
    fill(turn);
    prompt.focus();
  }

  async function submit() {
    const files = await tray.read();
    if (!canSend || !(prompt.value.trim() || files.length)) return;
    const [question, at] = [{ text: prompt.value, files }, editing?.at];
    fill({ text: "", files: [] });
    endEdit();
    ask(question, at);
  }

  prompt.value = tabStorage.draft ?? "";
  prompt.oninput = remember;
  cancel.onclick = () => (endEdit(), prompt.focus());
  send.onclick = (click) => {
    if (isRepeat(click)) click.preventDefault();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (send.textContent === "Stop") stop();
    else submit();
  };
  prompt.onkeydown = (event) => {
    // Safari ends a composition before its Enter arrives, and marks that key with code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    submit();
  };
  byId("chat").onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    if (send.textContent === "Stop") stop();
    else if (editing) cancel.click();
  };

  return {
    endEdit,
    focus: () => prompt.focus(),
    edit,
    resumeEdit(turns) {
      const { editAt, edit: text = "" } = tabStorage; // from before a reload, which the turn may not have survived
      if (editAt) edit({ text, files: turns[editAt]?.files ?? [] }, Math.min(editAt, turns.length));
    },
    update({ model, running, hasImages }) {
      const isBlind = model && !model.vision;
      const isBlocked = isBlind && tray.files().some((file) => file.isImage);
      const advice = isBlocked ? "Remove the image, or choose another model." : "It will not see the earlier images.";
      setText(byId("text-only"), isBlocked || (isBlind && hasImages) ? `${model.name} reads only text. ${advice}` : "");
      canSend = model && !running && !isBlocked;
      relabel(send, running ? "Stop" : "Send");
      send.disabled = !running && !canSend;
    },
  };
}
