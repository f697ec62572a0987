// A box for the result of each tool call that waits for one, and the button that sends the results.
import { button, h, repeat, setText, textBox } from "./dom.js";
import { draftShower } from "./drafts.js";

/** The key of the draft for each waiting call's result. */
export const resultKeys = (chat) => chat.awaited.map(({ place, name, given }) => `result ${place} ${name} ${given}`);

export function toolResults(act, redraw) {
  let chat, boxes;
  const [list, resume] = [h("div"), button("Continue", "Send the results, and let the model answer", submit, ".primary")];
  const el = h("div.results", { role: "group", "aria-label": "Tool calls that wait" }, list, resume);
  const show = repeat(list, () => {
    let key;
    const [call, box] = [h("code"), textBox("Result", onenter)];
    box.addEventListener("input", () => chat.drafts.set(key, { text: box.value }));
    const showDraft = draftShower(box);
    function update({ name, given }, index) {
      key = resultKeys(chat)[index];
      setText(call, `${name}(${given})`);
      box.placeholder = box.ariaLabel = `Result of ${name}`;
      box.disabled = !chat.usable;
      showDraft(chat.drafts.get(key)?.text);
    }
    return { el: h("div.result", {}, h("div", {}, h("span.role", {}, "Waiting for "), call), box), box, update };
  });

  /** Enter goes to the first empty box. Only the button sends an empty result. */
  function onenter() {
    const empty = boxes.find((box) => !box.value);
    if (empty) empty.focus();
    else submit();
  }

  async function submit() {
    const [{ drafts }, keys, results] = [chat, resultKeys(chat), boxes.map((box) => box.value)];
    keys.forEach((key) => drafts.set(key));
    if (await act("answer", { results })) return;
    keys.forEach((key, index) => drafts.set(key, { text: results[index] }));
    redraw();
  }

  function update(next) {
    chat = next;
    el.hidden = !chat.awaited.length || chat.jobs.some((job) => job.do === "answer");
    boxes = show(chat.awaited).map((part) => part.box);
    resume.disabled = !chat.usable;
  }
  return { el, update };
}
