// A conversation's relatives, each drawn from the token at which its log parts from its parent's.
import { askingButton, clamp, count, h, nameLabel, plural, repeat, setText, stretch, toolButton } from "./dom.js";

const MAX_INDENT = 6;

// A branch that is only in the store has its name as its id.
const isShown = (row, chat) => row.id === chat.branch || row.id === chat.name;

function branchRow(act) {
  let branch, shown, erase;
  const [name, size, limb, trunk] = [nameLabel(), h("span.muted"), h("span.limb"), h("span.trunk")];
  const onclick = () => act("switch", { branch });
  const pick = h("button.branch", { type: "button", onclick }, name.el, h("span.limbs", {}, trunk, limb), size);
  const versus = toolButton("Compare", "Compare with the branch on show", () => act("compare", { pair: [shown, branch] }));
  const close = askingButton("×", "", "", () => act("closefork", { branch, erase }), ".quiet");

  function update({ row, chat, longest }, index) {
    if (branch !== row.id) close.disarm();
    [branch, shown, erase] = [row.id, chat.branch, row.state === "stored"];
    const [parent, current] = [chat.tree[row.parent], isShown(row, chat)];
    name.set(row.name, [chat.tree[index - 1]?.name, chat.tree[index + 1]?.name]);
    name.el.style.setProperty("--depth", Math.min(row.depth, MAX_INDENT));
    setText(size, row.id === null ? "" : count(row.length));
    const at = Math.min(row.at, row.length);
    stretch(trunk, 0, at, longest);
    stretch(limb, at, Math.max(row.length, at + longest / 50), longest);
    limb.style.setProperty("--rise", parent ? index - row.parent : 0);
    pick.dataset.state = !chat.live && row.state === "busy" ? "idle" : row.state;
    pick.ariaCurrent = current;
    pick.disabled = row.id === null || !chat.live;
    const origin = parent ? `, parts from ${parent.name} at ${count(row.at)}` : "";
    const facts = row.state === "closed" ? "closed" : `${plural(row.length, "token")}${erase ? ", stored" : ""}`;
    pick.title = pick.ariaLabel = `${row.name}: ${facts}${origin}`;
    versus.ariaLabel = `Compare with ${row.name}`;
    close.question = erase ? "Delete?" : "Close?";
    close.ariaLabel = `${erase ? "Delete" : "Close"} ${row.name}`;
    close.title = erase ? "Erase this branch from the store" : `Close this branch${row.stored ? ". It stays in the store." : " for good"}`;
    versus.disabled = pick.disabled || current;
    close.disabled = pick.disabled || !parent || row.state === "closed";
    setTabStop(current);
  }

  /** Tab stops at one row only, however many there are. */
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
    const { offsetTop, offsetHeight } = rows.children[Math.max(0, chat.tree.findIndex((row) => isShown(row, chat)))];
    rows.scrollTop = clamp(rows.scrollTop, offsetTop + offsetHeight - rows.clientHeight, offsetTop);
  }
  return { el: h("div.branches", {}, h("div.caption", {}, h("span", {}, "Branches"), note), rows), update };
}
