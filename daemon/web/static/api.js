// Calls to the daemon, with the API key if there is one. Paths are relative, so the page works behind a proxy.

const KEY = "mlxd-key";
const TIMEOUT_MS = 10_000; // for what the daemon answers at once
const LOST = "The connection to mlxd was lost. Check that it is running, with `mlxd doctor`, and try again.";

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {}
}

/** What lasts through a reload of this tab. Where the browser's storage is blocked or full, it lasts until then. */
export const tabStorage = withStorage((stored) => ({ ...stored })) ?? {};

export function keepInTab(key, text) {
  tabStorage[key] = text;
  withStorage((stored) => (stored.removeItem(key), text && stored.setItem(key, text)));
}

export const apiKey = {
  get: () => tabStorage[KEY],
  set: (key) => keepInTab(KEY, key),
  forget: () => keepInTab(KEY, ""),
};

/** Browsers report a broken connection as a TypeError, each in words of its own. */
function explain(error) {
  throw error instanceof TypeError ? new Error(LOST) : error;
}

async function call(path, body, signal) {
  const method = body ? "POST" : "GET";
  const isForm = body instanceof FormData;
  const headers = isForm ? {} : { "Content-Type": "application/json" };
  if (!isForm) body = JSON.stringify(body);
  if (apiKey.get()) headers.Authorization = `Bearer ${apiKey.get()}`;
  const response = await fetch(path, { method, body, headers, signal }).catch(explain);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(explain);
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

const ask = async (path, body) => (await call(path, body, AbortSignal.timeout(TIMEOUT_MS))).json();

export const parseMarkdown = (text) => ask("page/markdown", { text });
export const admin = async (action, body) => (await call(`admin/${action}`, body)).json();

export async function transcribe(model, recording) {
  const form = new FormData();
  form.set("model", model);
  form.set("file", recording);
  return (await call("v1/audio/transcriptions", form)).json();
}

export async function fetchStatus() {
  const [status, library] = await Promise.all([ask("admin/status"), ask("page/library")]);
  return { ...status, library };
}

/** Yields the chunks of a chat completion. Throws unless the stream reaches its proper end. */
export async function* streamChat(body, signal) {
  for await (const line of linesOf(await call("v1/chat/completions", { ...body, stream: true }, signal))) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(LOST);
}

/** Yields a download's progress. Throws unless it succeeds. */
export async function* pullModel(model, force, signal) {
  for await (const line of linesOf(await call("api/pull", { model, force }, signal))) {
    const update = JSON.parse(line);
    if (update.error) throw new Error(update.error);
    if (update.status === "success") return;
    yield update;
  }
  throw new Error(LOST);
}
