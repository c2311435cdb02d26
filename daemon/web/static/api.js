// Calls to the daemon, with the API key if there is one. Paths are relative, so the page works behind a proxy.

const KEY = "mlxd-key";
const TIMEOUT_MS = 10_000; // for what the daemon answers at once
const LOST = "The connection to mlxd was lost. Check that it is running, with `mlxd doctor`, and try again.";

export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

/** Browsers report a broken connection as a TypeError, each in words of its own. */
function explain(error) {
  throw error instanceof TypeError ? new Error(LOST) : error;
}

async function call(path, body, signal, method = body ? "POST" : "GET") {
  const headers = { "Content-Type": "application/json" };
  if (apiKey.get()) headers.Authorization = `Bearer ${apiKey.get()}`;
  const response = await fetch(path, { method, body: JSON.stringify(body), headers, signal }).catch(explain);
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

export const fetchStatus = () => ask("admin/status");
export const parseMarkdown = (text) => ask("page/markdown", { text });
export const fetchLibrary = () => ask("page/library");
export const deleteModel = (model) => call("api/delete", { model }, undefined, "DELETE");
export const admin = (action, body) => call(`admin/${action}`, body);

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
