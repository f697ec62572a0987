// GroupView's entry point: the choice of worlds, the grid of replies, and the conversation of a chosen cell.
import { chatPane } from "./chat_pane.js";
import { button, picker, spacer } from "./controls.js";
import { h } from "./dom.js";
import { count, joined, plural } from "./format.js";
import { groupGrid } from "./group_grid.js";
import { liveWidget } from "./live_widget.js";

function groupHeading({ group, link, unheard }, disabled, send) {
  const { world, beside, agents, revision } = group;
  const choices = group.worlds.map((name) => [name, name || "original"]);
  const others = [[null, "nothing"], ...choices.filter(([name]) => name !== world)];
  const showWorld = (name) => send("showworlds", { world: name, beside: name === beside ? world : beside });
  const besides = picker("Beside", others, beside, (name) => send("showworlds", { world, beside: name }), { disabled });
  const busy = link === "live" && agents.filter((agent) => agent.busy).length;
  const status = group.closed ? "closed" : unheard ? "waiting for the kernel" : busy && `${count(busy)} replying`;
  const undo = () => send("undogroup", { revision });
  const buttons = [
    button("Undo", "Undo the group's last rewind", undo, { disabled: disabled || !group.canUndo }),
    button("Fork", "Fork the whole group as it is now", () => send("forkgroup", { revision, keep: null }), { disabled }),
  ];
  return h(
    "div.row.head",
    {},
    picker("World", choices, world, showWorld, { disabled }),
    choices.length > 1 && h("label.row", {}, h("span.muted", {}, "beside"), besides),
    h("span.muted", {}, joined(" · ", plural(agents.length, "agent"), plural(group.rounds, "round"), status)),
    spacer,
    h("span.row", {}, buttons),
  );
}

function groupView(send) {
  const [grid, pane] = [groupGrid(send), chatPane(send)];

  return (picture, banner) => {
    const { group, cell, link } = picture;
    const usable = link === "live" && !group.closed;
    const hide = button("Hide", "Close this panel", () => send("opencell", { agent: null }), { disabled: link !== "live" });
    return h(
      "section.group",
      { ariaLabel: "Group" },
      groupHeading(picture, !usable, send),
      grid(picture, usable),
      banner,
      cell && h("div.row.selection", {}, h("b.name", {}, `${cell.agent}, round ${cell.round + 1}`), spacer, hide),
      cell && pane(picture, null, cell.message),
    );
  };
}

export default () => liveWidget(groupView);
