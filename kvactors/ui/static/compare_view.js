// Two versions or two branches side by side, with the first differing token marked.
import { button, picker } from "./controls.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";

const roleIn = (heading) => heading.split(" ")[0];

function comparedMessage([heading, shared, token, rest], depth) {
  const first = token !== null && h("mark.first", { dataEnds: !token }, token.replaceAll("\n", "↵\n") || "ends here");
  const text = h("div.verbatim", {}, h("span.muted", {}, shared), first, h("span", {}, rest));
  return h("div.message", { dataDepth: depth, dataRole: roleIn(heading) }, h("div.role", {}, heading), text);
}

/** Draws one side's messages, in groups that each end with a reply. The first lies at `depth` on its path. */
function exchanges(messages, depth) {
  const groups = [];
  messages.forEach((message, at) => {
    if (!at || roleIn(messages[at - 1][0]) === "assistant") groups.push([]);
    groups.at(-1).push(comparedMessage(message, depth + at));
  });
  return groups.map((group) => h("div.exchange", {}, group));
}

/** A comparison opens at its start, and takes the focus if that was in its pane. */
function onOpening(view, isNew) {
  if (!isNew) return;
  view.parentNode.scrollTop = 0;
  if (view.closest("section").matches(":focus-within")) view.querySelector("select").focus({ preventScroll: true });
}

export function compareView(chat, { act }) {
  const { index, equal, messages, tokens, first } = chat.comparison;
  // What was picked stays in its box until the kernel has drawn it.
  const pair = chat.jobs.findLast((job) => job.do === "compare")?.pair ?? chat.comparison.pair;
  const versions = chat.messages.findLast((each) => each.index === index)?.versions ?? 0;
  const choices =
    index === null
      ? chat.tree.filter((row) => row.id !== null).map((row) => [row.id, row.name])
      : Array.from({ length: versions }, (_, n) => [n, `Version ${n + 1}`]);
  const done = () => act("compare");
  function take(value) {
    done();
    if (index === null) act("switch", { branch: value });
    else act("version", { index, n: value });
  }
  const groups = chat.comparison.sides.map((side) => exchanges(side, first));
  const sides = ["Left side", "Right side"].map((label, side) => {
    const choice = picker(label, choices, pair[side], (value) => act("compare", { index, pair: pair.with(side, value) }));
    const use = button("Use", "Go on with this one", () => take(pair[side]), { disabled: index !== null && !chat.usable });
    const body = groups[side].length ? groups[side] : h("div.remark", {}, "It ends before this.");
    return h("div.side", {}, h("div.side-head", {}, choice, use), body);
  });
  const parting = `They share ${plural(messages, "message")}, and part at token ${count(tokens + 1)} of the next.`;
  const summary = h("span.muted", {}, equal ? "They are the same, token for token." : parting);
  return h(
    "div.compare",
    { role: "group", ariaLabel: "Comparison", after: onOpening, onkeydown: (event) => event.key === "Escape" && done() },
    h("div.compare-head", {}, summary, button("Done", "Back to the conversation", done)),
    h("div.sides", { style: `--exchanges: ${1 + Math.max(1, ...groups.map((side) => side.length))}` }, sides),
  );
}
