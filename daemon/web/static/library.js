// Finding a model on Hugging Face and pulling it, with progress, and the models to begin with.

import { actionButton, afterAction, steadily } from "./actions.js";
import { admin, pullModel } from "./api.js";
import { byId, element, keyedList, row, setText } from "./dom.js";
import { bytes, counted, facts } from "./format.js";

const FORCE_HINT = /\. To download it anyway.*/;

export function libraryPanel() {
  const [form, field, found] = ["pull-form", "pull-name", "found"].map(byId);
  const offers = (list) => keyedList(byId(list), (model) => model.name, createOffer);
  const [showSuggestions, showResults] = ["suggestions", "results"].map(offers);
  const isName = () => field.value.includes("/");
  const showSearch = (summary, models = []) => steadily(() => (setText(found, summary), showResults(models)));
  field.oninput = () => {
    setText(byId("find"), isName() ? "Pull" : "Search");
    showSearch("");
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const words = field.value.trim();
    if (isName()) return start(words);
    if (found.textContent === "Searching…") return;
    showSearch("Searching…");
    const { models, message } = await admin("search", { words }).catch((error) => error);
    if (words !== field.value.trim()) return;
    showSearch(message ?? `${counted(models.length, "MLX conversion")} with all those words in the name`, models);
  };
  // The download stops with the page.
  window.onbeforeunload = (event) => {
    if (byId("pulls").querySelector("progress:not([hidden])")) event.preventDefault();
  };
  return ({ library }) => {
    byId("dashboard").classList.toggle("owner", library.allowed);
    showSuggestions(library.suggestions);
  };
}

function createOffer(name) {
  const details = element("p", { className: "muted" });
  const node = row(name, [details], [actionButton("Pull", name, () => start(name), "for-owner")]);
  function update({ size, note, downloads, verdict, unsupported }) {
    setText(details, facts(`about ${bytes(size)}`, note, verdict, unsupported, downloads && counted(downloads, "download")));
    details.classList.toggle("error", Boolean(verdict) && verdict !== "fits");
  }
  return { node, update };
}

function start(name, force = false) {
  const stop = new AbortController();
  const details = element("p", { className: "muted" }, ["Asking Hugging Face"]);
  const progress = element("progress", { ariaLabel: `Pulling ${name}` });
  const outcome = element("p", { className: "outcome", role: "status" });
  const dismiss = () => steadily(() => (stop.abort(), node.remove()));
  const node = row(name, [details, progress, outcome], [actionButton("Cancel", name, dismiss)]);
  const again = (label, forced) => actionButton(label, name, () => (dismiss(), start(name, forced)));

  function end(message, ...buttons) {
    steadily(() => {
      details.hidden = progress.hidden = true;
      setText(outcome, message);
      outcome.classList.toggle("error", buttons.length > 0);
      node.lastChild.replaceChildren(...buttons, actionButton("Close", name, dismiss));
    });
  }

  async function run() {
    let [notes, downloaded] = [[], false];
    for await (const { status, completed, total } of pullModel(name, force, stop.signal)) {
      downloaded = true;
      if (total === undefined) notes.push(status);
      if (!total) continue;
      progress.value = completed / total;
      setText(details, `${bytes(completed)} of ${bytes(total)}`);
    }
    await afterAction.refresh();
    end([downloaded ? "Pulled." : "Already here: there was nothing to download.", ...notes].join(" "));
  }
  run().catch(({ message }) =>
    end(message.replace(FORCE_HINT, "."), FORCE_HINT.test(message) ? again("Pull anyway", true) : again("Retry", force)),
  );
  steadily(() => byId("pulls").appendChild(node).scrollIntoView({ block: "nearest" }));
}
