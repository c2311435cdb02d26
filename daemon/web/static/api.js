// Calls to the daemon, with the API key if there is one. Paths are relative, so the page works behind a proxy.

const KEY = "mlxd-key";
const STATUS_TIMEOUT_MS = 10_000;

export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey.get()) headers.Authorization = `Bearer ${apiKey.get()}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function fetchStatus() {
  return (await call("admin/status", undefined, AbortSignal.timeout(STATUS_TIMEOUT_MS))).json();
}

export const admin = (action, body) => call(`admin/${action}`, body);

/** Yields the chunks of a chat completion. Throws unless the stream reaches its proper end. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
