// The conversation as messages, what a rewind kept after them, and what waits in its mailbox.
import { button } from "./controls.js";
import { h } from "./dom.js";
import { count, joined } from "./format.js";
import { editKey, messageRow } from "./message.js";
import { resultKey, toolResults } from "./tool_results.js";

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

export function transcript(chat, pane) {
  if (chat.usable) chat.drafts.rescue([...chat.messages.map(editKey), ...chat.awaited.map(resultKey)]);
  const drafts = chat.drafts.all();
  const rows = chat.messages.map((message) => messageRow(message, drafts[editKey(message)], chat, pane));
  const { index, versions = [] } = chat.kept ?? {};
  const rewound = versions.map(([role, start], n) => {
    const restore = () => pane.act("version", { index, n });
    const control = button("Restore", "Bring it back, with all that followed it", restore, { disabled: !chat.usable });
    return h("div.kept", {}, h("span.role", {}, "Rewound"), h("span.name", {}, `${role}: ${start}`), control);
  });
  // While the log is busy, a screen reader waits, and so reads a reply once and not token by token.
  const log = h("div.transcript", { role: "log", ariaLabel: "Transcript", ariaBusy: chat.busy }, rows);
  return h("div.messages", {}, log, toolResults(chat, pane), rewound);
}

function waitingRow(cause, kind, text) {
  const verb = WAITING_NAMES[kind] ?? kind[0].toUpperCase() + kind.slice(1);
  const what = verb === "Send" ? text : joined(verb === "Move" ? " to " : ": ", verb, text);
  return h("div.waiting", {}, h("span.role", {}, cause), h("span.name", {}, what));
}

/** Lists the messages in the conversation's mailbox, and the commands that the kernel has not taken up yet. */
export function waitingList({ waiting, queued, busy, jobs }) {
  const unheard = jobs.filter((job) => !job.begun && job.late);
  return h(
    "div.waiting-list",
    { role: "status", ariaLabel: "Waiting" },
    waiting.map((each) => waitingRow(busy ? "Waiting for the reply" : "Waiting", ...each)),
    queued > waiting.length && waitingRow("Waiting", "Send", `and ${count(queued - waiting.length)} more`),
    unheard.map((job) => waitingRow("Waiting for the kernel", job.do, job.text ?? job.device)),
  );
}
