// The input box, and the buttons that start and stop a reply.
import { button, textBox } from "./controls.js";
import { h } from "./dom.js";

export function composer({ drafts, usable, live, busy, unfinished, awaited, messages }, { act }) {
  const text = drafts.textOf("input");
  const write = (text) => drafts.set("input", text ? { text } : undefined);
  const submit = () => text.trim() && drafts.handOver(["input"], act("send", { text }));
  const placeholder = usable ? "Send a message" : live ? "This conversation is closed" : "Not connected";
  const answered = usable && messages.at(-1)?.role === "assistant";
  const buttons = [
    usable && unfinished && !awaited.length && button("Continue", "Carry on from where it ends", () => act("resume")),
    button("Regenerate", "Write another version of the last reply", () => act("regenerate"), { disabled: !answered }),
    button("Stop", "Stop the reply, and keep what it has written", () => act("stop"), { kind: ".danger", disabled: !busy }),
    button("Send", "Send (Enter)", submit, { kind: ".primary", disabled: !usable }),
  ];
  const box = textBox("Send a message", text, write, submit, { placeholder, disabled: !usable, dataHome: "" });
  return h("div.composer", {}, box, h("div.row", {}, buttons));
}
