// One message: its parts, its versions, why it ended, its editor, and the actions that start from it.
import { button, copyButton, count, h, repeat, setText, textBox, toolButton } from "./dom.js";
import { drawMarkdown } from "./markdown.js";

const ENDINGS = {
  length: "Cut off: it reached max_tokens.",
  full: "Cut off: the context is full.",
  timeout: "Cut off: its time ran out.",
  cancelled: "Stopped before it had finished.",
  cut: "Unfinished.",
};

/** A reply that ended by itself is the usual case, so only the last one says so. */
function remarkOn(message, { greedy, limit }, last) {
  let [reason, stop] = message.ending ?? [];
  if (reason === "length" && message.span?.[2] >= limit) reason = "full";
  const whole = last && { eos: "The reply is complete.", tool_calls: "It waits for the tool's result." }[reason];
  const stopped = stop ? `Ended at the stop string ${JSON.stringify(stop)}.` : "Ended at a stop token.";
  const repeats = message.repeats !== null && message.role === "assistant";
  return [
    reason === "stop" ? stopped : (ENDINGS[reason] ?? whole),
    repeats && `The same as version ${message.repeats + 1}${greedy ? ": raise the temperature to vary it" : ""}.`,
    !message.span && "Dropped from the context, so the model no longer sees it.",
  ].filter(Boolean).join(" ");
}

/** Content stands bare. Reasoning folds, and a tool call has a heading. */
function messagePart() {
  let chosen;
  const [summary, prose] = [h("summary", { onclick: () => (chosen = !el.open) }), h("div.prose")];
  const el = h("details.part", {}, summary, prose);
  function update({ part, cut, growing }) {
    const end = (node) => (node.tag ? Math.max(0, ...node.children.map(end)) : node[1] + [...node[0]].length);
    const split = cut > 0 && cut < Infinity && part.blocks.some((block) => end(block) > cut);
    el.dataset.kind = part.kind;
    el.open = part.kind !== "reasoning" || split || (chosen ?? growing);
    summary.hidden = part.kind === "content";
    summary.inert = part.kind !== "reasoning";
    summary.classList.toggle("kva-dropped", cut <= 0 && !summary.hidden);
    const call = part.tool ? `Calls ${part.tool}` : "Unfinished tool call";
    setText(summary, { reasoning: growing ? "Reasoning…" : "Reasoning", tool_call: call }[part.kind] ?? "");
    drawMarkdown(prose, part.blocks, cut);
  }
  return { el, update };
}

/** "‹ 2/3 ›". At either end an arrow is not `disabled`, which would take the focus away. */
function versionStepper(choose) {
  let [at, total] = [0, 1];
  const arrow = (label, title, by) => {
    const onclick = () => at + by >= 0 && at + by < total && choose((at += by));
    return h("button.button.quiet.step", { type: "button", title, "aria-label": title, onclick }, label);
  };
  const [back, place, on] = [arrow("‹", "Previous version", -1), h("span.place"), arrow("›", "Next version", 1)];
  function update(version, versions, usable) {
    [at, total] = [version, versions];
    setText(place, `${count(at + 1)}/${count(total)}`);
    [back.ariaDisabled, on.ariaDisabled] = [at === 0, at === total - 1];
    back.disabled = on.disabled = !usable;
  }
  return { el: h("span.versions", { role: "group", "aria-label": "Versions" }, back, place, on), update };
}

/** `edits` holds each open editor's text by conversation and message, as this row shows other messages later. */
export function messageRow({ act, preview, compare, redraw }, edits) {
  let message, key, drawn;
  const [role, text, remark] = [h("span.role"), h("div.text"), h("div.remark")];
  const showParts = repeat(text, messagePart);
  const stepper = versionStepper((n) => act("version", { index: message.index, n }));
  const versus = toolButton("Compare", "Compare with another version", () => compare(message));

  const box = textBox("Edit the message", resend);
  box.addEventListener("input", () => edits.set(key, box.value));
  const confirm = button("Resend", "Make this a new version. The old one is kept.", resend, ".primary");
  const onkeydown = (event) => event.key === "Escape" && closeEditor(edit);
  const cancel = button("Cancel", "Keep the message as it is", () => closeEditor(edit));
  const editor = h("div.editor", { hidden: "", onkeydown }, box, h("span.row", {}, cancel, confirm));

  const edit = toolButton("Edit", "Write another version", () => {
    edits.set(key, message.text);
    redraw();
    box.focus();
  });
  const rewind = toolButton("Rewind", "Go back to before this message. It is kept as a version.", () => {
    act("rewind", { to: message.span[0] });
    preview(null);
  });
  // On a move, not on entry: a new message can slide under a pointer that is at rest.
  rewind.addEventListener("pointermove", () => preview(message.span[0]));
  rewind.addEventListener("pointerleave", () => preview(null));
  const fork = toolButton("Fork", "Fork after this message", () => act("fork", { to: message.span[2] }));
  const actions = h("span.actions", {}, copyButton("Copy the message", () => message.text), edit, rewind, fork);
  const head = h("div.message-head", {}, role, stepper.el, versus, h("span.push"), actions);
  const el = h("div.message", { role: "article" }, head, text, editor, remark);

  function closeEditor(next) {
    edits.delete(key);
    redraw();
    next.focus({ preventScroll: true });
  }

  async function resend() {
    const [edited, written] = [key, box.value];
    if (!written.trim() || confirm.disabled) return;
    const outcome = act("resend", { index: message.index, text: written });
    closeEditor(el.closest("section").querySelector("[data-home]"));
    if (await outcome) return;
    edits.set(edited, written);
    redraw();
  }

  /** `cut` is how many characters of the message's tokens a previewed rewind keeps. */
  function update({ chat, cut, asked }, position) {
    message = chat.messages[position];
    key = `${chat.branch} ${message.id}`;
    const isLast = position === chat.messages.length - 1;
    const writing = chat.busy && isLast && message.role === "assistant";
    const state = [message, key, cut, asked, isLast, writing, edits.get(key), chat.usable, chat.greedy];
    if (drawn?.every((value, index) => value === state[index])) return;
    drawn = state;

    const editing = edits.has(key);
    if (editing && box.value !== edits.get(key)) box.value = edits.get(key);
    [editor.hidden, text.hidden, actions.hidden] = [!editing, editing, editing];
    setText(confirm, message.role === "user" ? "Resend" : "Save");
    confirm.disabled = !chat.usable;
    const last = message.parts.at(-1);
    const within = (part) => (cut > 0 && part.start >= 0 ? cut - part.start : Infinity);
    showParts(message.parts.map((part) => ({ part, cut: within(part), growing: writing && part === last })));
    text.classList.toggle("kva-dropped", cut === 0);
    setText(role, message.answers ? `result of ${message.answers}` : message.role);
    setText(remark, writing ? "" : remarkOn(message, chat, isLast));
    el.dataset.role = el.ariaLabel = message.role;
    Object.assign(el.dataset, { writing, outside: !message.span });
    stepper.update(asked ?? message.version, message.versions, chat.usable);
    stepper.el.hidden = message.versions < 2;
    versus.hidden = message.versions < 2 || !chat.live;
    edit.hidden = !chat.usable || writing || message.role === "raw";
    rewind.hidden = fork.hidden = !chat.usable || !message.span;
  }
  return { el, update };
}
