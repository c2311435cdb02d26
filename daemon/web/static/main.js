// Polls the daemon's status, and hands it to each part of the page.

import { fetchStatus } from "./api.js";
import { chatPanel } from "./chat.js";
import { byId, setBadge, setText } from "./dom.js";
import { duration, facts } from "./format.js";
import { keyForm } from "./key.js";
import { memoryPanel } from "./memory.js";
import { modelsPanel } from "./models.js";
import { plotsPanel } from "./plots.js";
import { requestsPanel } from "./requests.js";

const POLL_MS = 1000;

const panels = [plotsPanel(), memoryPanel(), modelsPanel(refresh), requestsPanel(refresh), chatPanel()];
const key = keyForm(refresh);
let timer;
let newest = 0;

async function refresh() {
  clearTimeout(timer);
  const turn = ++newest;
  const { status, error } = await fetchStatus().then(
    (status) => ({ status }),
    (error) => ({ error }),
  );
  if (turn !== newest) return;
  if (error?.status === 401) return showLocked();
  timer = setTimeout(refresh, POLL_MS);
  byId("dashboard").classList.toggle("stale", !status);
  setBadge(byId("connection"), status ? ["Running", "good"] : ["Not reachable", "bad"]);
  if (status) show(status);
}

function show(status) {
  byId("dashboard").hidden = false;
  key.accepted();
  setText(byId("about"), facts(status.version, `up ${duration(status.uptime)}`));
  setText(byId("config-error"), status.config_error ? `The old config stays in force: ${status.config_error}` : "");
  for (const update of panels) update(status);
}

function showLocked() {
  byId("dashboard").hidden = true;
  setText(byId("about"), "");
  setBadge(byId("connection"), ["Locked", "busy"]);
  key.ask();
}

refresh();
