// The input box, and the buttons that start and stop a reply. A draft stays with its conversation.
import { button, h, textBox } from "./dom.js";

export function composer(act) {
  let branch;
  const drafts = new Map();
  const box = textBox("Send a message", submit);
  box.dataset.home = "";
  const send = button("Send", "Send (Enter)", submit, ".primary");
  const stop = button("Stop", "Stop the reply, and keep what it has written", () => act("stop"), ".danger");
  const resume = button("Continue", "Carry on from where it ends", () => act("resume"));
  const again = button("Regenerate", "Write another version of the last reply", () => act("regenerate"));

  /** Text that does not enter the conversation comes back, ahead of anything typed since. */
  async function submit() {
    const [text, to] = [box.value, branch];
    if (!text.trim()) return;
    box.value = "";
    if (await act("send", { text })) return;
    const before = (draft) => (draft ? `${text}\n${draft}` : text);
    if (to === branch) box.value = before(box.value);
    else drafts.set(to, before(drafts.get(to)));
  }

  function update(chat) {
    if (chat.branch !== branch) {
      drafts.set(branch, box.value);
      box.value = drafts.get((branch = chat.branch)) ?? "";
    }
    box.disabled = send.disabled = !chat.usable;
    box.placeholder = chat.usable ? "Send a message" : chat.live ? "This conversation is closed" : "Not connected";
    stop.disabled = !chat.busy;
    resume.hidden = !chat.usable || !chat.unfinished;
    again.disabled = !chat.usable || chat.messages.at(-1)?.role !== "assistant";
  }
  return { el: h("div.composer", {}, box, h("div.row", {}, resume, again, stop, send)), update };
}
