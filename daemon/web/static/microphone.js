// Dictation. One click starts a recording, and the next adds its words to the message.

import { relabel } from "./actions.js";
import { transcribe } from "./api.js";
import { byId, setText } from "./dom.js";

const [button, discard, prompt, problem] = ["dictate", "discard-dictation", "prompt", "dictation-error"].map(byId);
let model = null;

/** Browsers offer a microphone only to a page on localhost or HTTPS. */
export function offerDictation(models) {
  const able = models.filter((each) => each.kind === "transcribe" && each.offered);
  model = able.find((each) => each.state === "ready") ?? able[0];
  button.hidden = !(model && navigator.mediaDevices) && button.textContent === "Dictate";
}

function show(label, onclick) {
  relabel(button, label);
  button.classList.toggle("set", onclick !== dictate);
  button.onclick = onclick;
  discard.hidden = true;
}

async function record() {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  return new Promise((resolve) => {
    const recorder = new MediaRecorder(stream);
    recorder.ondataavailable = ({ data }) => resolve(data);
    recorder.start();
    show("Stop recording", () => recorder.stop());
  }).finally(() => stream.getTracks().forEach((track) => track.stop()));
}

async function dictate() {
  button.onclick = null;
  setText(problem, "");
  const { name } = model;
  await record().then((recording) => addWords(name, recording), fail);
}

function fail({ message }) {
  setText(problem, `Dictation failed: ${message}`);
  show("Dictate", dictate);
}

async function addWords(name, recording) {
  setText(problem, "");
  show("Transcribing…", null);
  try {
    const { text } = await transcribe(name, recording);
    if (!text) return fail({ message: "no speech was heard." });
    prompt.value += /\S$/.test(prompt.value) ? ` ${text}` : text;
    prompt.dispatchEvent(new Event("input")); // so that it is kept for a reload, as typed text is
    prompt.focus();
    show("Dictate", dictate);
  } catch (error) {
    fail(error);
    // Unless the recording itself was refused, nobody should have to say it all again.
    if ([400, 413].includes(error.status)) return;
    show("Transcribe again", () => addWords(model?.name ?? name, recording));
    discard.hidden = false;
  }
}

discard.onclick = () => {
  setText(problem, "");
  show("Dictate", dictate);
  button.focus();
};

show("Dictate", dictate);
