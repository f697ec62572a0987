// Controls for a conversation's default options. The kernel judges the values.
import { h } from "./dom.js";

const OPTION_FIELDS = [
  ["temperature", 0.1],
  ["top_p", 0.05],
  ["top_k", 1],
  ["min_p", 0.01],
  ["repetition_penalty", 0.05],
  ["max_tokens", 1],
  ["seed", 1],
];

export function optionsForm(act) {
  const el = h("div.options", { role: "group", "aria-label": "Options", hidden: "" });
  const inputs = OPTION_FIELDS.map(([name, step]) => {
    const onchange = () => {
      shown.error = null;
      act("configure", { options: { [name]: input.value ? Number(input.value) : null } });
    };
    const input = h("input.input", { type: "number", name, step, onchange });
    if (name === "seed") input.placeholder = "random";
    el.append(h("label", {}, name, input));
    return input;
  });
  let shown = {};

  function update(chat, error) {
    // A control keeps what was typed while its SetOptions waits in the mailbox, and reverts if that is refused.
    const reset = chat.branch !== shown.branch || (error && error !== shown.error);
    for (const input of inputs) {
      if (reset || chat.options[input.name] !== shown[input.name]) input.value = chat.options[input.name];
      input.disabled = chat.state === "closed";
    }
    shown = { ...chat.options, branch: chat.branch, error };
  }
  return { el, update };
}
