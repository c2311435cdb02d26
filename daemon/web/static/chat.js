// A conversation with one of the models: its transcript, asking, and keeping it in the browser.

import { keepInTab, streamChat, tabStorage } from "./api.js";
import { fileChip } from "./attachments.js";
import { createComposer } from "./composer.js";
import { imagesOf, messagesOf, withFileNames } from "./conversation.js";
import { byId, element, keyedList, setText } from "./dom.js";
import { follower } from "./follow.js";
import { showHistory } from "./history.js";
import { offerDictation } from "./microphone.js";
import { Reply } from "./reply.js";
import { CHAT_FIELDS, showSettings } from "./settings.js";
import * as store from "./store.js";

const [choice, think, transcript] = ["chat-model", "think", "transcript"].map(byId);
const follow = follower(transcript);
const composer = createComposer({ ask, stop: () => running?.abort(), changed: showControls });
const canThink = new Map(); // by name. Only a loaded model says, so the answer is kept after it unloads
let models = null;
let conversation = store.newConversation({ settings: JSON.parse(tabStorage.settings ?? "{}") });
let latest = null; // the newest reply
let running = null; // the AbortController of the reply being written

export function chatPanel() {
  byId("new-chat").onclick = () => (open(null), composer.focus());
  byId("chats").onclick = () =>
    showHistory(open, (id) => {
      if (id !== conversation.id) return;
      conversation.turns = []; // or a reply that is still running would save it again
      open(null);
    });
  byId("chat-settings").onclick = () => {
    const save = async (changes) => {
      conversation.settings = { ...conversation.settings, ...changes };
      keep(conversation);
    };
    showSettings({ title: "This conversation", fields: CHAT_FIELDS, stated: conversation.settings, save });
  };
  choice.onchange = think.onchange = showControls;
  think.checked = tabStorage.think !== "false";
  document.onvisibilitychange = () => running && keep(conversation);

  const showOptions = keyedList(choice, (model) => model.name, (name) => ({ node: new Option(name, name), update() {} }));
  return (status) => {
    const chosen = tabStorage.model;
    if (!models && tabStorage.chat) resume(chosen); // only now, as the server has accepted the page's key
    latest?.observe(status.requests);
    if (running) keep(conversation);
    offerDictation(status.models);
    models = status.models.filter((model) => model.kind === "generate");
    for (const { name, info } of models) if (info) canThink.set(name, info.thinking);
    showOptions(models);
    const preferred = models.find((model) => model.name === chosen) ?? models.find((model) => model.state === "ready");
    if (preferred && preferred.name !== choice.value) choice.value = preferred.name;
    showControls();
  };
}

async function resume(model) {
  await store.load(tabStorage.chat).then((saved) => open({ ...saved, model }), () => {});
  composer.resumeEdit(conversation.turns);
}

function showControls() {
  keepInTab("model", choice.value);
  keepInTab("think", String(think.checked));
  byId("think-switch").hidden = !models.length || canThink.get(choice.value) === false;
  byId("chat-settings").classList.toggle("set", Object.values(conversation.settings).some((value) => value !== null));
  const model = models.find((model) => model.name === choice.value);
  composer.update({ model, running, hasImages: imagesOf(conversation.turns).length > 0 });
}

async function keep(kept) {
  const failure = await store.save(kept).then(() => null, (error) => (error?.name === "QuotaExceededError" ? "full" : "blocked"));
  setText(byId("unsaved"), failure ? `The browser's storage is ${failure}, so this conversation is not saved.` : "");
  remember();
}

/** For a reload. The settings go too, as a conversation is not stored before its first question. */
const remember = () => (keepInTab("chat", conversation.id), keepInTab("settings", JSON.stringify(conversation.settings)));

/** Without a conversation that it can read, it begins one with the same settings. */
function open(saved) {
  if (running && saved?.id === conversation.id) return; // what was saved lags behind the reply
  running?.abort();
  composer.endEdit();
  conversation = store.isReadable(saved) ? saved : store.newConversation({ settings: conversation.settings });
  remember();
  if (models.some((model) => model.name === conversation.model)) choice.value = conversation.model;
  transcript.replaceChildren(...conversation.turns.map((turn, at) => createTurn(turn, at, Reply.restored(turn.reply))));
  follow(...transcript.children);
  showControls();
}

function createTurn(turn, at, reply) {
  const button = (text, onclick) => element("button", { className: "quiet", onclick }, [text]);
  return element("div", { className: turn.leftOut ? "turn left-out" : "turn" }, [
    element("p", { className: "question" }, [element("span", { className: "files" }, turn.files.map(fileChip)), turn.text]),
    element("div", { className: "mend" }, [
      button("Edit", () => composer.edit(turn, at)),
      button("Send again", () => running || (composer.endEdit(), ask(turn, at))),
    ]),
    reply.node,
  ]);
}

/** Asks in place of the turns from `at` on. */
async function ask({ text, files }, at = conversation.turns.length) {
  const [mine, reply] = [conversation, (latest = new Reply())];
  const [before, turn] = [store.newConversation(mine), { text, files, reply: reply.record }];
  const replaced = before.turns.slice(at);
  if (replaced.length > 1) keep(before); // the later turns live on, as a conversation of their own
  mine.turns = [...before.turns.slice(0, at).map((each) => ({ ...each })), turn];
  mine.model = choice.value;
  for (const node of [...transcript.children].slice(at)) node.remove();
  transcript.append(createTurn(turn, at, reply));
  follow(transcript.lastChild);
  composer.focus();
  const { signal } = (running = new AbortController());
  showControls();
  keep(mine);

  const sent = mine.turns.filter((each) => !each.leftOut);
  const unanswered = sent.slice(sent.findLastIndex((each) => each.reply.content) + 1, -1);
  const isRefused = () => error && !reply.record.content;
  let error = await stream(mine, sent, reply, signal);
  // A question that was stopped before the server had judged it must not block all later ones.
  if (isRefused() && !reply.record.reasoning && unanswered.length) {
    error = await stream(mine, sent.filter((each) => !unanswered.includes(each)), reply, signal);
    if (!isRefused()) for (const each of unanswered) each.leftOut = true;
  }
  turn.leftOut = Boolean(isRefused());
  reply.end({ stopped: signal.aborted, error });
  if (replaced.length === 1 && replaced[0].reply.content && !reply.record.content) keep(before);
  if (mine === conversation) mine.turns.forEach((each, index) => transcript.children[index].classList.toggle("left-out", !!each.leftOut));
  keep(mine);
  running = null;
  showControls();
}

/** Resolves to the error's message, if there is one. */
async function stream({ model, settings: { system, ...sampling } }, turns, reply, signal) {
  const body = { ...sampling, model, messages: messagesOf(system, turns), reasoning_format: "parsed" };
  if (!byId("think-switch").hidden) body.chat_template_kwargs = { enable_thinking: think.checked };
  try {
    for await (const chunk of streamChat(body, signal)) reply.add(chunk);
  } catch (error) {
    if (!signal.aborted) return withFileNames(error.message, turns);
  }
}
