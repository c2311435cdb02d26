// Buttons that do something, and the notice that says why it failed. A click must never reach a button that
// the user did not aim at: one that has just moved under the pointer, or just changed its meaning.

import { byId, element, setText } from "./dom.js";

const NOTICE_MS = 10_000;
const SETTLE_MS = 700; // longer than it takes to notice a change and hold back a click
const settling = new WeakMap();
let noticeTimer;
export const afterAction = { refresh: null }; // main.js sets it

function notify(message) {
  steadily(() => setText(byId("notice"), message));
  clearTimeout(noticeTimer);
  if (message) noticeTimer = setTimeout(() => notify(""), NOTICE_MS);
}

/** For a moment the pointer passes through the button. The keyboard, whose focus cannot slip, still works. */
function settle(button) {
  button.classList.add("settling");
  clearTimeout(settling.get(button));
  settling.set(button, setTimeout(() => button.classList.remove("settling"), SETTLE_MS));
}

export function relabel(button, text) {
  if (button.textContent !== text) settle(button);
  setText(button, text);
}

/** Makes a change to the page, and settles the action buttons that it adds or moves. If it takes away the
 * button that has the keyboard's focus, the heading above that gets the focus. */
export function steadily(change) {
  const places = () => new Map([...document.querySelectorAll(".action")].map((b) => [b, b.getBoundingClientRect()]));
  const [before, focused] = [places(), document.activeElement];
  const heading = focused.closest(".card")?.querySelector("h2[tabindex]");
  change();
  const isGone = !focused.offsetParent || getComputedStyle(focused).visibility === "hidden";
  if (isGone) heading?.focus({ preventScroll: true });
  for (const [button, { x, y }] of places()) {
    if (!(Math.hypot(x - before.get(button)?.x, y - before.get(button)?.y) < 4)) settle(button);
  }
}

export const isRepeat = (click) => click.detail > 1;

/** `act()` does something to `subject`. The page then asks for the status, to show the result. */
export function actionButton(text, subject, act, classes = "") {
  const button = element("button", { className: `action ${classes}`, ariaLabel: `${text} ${subject}` }, [text]);
  button.onclick = async (click) => {
    if (isRepeat(click) || button.getAttribute("aria-disabled")) return;
    button.setAttribute("aria-disabled", "true"); // `disabled` would drop the keyboard's focus
    notify("");
    await (async () => act())().catch((error) => notify(error.message));
    await afterAction.refresh();
    button.removeAttribute("aria-disabled");
  };
  return button;
}

export function copyButton(text, label) {
  const button = element("button", { className: "quiet", title: label }, ["Copy"]);
  button.onclick = () => copy(text()).then(() => setText(button, "Copied"), (error) => notify(error.message));
  button.onblur = () => setText(button, "Copy");
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has only the older way.
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const copied = document.execCommand("copy");
  document.oncopy = null;
  if (!copied) throw new Error("The browser did not allow copying.");
}
