// A conversation's relatives, each drawn from the token at which it left its parent.
import { askingButton, clamp, count, h, plural, repeat, setText, stretch, toolButton } from "./dom.js";

const MAX_INDENT = 6;

function branchRow(act) {
  let branch, shown;
  const [name, size, limb, trunk] = [h("span.name"), h("span.muted"), h("span.limb"), h("span.trunk")];
  const onclick = () => act("switch", { branch });
  const pick = h("button.branch", { type: "button", onclick }, name, h("span.limbs", {}, trunk, limb), size);
  const versus = toolButton("Compare", "Compare with the branch on show", () => act("compare", { pair: [shown, branch] }));
  const close = askingButton("×", "Close?", "Close this branch for good", () => act("prune", { branch }), ".quiet");

  function update({ row, chat, longest }, index) {
    if (branch !== row.id) close.disarm();
    [branch, shown] = [row.id, chat.branch];
    const [parent, current] = [chat.tree[row.parent], row.id === chat.branch];
    setText(name, row.name);
    name.style.setProperty("--depth", Math.min(row.depth, MAX_INDENT));
    setText(size, row.id === null ? "" : count(row.length));
    const at = Math.min(row.at, row.length);
    stretch(trunk, 0, at, longest);
    stretch(limb, at, Math.max(row.length, at + longest / 50), longest);
    limb.style.setProperty("--rise", parent ? index - row.parent : 0);
    pick.dataset.state = chat.live || row.state === "closed" ? row.state : "idle";
    pick.ariaCurrent = current;
    pick.disabled = row.id === null || !chat.live;
    const origin = parent ? `, forked from ${parent.name} at ${count(row.at)}` : "";
    const facts = row.state === "closed" ? "closed" : plural(row.length, "token");
    pick.title = pick.ariaLabel = `${row.name}: ${facts}${origin}`;
    versus.ariaLabel = `Compare with ${row.name}`;
    close.ariaLabel = `Close ${row.name}`;
    versus.disabled = pick.disabled || current;
    close.disabled = pick.disabled || !parent || row.state === "closed";
    setTabStop(current);
  }

  /** Tab enters one row, however many there are. */
  function setTabStop(stops) {
    for (const control of [pick, versus, close]) control.tabIndex = stops || el.matches(":focus-within") ? 0 : -1;
  }
  const el = h("div.branch-row", { onfocusin: () => setTabStop(true) }, pick, h("span.branch-tools", {}, versus, close));
  return { el, update };
}

export function branchTree(act) {
  let drawn, revealed;
  const label = "Branches. Up and Down move between them.";
  const rows = h("div.branch-rows", { role: "group", "aria-label": label, onkeydown });
  const note = h("span.muted");
  const show = repeat(rows, () => branchRow(act));

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    event.stopPropagation();
    const picks = [...rows.querySelectorAll(".kva-branch:enabled")];
    const index = picks.findIndex((pick) => pick.parentNode.contains(event.target));
    picks[clamp(index + step, 0, picks.length - 1)]?.focus();
  }

  function update(chat) {
    const state = [chat.tree, chat.branch, chat.live];
    if (!drawn?.every((value, index) => value === state[index])) {
      const longest = 1.02 * Math.max(1, ...chat.tree.map((row) => row.length));
      show(chat.tree.map((row) => ({ row, chat, longest })));
      setText(note, chat.tree.length > 1 ? plural(chat.tree.length, "conversation") : "fork to add one");
    }
    drawn = state;
    if (revealed === chat.branch || !rows.clientHeight) return;
    revealed = chat.branch;
    const { offsetTop, offsetHeight } = rows.children[chat.tree.findIndex((row) => row.id === chat.branch)];
    rows.scrollTop = clamp(rows.scrollTop, offsetTop + offsetHeight - rows.clientHeight, offsetTop);
  }
  return { el: h("div.branches", {}, h("div.caption", {}, h("span", {}, "Branches"), note), rows), update };
}
