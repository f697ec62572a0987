// The branches of a conversation, each drawn from the token at which it left its parent.
import { button, count, h, plural, repeat, setText, stretch } from "./dom.js";

function branchRow(act) {
  let branch;
  const [name, size, limb] = [h("span.name"), h("span.muted"), h("span.limb")];
  const onclick = () => act("switch", { branch });
  const pick = h("button.branch", { type: "button", onclick }, name, h("span.limbs", {}, limb), size);
  const prune = button("×", "Close this branch", () => act("prune", { branch }), ".quiet");

  function update({ row, chat, longest }, index) {
    branch = row.id;
    const above = chat.tree.findIndex((other) => other.id === row.parent);
    setText(name, row.name);
    setText(size, count(row.length));
    stretch(limb, row.at, Math.max(row.length, row.at + longest / 100), longest);
    limb.style.setProperty("--rise", above < 0 ? 0 : index - above);
    pick.dataset.state = row.state;
    pick.ariaCurrent = row.id === chat.branch;
    const origin = above < 0 ? "" : `, forked from ${chat.tree[above].name} at ${count(row.at)}`;
    pick.title = pick.ariaLabel = `${row.name}: ${plural(row.length, "token")}${origin}`;
    prune.ariaLabel = `Close ${row.name}`;
    prune.style.visibility = row.prunable ? "" : "hidden";
  }
  return { el: h("div.branch-row", {}, pick, prune), update };
}

export function branchTree(act) {
  const rows = h("div.branch-rows", { role: "group", "aria-label": "Branches" });
  const note = h("span.muted");
  const show = repeat(rows, () => branchRow(act));
  function update(chat) {
    const longest = Math.max(1, ...chat.tree.map((row) => row.length));
    show(chat.tree.map((row) => ({ row, chat, longest })));
    setText(note, chat.tree.length > 1 ? "click to switch" : "fork to add one");
  }
  return { el: h("div.branches", {}, h("div.caption", {}, h("span", {}, "Branches"), note), rows), update };
}
