// What a conversation's turns send. A turn is a question's `text` and `files`, and its `reply`.

const asParts = (content) => (Array.isArray(content) ? content : [{ type: "text", text: content }]);
const filePart = ({ name, url, isImage }) =>
  isImage ? { type: "image_url", image_url: { url } } : { type: "file", file: { filename: name, file_data: url } };

export const imagesOf = (turns) => turns.flatMap((turn) => turn.files).filter((file) => file.isImage);

/** Templates want turns to alternate, so a question that was stopped before its answer joins the next one. */
export function messagesOf(system, turns) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { text, files, reply } of turns) {
    const own = files.length ? [...files.map(filePart), ...asParts(text)] : text;
    const all = messages.at(-1)?.role === "user" ? [messages.pop().content, own] : [own];
    messages.push({ role: "user", content: all.some(Array.isArray) ? all.flatMap(asParts) : all.join("\n\n") });
    if (reply.content) messages.push({ role: "assistant", content: reply.content, reasoning_content: reply.reasoning || undefined });
  }
  return messages;
}

/** The server counts the images of a request, and the user knows them by name. */
export const withFileNames = (message, turns) =>
  message.replace(/(?<=^Could not process )image (\d+)/, (counted, number) => imagesOf(turns)[number - 1]?.name ?? counted);
