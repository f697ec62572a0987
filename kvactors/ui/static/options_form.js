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

export function optionsForm({ act }) {
  let typed = null;

  return ({ branch, options, jobs, usable }) => {
    if (typed?.branch !== branch) typed = null;
    // A control keeps what was typed until the kernel has set or refused it.
    const asked = [...jobs.filter((job) => job.do === "configure"), typed].map((each) => each?.options);
    const values = Object.assign({}, options, ...asked);
    const bound = (name) => ({
      name,
      value: values[name],
      disabled: !usable,
      oninput: ({ target }) => (typed = { branch, options: { [name]: target.value } }),
      onblur: () => (typed = null),
      onchange() {
        if (typed) act("configure", typed);
        typed = null;
      },
    });
    const field = (label, title, control) => h("label", { title }, label, control);
    const numbers = Object.entries(OPTION_HINTS).map(([name, hint]) => {
      const placeholder = name === "seed" && "random";
      return field(name, hint, h("input.input", { ...bound(name), placeholder, autocomplete: "off", spellcheck: "false" }));
    });
    const stops = h("textarea.input", { ...bound("stop"), rows: 1, placeholder: "One a line; \\n is a line break" });
    const policies = Object.entries(OVERFLOW_POLICIES).map(([value, label]) => h("option", { value }, label));
    return h(
      "div.options",
      { role: "group", ariaLabel: "Options" },
      numbers,
      field("Stop strings", "A reply ends before any of these.", stops),
      field("When the context is full", "on_overflow", h("select.input", bound("on_overflow"), policies)),
    );
  };
}
