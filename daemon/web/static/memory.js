// What the workers hold, against the machine's budget.

import { byId, element, setText } from "./dom.js";
import { bytes } from "./format.js";

const PARTS = [
  { title: "Weights", tone: "accent", size: (model) => model.info?.weight_bytes },
  { title: "Running requests", tone: "gold", size: (model) => model.stats?.live_bytes },
  { title: "Cached prompts", tone: "teal", size: (model) => model.stats?.prefix_bytes },
];

export function memoryPanel() {
  const bar = byId("memory-bar");
  const parts = PARTS.map(({ title, tone, size }) => {
    const [segment, amount] = [element("span"), element("b")];
    const entry = element("li", { className: "muted" }, [`${title} `, amount]);
    for (const node of [segment, entry]) node.style.setProperty("--tone", `var(--${tone})`);
    bar.append(segment);
    byId("memory-legend").append(entry);
    return { segment, amount, size };
  });
  return ({ models, memory_used: used, memory_budget: budget }) => {
    const workers = new Map(models.map((model) => [model.worker, model])); // names can share one
    for (const { segment, amount, size } of parts) {
      const total = [...workers.values()].reduce((sum, model) => sum + (size(model) ?? 0), 0);
      segment.style.width = `${(100 * total) / budget}%`;
      setText(amount, bytes(total));
    }
    const summary = `${bytes(used)} of ${bytes(budget)}`;
    setText(byId("memory-total"), summary);
    bar.setAttribute("aria-valuenow", used);
    bar.setAttribute("aria-valuemax", budget);
    bar.setAttribute("aria-valuetext", summary);
  };
}
