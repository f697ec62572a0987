// Two versions or two branches side by side, with the first differing token marked.
import { button, count, h, picker, plural, repeat, setText } from "./dom.js";

function comparedMessage() {
  const [role, same, first, rest] = [h("div.role"), h("span.muted"), h("mark.first"), h("span")];
  const el = h("div.message", {}, role, h("div.verbatim", {}, same, first, rest));
  function update([[who, shared, token, following], depth]) {
    Object.assign(el.dataset, { depth, role: who.split(" ")[0] });
    setText(role, who);
    setText(same, shared);
    first.hidden = token === null;
    first.dataset.ends = token === "";
    setText(first, token === "" ? "ends here" : (token ?? "").replaceAll("\n", "↵\n"));
    setText(rest, following);
  }
  return { el, update };
}

/** Splits messages, each paired with its depth on the path, after each reply. */
function exchanges(messages, first) {
  const groups = [];
  messages.forEach((message, at) => {
    if (!at || messages[at - 1][0] === "assistant") groups.push([]);
    groups.at(-1).push([message, first + at]);
  });
  return groups;
}

function comparedSide(label, pick, take) {
  let value;
  const choice = picker(label, pick);
  const use = button("Use", "Go on with this one", () => take(value));
  const [list, nothing] = [h("div.exchanges"), h("div.remark", {}, "It ends before this.")];
  const show = repeat(list, () => {
    const el = h("div.exchange");
    return { el, update: repeat(el, comparedMessage) };
  });
  function update(choices, chosen, groups, usable) {
    choice.update(choices, (value = chosen));
    [use.disabled, nothing.hidden] = [!usable, groups.length > 0];
    show(groups);
  }
  return { el: h("div.side", {}, h("div.side-head", {}, choice.el, use), list, nothing), update };
}

export function compareView(act) {
  let comparison, pair;
  const pick = (side) => (value) => act("compare", { index: comparison.index, pair: pair.with(side, value) });
  function take(value) {
    const { index } = comparison;
    act("compare");
    if (index === null) act("switch", { branch: value });
    else act("version", { index, n: value });
  }
  const sides = ["Left side", "Right side"].map((label, side) => comparedSide(label, pick(side), take));
  const summary = h("span.muted");
  const head = h("div.compare-head", {}, summary, button("Done", "Back to the conversation", () => act("compare")));
  const onkeydown = (event) => event.key === "Escape" && act("compare");
  const columns = h("div.sides", {}, ...sides.map((side) => side.el));
  const el = h("div.compare", { role: "group", "aria-label": "Comparison", onkeydown }, head, columns);

  function update(chat) {
    comparison = chat.comparison;
    // What was picked stays in its box until the kernel has drawn it.
    pair = chat.jobs.findLast((job) => job.do === "compare")?.pair ?? comparison.pair;
    const { index, equal, messages, tokens } = comparison;
    const message = chat.messages.findLast((each) => each.index === index);
    const choices =
      index === null
        ? chat.tree.filter((row) => row.id !== null).map((row) => [row.id, row.name])
        : Array.from({ length: message?.versions ?? 0 }, (_, n) => [n, `Version ${n + 1}`]);
    const parting = `They share ${plural(messages, "message")}, and part at token ${count(tokens + 1)} of the next.`;
    setText(summary, equal ? "They are the same, token for token." : parting);
    const usable = index === null || chat.usable;
    const groups = comparison.sides.map((side) => exchanges(side, comparison.first));
    columns.style.setProperty("--exchanges", 1 + Math.max(1, ...groups.map((side) => side.length)));
    sides.forEach((side, at) => side.update(choices, pair[at], groups[at], usable));
  }
  return { el, update, focus: () => el.querySelector("select").focus({ preventScroll: true }) };
}
