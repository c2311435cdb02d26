// The pictures that go with the next message: pasted, dropped on the chat, or chosen.

import { byId, element } from "./dom.js";

const [chat, tray, picker] = ["chat", "attachments", "image-files"].map(byId);
let waiting = []; // each has a name, a promise of its data: URL, and its thumbnail

export function acceptImages() {
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = ""; // so that choosing the same file again is a change
  };
  chat.onpaste = (event) => {
    // Office apps put a picture of the copied text beside the text. A copied file brings its name as text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attach(files);
  };
  // A file dropped anywhere else would replace the page, and the conversation with it.
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => {
    if (holdsFiles(event)) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
    byId("prompt").focus();
  };
}

export const hasImages = () => waiting.length > 0;

export function takeImages() {
  const taken = waiting;
  show([]);
  return taken;
}

export const returnImages = (images) => show([...images, ...waiting]);

/** The server judges what is an image, and its refusal names the format. */
function attach(files) {
  const added = Array.from(files, (file) => {
    const thumbnail = element("img", { className: "thumbnail", alt: file.name });
    const url = new Promise((resolve) => {
      const reader = new FileReader();
      reader.onloadend = () => resolve((thumbnail.src = reader.result ?? "data:;base64,"));
      reader.readAsDataURL(file);
    });
    return { name: file.name, url, thumbnail };
  });
  show([...waiting, ...added]);
}

function show(images) {
  waiting = images;
  const buttons = images.map((image) => {
    const label = `Remove ${image.name}`;
    const onclick = () => {
      show(waiting.filter((other) => other !== image));
      byId("prompt").focus();
    };
    return element("button", { type: "button", title: label, ariaLabel: label, onclick }, [image.thumbnail]);
  });
  tray.replaceChildren(...buttons);
}
