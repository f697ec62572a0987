// A box for the result of each tool call that waits for one, and the button that sends the results.
import { button, textBox } from "./controls.js";
import { h } from "./dom.js";

/** The key of the draft for a waiting call's result. */
export const resultKey = ({ place, name, given }) => `result ${place} ${name} ${given}`;

export function toolResults({ awaited, drafts, jobs, usable }, { act }) {
  if (!awaited.length || jobs.some((job) => job.do === "answer")) return null;
  const keys = awaited.map(resultKey);
  const results = keys.map(drafts.textOf);
  const submit = () => drafts.handOver(keys, act("answer", { results }));

  /** Enter goes to the first empty box. Only the button sends an empty result. */
  function onenter({ target }) {
    const empty = target.closest(".kva-results").querySelectorAll("textarea")[results.indexOf("")];
    return empty ? empty.focus() : submit();
  }
  const boxes = awaited.map(({ name, given }, index) => {
    const call = h("div", {}, h("span.role", {}, "Waiting for "), h("code", {}, `${name}(${given})`));
    const write = (text) => drafts.set(keys[index], { text });
    return h("div.result", {}, call, textBox(`Result of ${name}`, results[index], write, onenter, { disabled: !usable }));
  });
  const title = "Send the results, and let the model answer";
  const resume = button("Continue", title, submit, { kind: ".primary", disabled: !usable });
  return h("div.results", { role: "group", ariaLabel: "Tool calls that wait" }, h("div", {}, boxes), resume);
}
