// Dictation. One click starts a recording, and the next adds its words to the message.

import { relabel } from "./actions.js";
import { transcribe } from "./api.js";
import { byId, setText } from "./dom.js";

const [button, prompt, problem] = ["dictate", "prompt", "dictation-error"].map(byId);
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
  const { name } = model;
  button.onclick = null;
  setText(problem, "");
  try {
    const recording = await record();
    show("Transcribing…", null);
    const { text } = await transcribe(name, recording);
    if (!text) throw new Error("no speech was heard.");
    prompt.value += /\S$/.test(prompt.value) ? ` ${text}` : text;
    prompt.dispatchEvent(new Event("input")); // so that it is kept for a reload, as typed text is
    prompt.focus();
  } catch (error) {
    setText(problem, `Dictation failed: ${error.message}`);
  }
  show("Dictate", dictate);
}

show("Dictate", dictate);
