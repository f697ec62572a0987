// The conversation as messages, each with the actions that start from it.
import { button, h, repeat, setText } from "./dom.js";

/** A box in which Enter submits and Shift+Enter starts a line. */
export function textBox(label, submit) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  return h("textarea.input", { rows: 1, "aria-label": label, placeholder: label, onkeydown });
}

/** How many characters of `message` a rewind to `at` keeps. */
function keptCharacters(message, tokens, at) {
  if (at === null || at >= message.end) return message.text.length;
  return tokens.slice(message.body, at).reduce((sum, [text]) => sum + text.length, 0);
}

function messageRow(act, preview) {
  let message, editing;
  const [role, kept, dropped] = [h("span.role"), h("span"), h("span.dropped")];
  const text = h("div.text", {}, kept, dropped);
  const box = textBox("Edit the message", resend);
  box.addEventListener("keydown", (event) => event.key === "Escape" && setEditing(null));
  const editor = h(
    "div.editor",
    { hidden: "" },
    box,
    button("Resend", "Drop what follows and send this instead", resend, ".primary"),
    button("Cancel", "Keep the message as it is", () => setEditing(null)),
  );
  const edit = button("Edit", "Edit and resend", () => setEditing(message.text), ".quiet");
  const rewind = button("Rewind", "Drop this message and all after it", () => {
    act("rewind", { to: message.start });
    preview(null);
  }, ".quiet");
  // On a move, not on entry: a new message can slide under a pointer that is at rest.
  rewind.addEventListener("pointermove", () => preview(message.start));
  rewind.addEventListener("pointerleave", () => preview(null));
  const fork = button("Fork", "Fork after this message", () => act("fork", { to: message.end }), ".quiet");
  const actions = h("span.actions", {}, edit, rewind, fork);
  const el = h("div.message", { role: "article" }, role, h("div.body", {}, text, editor), actions);

  function setEditing(original) {
    editing = original;
    [editor.hidden, text.hidden] = [original === null, original !== null];
    if (original === null) return;
    box.value = original;
    box.focus();
  }

  function resend() {
    if (!box.value.trim()) return;
    act("resend", { to: message.start, text: box.value });
    setEditing(null);
  }

  function update({ chat, at }, index) {
    message = chat.messages[index];
    if (editing !== message.text) setEditing(null);
    const cut = keptCharacters(message, chat.tokens, at);
    setText(kept, message.text.slice(0, cut));
    setText(dropped, message.text.slice(cut));
    setText(role, message.role);
    el.dataset.role = el.ariaLabel = message.role;
    el.dataset.writing = chat.busy && index === chat.messages.length - 1 && message.role === "assistant";
    edit.hidden = message.role !== "user";
    actions.hidden = chat.state === "closed" || editing !== null;
  }
  return { el, update };
}

export function transcript(act, preview) {
  const el = h("div.transcript", { role: "log", "aria-label": "Transcript" });
  const show = repeat(el, () => messageRow(act, preview));
  function update(chat, at) {
    el.ariaBusy = chat.busy; // A screen reader then reads a reply once, and not token by token.
    show(chat.messages.map(() => ({ chat, at })));
  }
  return { el, update };
}
