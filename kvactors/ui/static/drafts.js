// Text that the user has typed and not sent. It is kept in the tab's sessionStorage, so it outlasts a reload.

function tabStorage() {
  try {
    return sessionStorage;
  } catch {
    return {}; // A sandboxed frame has no storage.
  }
}
const draftStorage = tabStorage();

/**
 * One conversation's drafts, by key. A draft is { text, calls, original }, of which only `text` is required.
 * They are filed under the kernel's id, which a restart keeps, and the conversation's name.
 */
export function draftsOf(kernel, name) {
  const item = `kvactors ${kernel} ${name}`;
  const all = () => JSON.parse(draftStorage[item] ?? "{}");
  const get = (key) => all()[key];

  /** Without `draft`, removes the one under `key`. */
  function set(key, draft) {
    draftStorage[item] = JSON.stringify({ ...all(), [key]: draft });
    if (draftStorage[item] === "{}") delete draftStorage[item];
  }

  /** Puts `text` into the input box, ahead of anything typed there since. */
  const giveBack = (text) => set("input", { text: [text, get("input")?.text].filter(Boolean).join("\n") });

  /** Moves into the input box what was typed in boxes that no longer exist. `keys` are those that do. */
  function rescue(keys) {
    for (const [key, { text, calls, original }] of Object.entries(all())) {
      if (key === "input" || keys.includes(key)) continue;
      const typed = [text, calls].filter(Boolean).join("\n");
      if (typed && typed !== original) giveBack(typed);
      set(key);
    }
  }
  return { all, get, set, giveBack, rescue };
}

/** Returns a function that shows a draft's text in `box`. It leaves the caret and the undo history alone. */
export function draftShower(box) {
  let shown;
  box.addEventListener("input", () => (shown = box.value));
  return (text = "") => {
    if (text !== shown) box.value = shown = text;
  };
}
