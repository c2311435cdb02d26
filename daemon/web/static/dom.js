// Building and updating nodes. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** A row of a list: a name with lines below it, perhaps a badge, and buttons. */
export function row(name, lines, buttons, ...badge) {
  const text = element("div", {}, [element("p", { className: "name" }, [name]), ...lines]);
  return element("li", {}, [text, ...badge, element("div", { className: "actions" }, buttons)]);
}

/** Leaves an unchanged text alone, so that a selection in it survives and it is not announced again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setBadge(node, [text, tone]) {
  setText(node, text);
  node.dataset.tone = tone;
}

/**
 * Returns a function that makes `list` show some items. A row lives as long as its key, and so keeps the
 * keyboard's focus. `create(key)` returns the row's `node` and its `update(item, context)`.
 */
export function keyedList(list, keyOf, create) {
  const rows = new Map();
  return (items, context) => {
    const keys = new Set(items.map(keyOf));
    for (const [key, { node }] of rows) {
      if (keys.has(key)) continue;
      node.remove();
      rows.delete(key);
    }
    let next = list.firstChild;
    for (const item of items) {
      const key = keyOf(item);
      if (!rows.has(key)) rows.set(key, create(key));
      const { node, update } = rows.get(key);
      if (node === next) next = next.nextSibling;
      else list.insertBefore(node, next);
      update(item, context);
    }
  };
}
