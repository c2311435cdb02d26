// What is wrong, above everything else on the page, and the header's word for the server's state.

import { byId, element, keyedList, setBadge, setText } from "./dom.js";
import { counted } from "./format.js";

const TRANSITIONS = { starting: ["Starting", "busy"], stopping: ["Stopping", "busy"] };

export function problemsPanel() {
  const show = keyedList(byId("failures"), (model) => model.name, createRow);
  new ResizeObserver(([{ target }]) => {
    const height = target.offsetHeight && target.offsetHeight + parseFloat(getComputedStyle(target).marginBottom);
    document.documentElement.style.setProperty("--problems", `${height}px`);
  }).observe(byId("problems"));
  return ({ models, health, config_error: configError }) => {
    const failed = models.filter((model) => model.error && model.name === model.worker);
    show(failed);
    setText(byId("config-error"), configError ? `The old config stays in force: ${configError}` : "");
    const problem = (failed.length && `${counted(failed.length, "model")} failed`) || (configError && "Config not applied");
    setBadge(byId("connection"), TRANSITIONS[health] ?? (problem ? [problem, "bad"] : ["Running", "good"]));
  };
}

function createRow(name) {
  const reason = element("span");
  const node = element("li", { className: "error" }, [element("b", {}, [name]), " failed: ", reason]);
  return { node, update: (model) => setText(reason, model.error) };
}
