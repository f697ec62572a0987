// Controls for a conversation's default options. The kernel reads and judges what is typed.
import { h } from "./dom.js";

const OPTION_HINTS = {
  temperature: "0 always takes the likeliest token. Higher is more varied.",
  top_p: "Draw only from the likeliest tokens that add up to this share.",
  top_k: "Draw only from this many of the likeliest tokens. 0 is no limit.",
  min_p: "Leave out tokens below this share of the likeliest one's probability.",
  repetition_penalty: "Above 1, tokens that have occurred become less likely.",
  max_tokens: "The longest reply.",
  seed: "With a seed, the same question gets the same reply.",
};
const OVERFLOW_POLICIES = { error: "Refuse the message", drop_oldest: "Drop the oldest turns" };

export function optionsForm(act) {
  let chat;
  const typed = new Set();
  const field = (label, control, title) => h("label", { title }, label, control);
  const stops = h("textarea.input", { name: "stop", rows: 1, placeholder: "One a line; \\n is a line break" });
  const policies = Object.entries(OVERFLOW_POLICIES).map(([value, label]) => h("option", { value }, label));
  const el = h(
    "div.options",
    { role: "group", "aria-label": "Options", hidden: "", oninput: ({ target }) => typed.add(target), onchange },
    ...Object.entries(OPTION_HINTS).map(([name, hint]) => {
      const placeholder = name === "seed" ? "random" : "";
      return field(name, h("input.input", { name, placeholder, autocomplete: "off", spellcheck: false }), hint);
    }),
    field("Stop strings", stops, "A reply ends before any of these."),
    field("When the context is full", h("select.input", { name: "on_overflow" }, ...policies), "on_overflow"),
  );
  const controls = [...el.querySelectorAll("[name]")];

  function onchange({ target }) {
    if (typed.delete(target)) act("configure", { options: { [target.name]: target.value } });
  }

  /** A control keeps what was typed until the kernel has set or refused it. */
  function update(next) {
    if (next.branch !== chat?.branch) typed.clear();
    chat = next;
    const asked = Object.assign({}, ...chat.jobs.filter((job) => job.do === "configure").map((job) => job.options));
    for (const control of controls) {
      const value = asked[control.name] ?? chat.options[control.name];
      if (!typed.has(control) && control.value !== value) control.value = value;
      control.disabled = !chat.usable;
    }
  }
  return { el, update };
}
