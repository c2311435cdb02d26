// Conversations in the browser's IndexedDB, which has room for images where localStorage has not.

const VERSION = 1; // of a record. One of another version is never opened or written over
const STORE = "conversations";
const newId = () => `${Date.now()}-${Math.random()}`;
let saving = Promise.resolve();

export const newConversation = (parts) => ({ settings: {}, turns: [], ...parts, id: newId(), version: VERSION });
export const isReadable = (record) => record?.version === VERSION;

/** Gives `work` the store, and resolves to its result once the browser has committed it. */
async function transact(mode, work) {
  const opening = indexedDB.open("mlxd"); // with no version, so a later page's database is left as it is
  opening.onupgradeneeded = () =>
    opening.result.createObjectStore(STORE, { keyPath: "id" }).createIndex("list", ["updated", "title", "version"]);
  await new Promise((resolve, reject) => Object.assign(opening, { onsuccess: resolve, onerror: () => reject(opening.error) }));
  const transaction = opening.result.transaction(STORE, mode);
  opening.result.close(); // when the transaction ends
  const result = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const afterSaves = (mode, work) => saving.then(() => transact(mode, work));
export const load = async (id) => (await afterSaves("readonly", (store) => store.get(id))).result;
export const forget = (id) => afterSaves("readwrite", (store) => store.delete(id));

/** The newest first. It reads only the index, since the records may hold many megabytes. */
export const list = () =>
  afterSaves("readonly", (store) => {
    const entries = [];
    store.index("list").openKeyCursor(null, "prev").onsuccess = ({ target: { result: cursor } }) => {
      if (!cursor) return;
      const [updated, title, version] = cursor.key;
      entries.push({ id: cursor.primaryKey, updated, title, version });
      cursor.continue();
    };
    return entries;
  });

/** If another tab has saved this conversation meanwhile, this one takes a new id, and both are kept. */
export function save(conversation) {
  const saved = saving.then(async () => {
    if (!conversation.turns.length) return;
    const [{ text, files }] = conversation.turns;
    const stamp = { id: conversation.id, revision: newId(), updated: Date.now() };
    await transact("readwrite", (store) => {
      store.get(stamp.id).onsuccess = ({ target: { result: stored } }) => {
        if (stored && !(isReadable(stored) && stored.revision === conversation.revision)) stamp.id = newId();
        store.put({ ...conversation, ...stamp, title: text.trim().slice(0, 100) || files[0].name });
      };
    });
    Object.assign(conversation, stamp);
  });
  saving = saved.catch(() => {});
  return saved;
}
