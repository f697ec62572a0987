// GroupView's entry point: the choice of worlds, the grid of replies, and the conversation of a chosen cell.
import { chatPane } from "./chat_pane.js";
import { button, count, h, picker, plural, setText } from "./dom.js";
import { groupGrid } from "./group_grid.js";
import { liveWidget } from "./live_widget.js";

const GRID_HINT = "Click a round to rewind to before it, or Shift-click to fork. Click a reply to open it.";

function groupView(send, banner) {
  let group, live, previewed;
  // Commands name the revision that is on the screen, so that the kernel can refuse a stale click.
  const act = (name, fields) => send(name, { revision: group.revision, ...fields });
  const world = picker("World", (name) => send("showworlds", { world: name, beside: name === group.beside ? group.world : group.beside }));
  const beside = picker("Beside", (name) => send("showworlds", { world: group.world, beside: name }));
  const undo = button("Undo", "Undo the group's last rewind", () => act("undogroup"));
  const fork = button("Fork", "Fork the whole group as it is now", () => act("forkgroup", { keep: null }));
  const [size, hint] = [h("span.muted"), h("div.hint.small")];
  const grid = groupGrid(send, act, (keep) => {
    previewed = keep;
    describe();
  });
  const [pane, opened] = [chatPane(send), h("b.name")];
  const hide = button("Hide", "Close this panel", () => send("opencell", { agent: null }));
  const detail = h("div", { hidden: "" }, h("div.row.selection", {}, opened, h("span.push"), hide), pane.el);
  const besides = h("label.row", {}, h("span.muted", {}, "beside"), beside.el);
  const head = h("div.row.head", {}, world.el, besides, size, h("span.push"), h("span.row", {}, undo, fork));
  const el = h("section.group", { "aria-label": "Group" }, head, grid.el, hint, banner, detail);

  function describe() {
    hint.dataset.active = previewed != null;
    if (previewed == null) return setText(hint, live && group.rounds ? GRID_HINT : "");
    const losses = group.agents.map(({ cells }) => cells.length - previewed).filter((lost) => lost > 0);
    const replies = losses.reduce((sum, lost) => sum + lost, 0);
    const lost = `${count(replies)} ${replies === 1 ? "reply" : "replies"} of ${plural(losses.length, "agent")}`;
    setText(hint, `Rewind to before round ${previewed + 1}: drops ${lost}.`);
  }

  function update(picture) {
    [group, live] = [picture.group, picture.link === "live"];
    const usable = live && !group.closed;
    const choices = group.worlds.map((name) => [name, name || "original"]);
    world.update(choices, group.world, usable);
    beside.update([[null, "nothing"], ...choices.filter(([name]) => name !== group.world)], group.beside, usable);
    besides.hidden = choices.length < 2;
    const busy = live ? group.agents.filter((agent) => agent.busy).length : 0;
    const status = group.closed ? "closed" : picture.unheard ? "waiting for the kernel" : busy && `${count(busy)} replying`;
    setText(size, [plural(group.agents.length, "agent"), plural(group.rounds, "round"), status].filter(Boolean).join(" · "));
    [undo.disabled, fork.disabled, hide.disabled] = [!usable || !group.canUndo, !usable, !live];
    // The kernel lags behind a key that is held, so the cell that was last asked for counts as open.
    const cell = picture.jobs.findLast((job) => job.do === "opencell") ?? picture.cell;
    grid.update(group, cell, usable);
    describe();
    detail.hidden = !picture.chat;
    if (!picture.chat) return;
    setText(opened, `${picture.cell.agent}, round ${picture.cell.round + 1}`);
    pane.update(picture);
    pane.reveal(picture.cell.message);
  }
  return { el, update };
}

export default () => liveWidget(groupView);
