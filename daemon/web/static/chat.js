// A conversation with one of the models. It lives in this tab only, and what it shows is what it sends.

import { isRepeat, relabel } from "./actions.js";
import { streamChat } from "./api.js";
import { acceptImages, hasImages, returnImages, takeImages } from "./attachments.js";
import { byId, element, keyedList } from "./dom.js";
import { follower } from "./follow.js";
import { Reply } from "./reply.js";

const [choice, transcript, composer, prompt, send] = ["chat-model", "transcript", "composer", "prompt", "send"].map(byId);
const follow = follower(transcript);
const canThink = new Map(); // by name. Only a loaded model says, so the answer is kept after it unloads
let models = [];
let history = [];
let latest = null; // the newest reply
let refused = null; // the node of an error whose question went back to the composer
let running = null; // the AbortController of the reply being written

export function chatPanel() {
  acceptImages();
  send.onclick = (click) => {
    if (isRepeat(click)) click.preventDefault();
  };
  composer.onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else submit();
  };
  prompt.onkeydown = (event) => {
    // Safari ends a composition before its Enter arrives, and marks that key with code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    if (!running) submit();
  };
  byId("chat").onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  };
  byId("new-chat").onclick = () => {
    running?.abort();
    history = [];
    transcript.replaceChildren();
    prompt.focus();
  };
  choice.onchange = showControls;

  const showOptions = keyedList(choice, (model) => model.name, (name) => ({ node: new Option(name, name), update() {} }));
  return (status) => {
    latest?.observe(status.requests);
    const chosen = choice.value;
    models = status.models.filter((model) => model.kind === "generate");
    for (const { name, info } of models) if (info) canThink.set(name, info.thinking);
    showOptions(models);
    const preferred = models.find((model) => model.name === chosen) ?? models.find((model) => model.state === "ready");
    if (preferred && preferred.name !== choice.value) choice.value = preferred.name;
    showControls();
  };
}

function showControls() {
  byId("think-switch").hidden = !models.length || canThink.get(choice.value) === false;
  byId("attach").hidden = !models.find((model) => model.name === choice.value)?.vision;
  relabel(send, running ? "Stop" : "Send");
  send.disabled = !running && !models.length;
}

/** Templates want turns to alternate, so a question whose reply was stopped in time joins the next one. */
function withQuestion(conversation, content) {
  const last = conversation.at(-1);
  if (last?.role !== "user") return [...conversation, { role: "user", content }];
  const both = [last.content, content];
  const joined = both.some(Array.isArray) ? both.flatMap(asParts) : both.join("\n\n");
  return [...conversation.slice(0, -1), { role: "user", content: joined }];
}

const asParts = (content) => (Array.isArray(content) ? content : [{ type: "text", text: content }]);

async function withImages(images, text) {
  const urls = await Promise.all(images.map((image) => image.url));
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), ...asParts(text)];
}

async function submit() {
  if (!(prompt.value.trim() || hasImages()) || !models.length) return;
  const [text, images, conversation] = [prompt.value, takeImages(), history];
  const body = { model: choice.value, reasoning_format: "parsed" };
  if (!byId("think-switch").hidden) body.chat_template_kwargs = { enable_thinking: byId("think").checked };

  const pictures = element("span", { className: "pictures" }, images.map((image) => image.thumbnail));
  const question = element("p", { className: "question" }, [pictures, text]);
  const reply = (latest = new Reply());
  refused?.remove();
  transcript.append(question, reply.node);
  follow(reply.node);
  prompt.value = "";
  running = new AbortController();
  showControls();
  body.messages = withQuestion(conversation, images.length ? await withImages(images, text) : text);
  let outcome = {};
  try {
    for await (const chunk of streamChat(body, running.signal)) reply.add(chunk);
  } catch (error) {
    outcome = running.signal.aborted ? { stopped: true } : { error };
  }
  reply.end(outcome);
  if (outcome.error && !reply.content) {
    question.remove();
    refused = reply.node;
    returnImages(images);
    prompt.value = [text, prompt.value].filter(Boolean).join("\n\n"); // ready to send again
  } else if (history === conversation) {
    history = reply.content ? [...body.messages, reply.message()] : body.messages;
  }
  running = null;
  showControls();
}
