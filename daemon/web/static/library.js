// Pulling a model from Hugging Face, with progress, and the models to begin with.

import { actionButton, steadily } from "./actions.js";
import { fetchLibrary, pullModel } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { bytes, facts } from "./format.js";

const FORCE_HINT = /\. To download it anyway.*/;

export function libraryPanel(refresh) {
  const [form, name] = ["pull-form", "pull-name"].map(byId);
  const start = (model, force = false) => steadily(() => byId("pulls").append(createRow(model, force, start, refresh)));
  form.onsubmit = (event) => {
    event.preventDefault();
    start(name.value.trim());
    name.value = "";
  };
  // The download stops with the page.
  window.onbeforeunload = (event) => {
    if (byId("pulls").querySelector("progress:not([hidden])")) event.preventDefault();
  };
  let asked = false;
  return async () => {
    if (asked) return;
    asked = true;
    const library = await fetchLibrary().catch(() => null);
    if (!library) return (asked = false);
    form.hidden = !library.allowed;
    byId("dashboard").classList.toggle("owner", library.allowed);
    byId("suggestions").replaceChildren(...library.suggestions.map((model) => createSuggestion(model, start)));
  };
}

function createSuggestion({ name, size, note }, start) {
  const pull = actionButton(async () => start(name), () => {}, "Pull");
  pull.setAttribute("aria-label", `Pull ${name}`);
  pull.classList.add("for-owner");
  return element("li", {}, [
    element("div", {}, [
      element("p", { className: "name" }, [name]),
      element("p", { className: "muted" }, [facts(`about ${bytes(size)}`, note)]),
    ]),
    element("div", { className: "actions" }, [pull]),
  ]);
}

function createRow(name, force, start, refresh) {
  const stop = new AbortController();
  const details = element("p", { className: "muted" }, ["Asking Hugging Face"]);
  const progress = element("progress");
  const error = element("p", { className: "error", role: "alert" });
  const close = actionButton(async () => stop.abort(), () => node.remove(), "Cancel");
  const insist = actionButton(async () => start(name, true), () => node.remove(), "Pull anyway");
  insist.hidden = true;
  progress.setAttribute("aria-label", `Pulling ${name}`);
  const node = element("li", {}, [
    element("div", {}, [element("p", { className: "name" }, [name]), details, progress, error]),
    element("div", { className: "actions" }, [insist, close]),
  ]);

  async function run() {
    for await (const { completed, total } of pullModel(name, force, stop.signal)) {
      if (!total) continue;
      progress.value = completed / total;
      setText(details, `${bytes(completed)} of ${bytes(total)}`);
    }
    steadily(() => node.remove());
    await refresh();
  }
  run().catch(({ message }) =>
    steadily(() => {
      details.hidden = progress.hidden = true;
      insist.hidden = !FORCE_HINT.test(message);
      setText(error, message.replace(FORCE_HINT, "."));
      setText(close, "Close");
    }),
  );
  return node;
}
