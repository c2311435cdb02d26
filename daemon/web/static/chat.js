// A conversation with one of the models. It lives in this tab only.

import { streamChat } from "./api.js";
import { byId, element, keyedList } from "./dom.js";
import { Reply } from "./reply.js";

const FOLLOW_PIXELS = 40; // a reader who has scrolled up further than this is left where they are

const [choice, transcript, composer, prompt, send] = ["chat-model", "transcript", "composer", "prompt", "send"].map(byId);
let models = [];
let history = [];
let latest = null; // the newest reply
let running = null; // the AbortController of the reply being written

export function chatPanel() {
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
    latest?.measure(status.requests);
    const chosen = choice.value;
    models = status.models.filter((model) => model.kind === "generate");
    showOptions(models);
    const preferred = models.find((model) => model.name === chosen) ?? models.find((model) => model.state === "ready");
    if (preferred && preferred.name !== choice.value) choice.value = preferred.name;
    showControls();
  };
}

function showControls() {
  byId("think-switch").hidden = !models.find((model) => model.name === choice.value)?.info?.thinking;
  send.textContent = running ? "Stop" : "Send";
  send.disabled = !running && !models.length;
}

function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function submit() {
  if (!prompt.value.trim() || !models.length) return;
  const question = { role: "user", content: prompt.value };
  const conversation = history;
  const body = { model: choice.value, messages: [...conversation, question], reasoning_format: "parsed" };
  if (!byId("think-switch").hidden) body.chat_template_kwargs = { enable_thinking: byId("think").checked };

  const reply = (latest = new Reply(following));
  transcript.append(element("p", { className: "question" }, [question.content]), reply.node);
  transcript.scrollTop = transcript.scrollHeight;
  prompt.value = "";
  running = new AbortController();
  showControls();
  try {
    for await (const chunk of streamChat(body, running.signal)) reply.add(chunk);
    reply.end();
  } catch (error) {
    reply.end(running.signal.aborted ? { stopped: true } : { error });
    if (!running.signal.aborted && !reply.content) prompt.value ||= question.content; // ready to send again
  }
  // Templates want turns to alternate, so a question that got no answer is left out.
  if (reply.content) conversation.push(question, reply.message());
  running = null;
  showControls();
}
