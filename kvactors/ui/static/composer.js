// The input box, and the buttons that start and stop a reply.
import { button, h, textBox } from "./dom.js";
import { draftShower } from "./drafts.js";

export function composer(act, redraw) {
  let drafts;
  const box = textBox("Send a message", submit);
  box.dataset.home = "";
  box.addEventListener("input", () => drafts.set("input", box.value ? { text: box.value } : undefined));
  const showDraft = draftShower(box);
  const send = button("Send", "Send (Enter)", submit, ".primary");
  const stop = button("Stop", "Stop the reply, and keep what it has written", () => act("stop"), ".danger");
  const resume = button("Continue", "Carry on from where it ends", () => act("resume"));
  const again = button("Regenerate", "Write another version of the last reply", () => act("regenerate"));

  /** If the message is refused, or stopped before its reply begins, its text comes back. */
  async function submit() {
    const [text, own] = [box.value, drafts];
    if (!text.trim()) return;
    own.set("input");
    showDraft();
    if (await act("send", { text })) return;
    own.giveBack(text);
    redraw();
  }

  function update(chat) {
    drafts = chat.drafts;
    showDraft(drafts.get("input")?.text);
    box.disabled = send.disabled = !chat.usable;
    box.placeholder = chat.usable ? "Send a message" : chat.live ? "This conversation is closed" : "Not connected";
    stop.disabled = !chat.busy;
    resume.hidden = !chat.usable || !chat.unfinished || chat.awaited.length > 0;
    again.disabled = !chat.usable || chat.messages.at(-1)?.role !== "assistant";
  }
  return { el: h("div.composer", {}, box, h("div.row", {}, resume, again, stop, send)), update };
}
