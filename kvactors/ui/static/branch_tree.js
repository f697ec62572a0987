// A conversation's relatives, each drawn from the token at which its log parts from its parent's.
import { askingButton, band, nameLabel, takeKey, toolButton } from "./controls.js";
import { cached, h } from "./dom.js";
import { clamp, count, plural } from "./format.js";
import { ROW_STEPS, scrollToRow } from "./rows.js";

const MAX_INDENT = 6;

// A branch that is only in the store has its name as its id.
const isShown = (row, chat) => row.id === chat.branch || row.id === chat.name;

function branchControls(chat, index, { longest, tabindex }, act) {
  const row = chat.tree[index];
  const { id: branch, name, at, length, state } = row;
  const [parent, current, erase] = [chat.tree[row.parent], isShown(row, chat), state === "stored"];
  const disabled = branch === null || !chat.live;
  const facts = state === "closed" ? "closed" : `${plural(length, "token")}${erase ? ", stored" : ""}`;
  const title = `${name}: ${facts}${parent ? `, parts from ${parent.name} at ${count(at)}` : ""}`;
  const limbs = [band("span.trunk", 0, at, longest), band("span.limb", at, Math.max(length, at + longest / 50), longest)];
  const look = { title, ariaLabel: title, ariaCurrent: current, dataState: !chat.live && state === "busy" ? "idle" : state };
  const pick = h(
    "button.branch",
    { type: "button", tabindex, disabled, onclick: () => act("switch", { branch }), ...look },
    nameLabel(chat.tree, index, { style: `--depth: ${Math.min(row.depth, MAX_INDENT)}` }),
    h("span.limbs", { style: `--rise: ${parent ? index - row.parent : 0}` }, limbs),
    h("span.muted", {}, branch !== null && count(length)),
  );
  const compare = () => act("compare", { pair: [chat.branch, branch] });
  const versus = toolButton("Compare", "Compare with the branch on show", compare, {
    tabindex,
    ariaLabel: `Compare with ${name}`,
    disabled: disabled || current,
  });
  const verb = erase ? "Delete" : "Close";
  const closes = row.stored ? "Close this branch. It stays in the store." : "Close this branch for good";
  const effect = erase ? "Erase this branch from the store" : closes;
  const close = askingButton("×", `${verb}?`, effect, () => act("closefork", { branch, erase }), {
    tabindex,
    key: branch,
    kind: ".quiet",
    ariaLabel: `${verb} ${name}`,
    disabled: disabled || !parent || state === "closed",
  });
  return [pick, h("span.branch-tools", {}, versus, close)];
}

function stepAmongBranches(event) {
  const step = takeKey(event, ROW_STEPS);
  if (!step) return;
  const picks = [...event.currentTarget.querySelectorAll(".kva-branch:enabled")];
  const index = picks.findIndex((pick) => pick.parentNode.contains(event.target));
  picks[clamp(index + step, 0, picks.length - 1)]?.focus();
}

export function branchTree({ act }) {
  let focused, revealed;

  function drawRows(chat) {
    const longest = 1.02 * Math.max(1, ...chat.tree.map((row) => row.length));
    return chat.tree.map((row, index) => {
      // Tab stops at the branch on show, and not at each of the others.
      const tabindex = isShown(row, chat) || index === focused ? 0 : -1;
      const watching = { onfocusin: () => (focused = index), onfocusout: () => (focused = null) };
      return h("div.branch-row", watching, branchControls(chat, index, { longest, tabindex }, act));
    });
  }

  return (chat) => {
    const { tree } = chat;
    function reveal(list) {
      if (revealed === chat.branch || !list.clientHeight) return;
      revealed = chat.branch;
      scrollToRow(list, tree.findIndex((row) => isShown(row, chat)), tree.length);
    }
    const rows = cached(tree, [act, chat.branch, chat.live, focused], () => drawRows(chat));
    const note = h("span.muted", {}, tree.length > 1 ? plural(tree.length, "conversation") : "fork to add one");
    const ariaLabel = "Branches. Up and Down move between them.";
    const list = h("div.branch-rows", { role: "group", ariaLabel, onkeydown: stepAmongBranches, after: reveal }, rows);
    return h("div.branches", {}, h("div.caption", {}, h("span", {}, "Branches"), note), list);
  };
}
