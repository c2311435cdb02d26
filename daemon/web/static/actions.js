// Buttons that ask the daemon to do something, and the notice that says why it would not.

import { admin } from "./api.js";
import { byId, element } from "./dom.js";

const NOTICE_MS = 10_000;
let noticeTimer;

function notify(message) {
  byId("notice").textContent = message;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").textContent = ""), NOTICE_MS);
}

/** `command()` gives the action and its body at the time of the click. `refresh()` shows the result. */
export function actionButton(command, refresh) {
  const button = element("button");
  button.onclick = async () => {
    if (button.getAttribute("aria-disabled")) return;
    button.setAttribute("aria-disabled", "true"); // `disabled` would drop the keyboard's focus
    notify("");
    await admin(...command()).catch((error) => notify(error.message));
    await refresh();
    button.removeAttribute("aria-disabled");
  };
  return button;
}
