// The conversation as messages, what a rewind kept after them, and what waits in its mailbox.
import { button, count, h, repeat, setText } from "./dom.js";
import { editKey, messageRow } from "./message.js";
import { resultKeys, toolResults } from "./tool_results.js";

const WAITING_NAMES = {
  Generate: "Continue",
  SetOptions: "Change options",
  Select: "Switch version",
  Redo: "Undo",
  resume: "Continue",
  resend: "Edit",
  configure: "Change options",
  version: "Switch version",
  swap: "Take another token",
  closefork: "Close a branch",
  answer: "Send the results",
};

/** Returns how many characters of a message's tokens a rewind to `at` keeps. */
function keptCharacters({ span }, tokens, at) {
  if (at === null || !span || at >= span[2]) return Infinity;
  return tokens.slice(span[0], at).reduce((sum, [text]) => sum + [...text].length, 0);
}

function keptRow(act) {
  let fields;
  const text = h("span.name");
  const restore = button("Restore", "Bring it back, with all that followed it", () => act("version", fields));
  function update({ index, n, role, start, usable }) {
    fields = { index, n };
    setText(text, `${role}: ${start}`);
    restore.disabled = !usable;
  }
  return { el: h("div.kept", {}, h("span.role", {}, "Rewound"), text, restore), update };
}

export function transcript(pane) {
  const results = toolResults(pane.act, pane.redraw);
  const [log, rewound] = [h("div.transcript", { role: "log", "aria-label": "Transcript" }), h("div")];
  const [show, showKept] = [repeat(log, () => messageRow(pane)), repeat(rewound, () => keptRow(pane.act))];
  function update(chat, at) {
    log.ariaBusy = chat.busy; // A screen reader then reads a reply once, and not token by token.
    if (chat.usable) chat.drafts.rescue([...chat.messages.map(editKey), ...resultKeys(chat)]);
    const edits = chat.drafts.all();
    const switching = chat.jobs.findLast((job) => job.do === "version");
    show(
      chat.messages.map((message) => ({
        chat,
        edit: edits[editKey(message)],
        cut: keptCharacters(message, chat.tokens, at),
        asked: switching?.index === message.index ? switching.n : null,
      })),
    );
    const { index, versions = [] } = chat.kept ?? {};
    showKept(versions.map(([role, start], n) => ({ index, n, role, start, usable: chat.usable })));
    results.update(chat);
  }
  return { el: h("div.messages", {}, log, results.el, rewound), update };
}

/** Lists the messages in the conversation's mailbox, and the commands that the kernel has not taken up yet. */
export function waitingList() {
  const el = h("div.waiting-list", { role: "status", "aria-label": "Waiting" });
  const show = repeat(el, () => {
    const [why, what] = [h("span.role"), h("span.name")];
    const update = ([kind, text, cause]) => {
      const verb = WAITING_NAMES[kind] ?? kind[0].toUpperCase() + kind.slice(1);
      setText(why, cause);
      setText(what, verb === "Send" ? text : [verb, text].filter(Boolean).join(verb === "Move" ? " to " : ": "));
    };
    return { el: h("div.waiting", {}, why, what), update };
  });
  function update(chat) {
    const unheard = chat.jobs.filter((job) => !job.begun && job.late);
    const unlisted = chat.queued - chat.waiting.length;
    show([
      ...chat.waiting.map((each) => [...each, chat.busy ? "Waiting for the reply" : "Waiting"]),
      ...(unlisted > 0 ? [["Send", `and ${count(unlisted)} more`, "Waiting"]] : []),
      ...unheard.map((job) => [job.do, job.text ?? job.device, "Waiting for the kernel"]),
    ]);
  }
  return { el, update };
}
