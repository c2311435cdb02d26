// Live plots. Each is the ratio of two of the daemon's running totals, taken between polls.

import { byId, element, setText } from "./dom.js";
import { duration, percent, rate } from "./format.js";

const WINDOW_SECONDS = 120;
const MIN_INTERVAL_SECONDS = 0.5; // a refresh after a click comes too soon to give a steady rate

// `smooth` is how many polls one value covers. Without it, a point covers one and the headline all.
// `top` fixes the scale.
const PLOTS = [
  { title: "Tokens per second", of: "completion_tokens", per: "uptime", format: rate, tone: "accent", smooth: 4 },
  { title: "Time to first token", of: "first_token_seconds", per: "first_tokens", format: duration, tone: "gold" },
  { title: "Cache hits", of: "cached_tokens", per: "prompt_tokens", format: percent, tone: "teal", top: 1 },
  { title: "Draft acceptance", of: "accepted_drafts", per: "drafted_tokens", format: percent, tone: "green", top: 1 },
];

export function plotsPanel() {
  const plots = PLOTS.map(createPlot);
  let samples = [];
  let daemon;
  return ({ counters, uptime, started }) => {
    if (started !== daemon) [samples, daemon] = [[], started]; // a new daemon counts from zero
    if (uptime - samples.at(-1)?.uptime < MIN_INTERVAL_SECONDS) return;
    samples = [...samples.filter((sample) => uptime - sample.uptime <= WINDOW_SECONDS), { ...counters, uptime }];
    for (const draw of plots) draw(samples);
  };
}

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function createPlot({ title, of, per, format, tone, top, smooth }) {
  const [area, line, dots] = ["area", "line", "dots"].map((name) => svg("path", { class: name }));
  const chart = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  chart.append(svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), area, line, dots);
  const [headline, spanLabel, peakLabel] = ["strong", "span", "span"].map((tag) => element(tag));
  const card = element("div", { className: "card plot" }, [
    element("h2", {}, [title]),
    element("p", { className: "reading" }, [headline]),
    chart,
    element("p", { className: "axis muted" }, [spanLabel, peakLabel]),
  ]);
  card.style.setProperty("--tone", `var(--${tone})`);
  byId("plots").append(card);

  const ratio = (from, to) => (to[per] > from[per] ? (to[of] - from[of]) / (to[per] - from[per]) : null);
  return (samples) => {
    const now = samples.at(-1);
    const before = (index, polls) => samples[Math.max(0, index - polls)];
    const current = ratio(before(samples.length - 1, smooth ?? Infinity), now);
    setText(headline, current === null ? "–" : format(current));

    const points = samples
      .map((sample, index) => ({ age: now.uptime - sample.uptime, value: ratio(before(index, smooth ?? 1), sample) }))
      .filter(({ value }) => value !== null);
    const peak = Math.max(0, ...points.map(({ value }) => value));
    setText(peakLabel, peak ? `peak ${format(peak)}` : "");

    // Until the window has filled, what there is takes the whole width.
    const shown = Math.max(WINDOW_SECONDS / 4, now.uptime - samples[0].uptime);
    setText(spanLabel, `last ${10 * Math.round(shown / 10)} s`);
    const places = points.map(({ age, value }) => [100 - (100 * age) / shown, 100 - (100 * value) / (top ?? (peak || 1))]);
    const path = places.length ? `M${places.join("L")}` : "";
    line.setAttribute("d", path);
    area.setAttribute("d", path && `${path}V100H${places[0][0]}Z`);
    dots.setAttribute("d", places.slice(-1).map((place) => `M${place}h0`).join(""));
  };
}
