// The files that go with the next message: pasted, dropped on the page, or chosen.

import { byId, element } from "./dom.js";

// Most vision models scale to less than this, and every turn sends all earlier images again.
const MAX_SIDE = 2048;
const MAX_IMAGE_BYTES = 1_000_000;

export function attachmentTray(changed) {
  const picker = byId("picker");
  let waiting = []; // each has a `name`, `isImage`, and a data: `url`, which may still be a promise

  function show(files) {
    waiting = files;
    const buttons = files.map((file) => {
      const label = `Remove ${file.name}`;
      const onclick = () => {
        show(waiting.filter((other) => other !== file));
        byId("prompt").focus();
      };
      return element("button", { type: "button", title: label, ariaLabel: label, onclick }, [fileChip(file)]);
    });
    byId("attachments").replaceChildren(...buttons);
    changed();
  }

  const attach = (files) => show([...waiting, ...Array.from(files, describe)]);
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = ""; // so that choosing the same file again is a change
  };
  byId("chat").onpaste = (event) => {
    // Office apps put an image of the copied text beside the text. A copied file brings its name as text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attach(files);
  };
  // A file dropped anywhere else would replace the page.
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

  async function read() {
    const files = waiting;
    const ready = await Promise.all(files.map(async (file) => ({ ...file, url: await file.url })));
    return files === waiting ? ready : read();
  }
  return { show, read, files: () => waiting };
}

export function fileChip({ name, url, isImage }) {
  if (!isImage) return element("span", { className: "chip" }, [name]);
  const thumbnail = element("img", { className: "thumbnail", alt: name });
  Promise.resolve(url).then((address) => (thumbnail.src = address));
  return thumbnail;
}

/** What the browser cannot decode goes as it is: the server reads more formats, and names what it cannot. */
function describe(file) {
  const isImage = /^image\/(?!svg)/.test(file.type) || /\.hei[cf]$/i.test(file.name);
  return { name: file.name, isImage, url: isImage ? scaled(file).catch(() => dataUrl(file)) : dataUrl(file) };
}

function dataUrl(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve) => (reader.onloadend = () => resolve(reader.result ?? "data:;base64,")));
}

async function scaled(file) {
  const image = await createImageBitmap(file); // turned as its EXIF data says
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  if (scale === 1 && file.size <= MAX_IMAGE_BYTES) return dataUrl(file);
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(scale * side)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would make what is transparent black
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}
