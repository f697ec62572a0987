// Text that the user has typed and not sent. It is kept in the tab's sessionStorage, so it outlasts a reload.
import { joined } from "./format.js";

// The storage may be full, or missing as in a sandboxed frame. What it refuses lasts as long as the page.
const unstored = new Map();

function readItem(item) {
  try {
    return unstored.get(item) ?? sessionStorage.getItem(item);
  } catch {
    return null;
  }
}

function writeItem(item, json) {
  unstored.set(item, json);
  try {
    sessionStorage.removeItem(item);
    if (json !== "{}") sessionStorage.setItem(item, json);
    unstored.delete(item);
  } catch {}
}

/** Returns a message's or a draft's text, followed by its tool calls. */
export const wholeText = ({ text, calls }) => joined("\n", text, calls);

/**
 * One conversation's drafts, by key. A draft is { text, calls, original }, of which only `text` is required.
 * They are filed under the kernel's id, which a restart keeps, and the conversation's name.
 */
export function draftsOf(kernel, name) {
  const item = `kvactors ${kernel} ${name}`;
  const all = () => JSON.parse(readItem(item) ?? "{}");
  const textOf = (key) => all()[key]?.text ?? "";

  /** Without `draft`, removes the one under `key`. */
  const set = (key, draft) => writeItem(item, JSON.stringify({ ...all(), [key]: draft }));

  /** Puts a draft ahead of anything that has been typed in its box since. */
  const giveBack = (key, draft) => set(key, { ...draft, text: joined("\n", draft?.text, textOf(key)) });

  /** Empties the boxes of `keys`, and gives their text back if the promise `taken` says that it was not. */
  async function handOver(keys, taken) {
    const before = all();
    for (const key of keys) set(key);
    if (!(await taken)) for (const key of keys) giveBack(key, before[key]);
  }

  /** Moves into the input box what was typed in boxes that no longer exist. `keys` are those that do. */
  function rescue(keys) {
    for (const [key, draft] of Object.entries(all())) {
      if (key === "input" || keys.includes(key)) continue;
      if (wholeText(draft) !== draft.original) giveBack("input", { text: wholeText(draft) });
      set(key);
    }
  }
  return { all, textOf, set, handOver, rescue };
}
