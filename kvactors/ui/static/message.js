// One message: its parts, its versions, why it ended, its editor, and the actions that start from it.
import { button, copyButton, count, h, repeat, setText, textBox, toolButton } from "./dom.js";
import { draftShower } from "./drafts.js";
import { drawMarkdown } from "./markdown.js";

const ENDINGS = {
  length: "Cut off: it reached max_tokens.",
  full: "Cut off: the context is full.",
  timeout: "Cut off: its time ran out.",
  cancelled: "Stopped before it had finished.",
  cut: "Unfinished.",
};

/** The key of a message's draft. It names a place, so an editor stays open when its message is continued or replaced. */
export const editKey = ({ index, role }) => `edit ${index} ${role}`;
const wholeText = ({ text, calls }) => [text, calls].filter(Boolean).join("\n");

/** Returns the remark under a message. Most replies end by themselves, so only the last one says that. */
function remarkOn(message, { greedy }, last) {
  if (message.role === "summary") return "The model sees this in place of the greyed messages.";
  const [reason, stop] = message.ending ?? [];
  const whole = last && reason === "eos" && "The reply is complete.";
  const stopped = stop ? `Ended at the stop string ${JSON.stringify(stop)}.` : "Ended at a stop token.";
  const repeats = message.repeats !== null && message.role === "assistant";
  return [
    reason === "stop" ? stopped : (ENDINGS[reason] ?? whole),
    repeats && `The same as version ${message.repeats + 1}${greedy ? ": raise the temperature to vary it" : ""}.`,
    !message.span && "Out of the context: the model no longer sees it.",
  ].filter(Boolean).join(" ");
}

/** One part of a message: its content, its reasoning (which folds) or a tool call (which has a heading). */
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

/** The "‹ 2/3 ›" control. An arrow at either end is only aria-disabled, as `disabled` would take its focus. */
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

/** A row is used again for other messages, so what is typed in its editor is kept in the conversation's drafts. */
export function messageRow({ act, preview, compare, redraw }) {
  let message, drafts, drawn;
  const [role, text, remark] = [h("span.role"), h("div.text"), h("div.remark")];
  const showParts = repeat(text, messagePart);
  const stepper = versionStepper((n) => act("version", { index: message.index, n }));
  const versus = toolButton("Compare", "Compare with another version", () => compare(message));

  const [box, callsBox] = [textBox("Edit the message", resend), textBox("Edit the tool calls, as JSON", resend)];
  callsBox.classList.add("kva-calls");
  const [showText, showCalls] = [draftShower(box), draftShower(callsBox)];
  const typed = () => ({ text: box.value, calls: callsBox.hidden ? null : callsBox.value });
  const oninput = () => drafts.set(editKey(message), { ...drafts.get(editKey(message)), ...typed() });
  const confirm = button("Resend", "Make this a new version. The old one is kept.", resend, ".primary");
  const onkeydown = (event) => event.key === "Escape" && closeEditor(edit);
  const cancel = button("Cancel", "Keep the message as it is", () => closeEditor(edit));
  const editor = h("div.editor", { hidden: "", onkeydown, oninput }, box, callsBox, h("span.row", {}, cancel, confirm));

  const edit = toolButton("Edit", "Write another version", () => {
    drafts.set(editKey(message), { text: message.text, calls: message.calls, original: wholeText(message) });
    redraw();
    (message.calls && !message.text ? callsBox : box).focus();
  });
  const rewind = toolButton("Rewind", "Go back to before this message. It is kept as a version.", () => {
    act("rewind", { to: message.span[0] });
    preview(null);
  });
  // The preview follows a move and not an entry, as a new message can slide under a pointer at rest.
  rewind.addEventListener("pointermove", () => preview(message.span[0]));
  rewind.addEventListener("pointerleave", () => preview(null));
  const fork = toolButton("Fork", "Fork after this message", () => act("fork", { to: message.span[2] }));
  const actions = h("span.actions", {}, copyButton("Copy the message", () => wholeText(message)), edit, rewind, fork);
  const head = h("div.message-head", {}, role, stepper.el, versus, h("span.push"), actions);
  const el = h("div.message", { role: "article" }, head, text, editor, remark);

  function closeEditor(next) {
    drafts.set(editKey(message));
    redraw();
    next.focus({ preventScroll: true });
  }

  async function resend() {
    const [own, key, draft] = [drafts, editKey(message), typed()];
    if (!wholeText(draft).trim() || confirm.disabled) return;
    const outcome = act("resend", { index: message.index, ...draft });
    closeEditor(el.closest("section").querySelector("[data-home]"));
    if (await outcome) return;
    own.set(key, draft);
    redraw();
  }

  /** `cut` is how many characters of the message's tokens a previewed rewind keeps. */
  function update({ chat, edit: draft, cut, asked }, position) {
    [message, drafts] = [chat.messages[position], chat.drafts];
    const isLast = position === chat.messages.length - 1;
    const writing = chat.busy && chat.writing && isLast && message.role === "assistant";
    const state = [message, chat.branch, cut, asked, isLast, writing, JSON.stringify(draft), chat.usable, chat.greedy];
    if (drawn?.every((value, index) => value === state[index])) return;
    drawn = state;

    const editing = draft !== undefined;
    showText(draft?.text);
    showCalls(draft?.calls ?? "");
    callsBox.hidden = draft?.calls == null;
    [editor.hidden, text.hidden, actions.hidden] = [!editing, editing, editing];
    setText(confirm, message.role === "user" ? "Resend" : "Save");
    confirm.disabled = !chat.usable;
    const last = message.parts.at(-1);
    const within = (part) => (cut > 0 && part.start >= 0 ? cut - part.start : Infinity);
    showParts(message.parts.map((part) => ({ part, cut: within(part), growing: writing && part === last })));
    text.classList.toggle("kva-dropped", cut === 0);
    setText(role, message.answers ? `result of ${message.answers}` : message.heading);
    setText(remark, writing ? "" : remarkOn(message, chat, isLast));
    el.dataset.role = el.ariaLabel = message.role;
    Object.assign(el.dataset, { writing, outside: !message.span, depth: message.depth });
    stepper.update(asked ?? message.version, message.versions, chat.usable);
    stepper.el.hidden = message.versions < 2;
    versus.hidden = message.versions < 2 || !chat.live;
    edit.hidden = !chat.usable || writing || ["raw", "summary"].includes(message.role);
    rewind.hidden = fork.hidden = !chat.usable || !message.span || message.role === "summary";
  }
  return { el, update };
}
