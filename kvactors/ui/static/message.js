// One message: its parts, its versions, why it ended, its editor, and the actions that start from it.
import { button, copyButton, spacer, textBox, toolButton } from "./controls.js";
import { afterRedraw, cached, h } from "./dom.js";
import { wholeText } from "./drafts.js";
import { count, joined } from "./format.js";
import { markdown, sourceEnd } from "./markdown.js";

const ENDINGS = {
  length: "Cut off: it reached max_tokens.",
  full: "Cut off: the context is full.",
  timeout: "Cut off: its time ran out.",
  cancelled: "Stopped before it had finished.",
  cut: "Unfinished.",
};

/** The key of a message's draft. It names a place, so an editor stays open when its message is continued or replaced. */
export const editKey = ({ index, role }) => `edit ${index} ${role}`;

/** Returns the remark under a message. Most replies end by themselves, so only the last one says that. */
function remarkOn(message, { greedy }, last) {
  if (message.role === "summary") return "The model sees this in place of the greyed messages.";
  const [reason, stop] = message.ending ?? [];
  const whole = last && reason === "eos" && "The reply is complete.";
  const stopped = stop ? `Ended at the stop string ${JSON.stringify(stop)}.` : "Ended at a stop token.";
  const repeats = message.repeats !== null && message.role === "assistant";
  return joined(
    " ",
    reason === "stop" ? stopped : (ENDINGS[reason] ?? whole),
    repeats && `The same as version ${message.repeats + 1}${greedy ? ": raise the temperature to vary it" : ""}.`,
    !message.span && "Out of the context: the model no longer sees it.",
  );
}

/** Returns how many characters of a message's tokens a rewind to `at` keeps. */
function keptCharacters({ span }, tokens, at) {
  if (at === null || !span || at >= span[2]) return Infinity;
  return tokens.slice(span[0], at).reduce((sum, [text]) => sum + [...text].length, 0);
}

/** A message's content, its reasoning, which the user can `unfold`, or a tool call. */
function messagePart({ kind, tool, blocks }, cut, { growing, unfolded = growing, unfold }) {
  if (kind === "content") return h("div.part.prose", {}, markdown(blocks, cut));
  const folds = kind === "reasoning";
  const open = !folds || unfolded || (cut > 0 && cut < sourceEnd(blocks));
  function onclick(event) {
    event.preventDefault();
    unfold(!open);
  }
  const [thought, call] = [growing ? "Reasoning…" : "Reasoning", tool ? `Calls ${tool}` : "Unfinished tool call"];
  const summary = h("summary", { inert: !folds, classes: { dropped: cut <= 0 }, onclick }, folds ? thought : call);
  return h("details.part", { dataKind: kind, open }, summary, h("div.prose", {}, markdown(blocks, cut)));
}

/** The "‹ 2/3 ›" control. An arrow at either end is only aria-disabled, as `disabled` would take its focus. */
function versionStepper({ index, versions }, shown, { usable }, { act }) {
  function arrow(label, title, n) {
    const exists = n >= 0 && n < versions;
    const onclick = () => exists && act("version", { index, n });
    const attributes = { type: "button", title, ariaLabel: title, ariaDisabled: !exists, disabled: !usable, onclick };
    return h("button.button.quiet.step", attributes, label);
  }
  const place = h("span.place", {}, `${count(shown + 1)}/${count(versions)}`);
  const [back, on] = [arrow("‹", "Previous version", shown - 1), arrow("›", "Next version", shown + 1)];
  return h("span.versions", { role: "group", ariaLabel: "Versions" }, back, place, on);
}

/** Moves the focus to a control of the message in which `event` happened, once that has been drawn. */
function focusInMessage(event, selector) {
  const row = event.target.closest(".kva-message");
  afterRedraw(() => row.querySelector(selector)?.focus());
}

function messageEditor(message, draft, { drafts, usable }, { act }) {
  const [key, { text, calls }] = [editKey(message), draft];
  const write = (field) => (typed) => drafts.set(key, { ...draft, [field]: typed });
  function resend() {
    if (usable && wholeText(draft).trim()) return drafts.handOver([key], act("resend", { index: message.index, text, calls }));
  }
  function cancel(event) {
    drafts.set(key);
    focusInMessage(event, "[aria-label=Edit]");
  }
  const verb = message.role === "user" ? "Resend" : "Save";
  const title = "Make this a new version. The old one is kept.";
  const confirm = button(verb, title, resend, { kind: ".primary", disabled: !usable });
  return h(
    "div.editor",
    { onkeydown: (event) => event.key === "Escape" && cancel(event) },
    textBox("Edit the message", text, write("text"), resend),
    calls !== null && textBox("Edit the tool calls, as JSON", calls, write("calls"), resend, { classes: { calls: true } }),
    h("span.row", {}, button("Cancel", "Keep the message as it is", cancel), confirm),
  );
}

function messageActions(message, writing, { drafts, usable }, { act, preview }) {
  const { role, span, text, calls } = message;
  function edit(event) {
    drafts.set(editKey(message), { text, calls, original: wholeText(message) });
    focusInMessage(event, calls && !text ? ".kva-calls" : "textarea");
  }
  function rewind() {
    act("rewind", { to: span[0] });
    preview(null);
  }
  // The preview follows a move and not an entry, as a new message can slide under a pointer at rest.
  const previewing = { onpointermove: () => preview(span[0]), onpointerleave: () => preview(null) };
  const inLog = usable && span && role !== "summary";
  return h(
    "span.actions",
    {},
    copyButton("Copy the message", wholeText(message)),
    usable && !writing && !["raw", "summary"].includes(role) && toolButton("Edit", "Write another version", edit),
    inLog && toolButton("Rewind", "Go back to before this message. It is kept as a version.", rewind, previewing),
    inLog && toolButton("Fork", "Fork after this message", () => act("fork", { to: span[2] })),
  );
}

/** `draft` is what its editor holds, if that is open. */
export function messageRow(message, draft, chat, pane) {
  const { index, depth, role, parts, versions } = message;
  const isLast = message === chat.messages.at(-1);
  const writing = chat.busy && chat.writing && isLast && role === "assistant";
  const cut = keptCharacters(message, chat.tokens, pane.at);
  const version = chat.jobs.findLast((job) => job.do === "version" && job.index === index)?.n ?? message.version;
  const place = `${chat.branch} ${depth}`;
  const unfolded = pane.unfolded.get(place);
  const inputs = [place, isLast, writing, cut, version, unfolded, draft, chat.usable, chat.live, chat.greedy];

  return cached(message, [pane, ...inputs], () => {
    const compare = () => pane.act("compare", { index, pair: version ? [version - 1, version] : [0, 1] });
    const head = h(
      "div.message-head",
      {},
      h("span.role", {}, message.answers ? `result of ${message.answers}` : message.heading),
      versions > 1 && versionStepper(message, version, chat, pane),
      versions > 1 && chat.live && toolButton("Compare", "Compare with another version", compare),
      spacer,
      !draft && messageActions(message, writing, chat, pane),
    );
    const unfold = (open) => pane.unfolded.set(place, open);
    const drawnParts = parts.map((part) => {
      const partCut = cut > 0 && part.start >= 0 ? cut - part.start : Infinity;
      return messagePart(part, partCut, { growing: writing && part === parts.at(-1), unfolded, unfold });
    });
    const data = { dataRole: role, dataWriting: writing, dataOutside: !message.span, dataDepth: depth };
    return h(
      "div.message",
      { role: "article", ariaLabel: role, ...data },
      head,
      draft ? messageEditor(message, draft, chat, pane) : h("div.text", { classes: { dropped: cut === 0 } }, drawnParts),
      h("div.remark", {}, !writing && remarkOn(message, chat, isLast)),
    );
  });
}
