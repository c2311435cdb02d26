// Polls the daemon's status, and hands it to each part of the page.

import { afterAction, steadily } from "./actions.js";
import { fetchStatus } from "./api.js";
import { chatPanel } from "./chat.js";
import { byId, setBadge, setText } from "./dom.js";
import { duration, facts } from "./format.js";
import { keyForm } from "./key.js";
import { libraryPanel } from "./library.js";
import { memoryPanel } from "./memory.js";
import { modelsPanel } from "./models.js";
import { plotsPanel } from "./plots.js";
import { problemsPanel } from "./problems.js";
import { requestsPanel } from "./requests.js";

const POLL_MS = 1000;

const panels = [problemsPanel(), plotsPanel(), memoryPanel(), modelsPanel(), libraryPanel(), requestsPanel(), chatPanel()];
const key = keyForm(refresh);
afterAction.refresh = refresh;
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
  if (status) steadily(() => show(status));
  else setBadge(byId("connection"), ["Not reachable", "bad"]);
}

function show(status) {
  byId("dashboard").hidden = false;
  key.accepted();
  setText(byId("about"), facts(status.version, `up ${duration(status.uptime)}`));
  for (const update of panels) update(status);
}

function showLocked() {
  byId("dashboard").hidden = true;
  setText(byId("about"), "");
  setBadge(byId("connection"), ["Locked", "busy"]);
  key.ask();
}

for (const button of document.querySelectorAll("dialog .close")) button.onclick = () => button.closest("dialog").close();
refresh();
