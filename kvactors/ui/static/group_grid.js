// A group's replies, with a row for each agent and a column for each round.
import { band, filterBox, legendKey, nameLabel, spacer, takeKey, toolButton } from "./controls.js";
import { afterRedraw, h } from "./dom.js";
import { clamp, count, filterWords, folded, joined, plural } from "./format.js";
import { justRedraw, rowSheet } from "./rows.js";

const AGENTS_IN_SIGHT = 8;
const CELL_STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-7, 0], PageDown: [7, 0] };
const GRID_HINT = "Click a round to rewind to before it, or Shift-click to fork. Click a reply to open it.";
const GRID_KEYS = [legendKey("differs", "reply differs"), legendKey("reached", "only its history differs")];

const differs = (cell) => cell?.[2] === "differs";

function replyCell([reply, length, mark, theirs], attributes) {
  const title = joined("\n\n", reply, theirs, mark === "reached" && "Its history differs, but this reply is the same.");
  const parts = [h("span.said", {}, reply), h("span.said.other", {}, theirs), h("span.cell-size", {}, `${count(length)} KV`)];
  return h("div.cell", { role: "gridcell", title, dataMark: mark, ...attributes }, parts);
}

function describeRewind({ agents }, keep) {
  const losses = agents.map(({ cells }) => cells.length - keep).filter((lost) => lost > 0);
  const replies = plural(losses.reduce((sum, lost) => sum + lost, 0), "reply", "replies");
  return `Rewind to before round ${keep + 1}: drops ${replies} of ${plural(losses.length, "agent")}.`;
}

export function groupGrid(send) {
  let [filter, onlyDiffering] = ["", false];
  /** How many rounds the rewind under the pointer would keep, or null. */
  let keep = null;
  const sheet = rowSheet(AGENTS_IN_SIGHT);

  function roundHeading({ agents, revision }, round, disabled) {
    function run(name) {
      send(name, { revision, keep: round });
      keep = null;
    }
    const [preview, unpreview] = [() => disabled || (keep = round), () => (keep = null)];
    // The preview follows a move and not an entry, as a new column can slide under a pointer at rest.
    const previewing = { onpointermove: preview, onfocus: preview, onpointerleave: unpreview, onblur: unpreview };
    const onclick = (event) => event.detail > 1 || run(event.shiftKey ? "forkgroup" : "rewindgroup");
    const differing = agents.filter(({ cells }) => differs(cells[round])).length;
    const pick = h(
      "button.round",
      { type: "button", disabled, ariaLabel: `Rewind to before round ${round + 1}`, onclick, ...previewing },
      h("b", {}, `Round ${round + 1}`),
      h("span.muted", {}, differing > 0 && plural(differing, "differs", "differ")),
    );
    const forking = { disabled, ariaLabel: `Fork before round ${round + 1}` };
    const fork = toolButton("Fork", "Fork the group from before this round", () => run("forkgroup"), forking);
    return h("div.round-head", { role: "columnheader" }, pick, fork, band("div.gauge-fill", 0, differing, agents.length));
  }

  function toolbar(group, shown) {
    const onchange = ({ target }) => (onlyDiffering = target.checked);
    const only = h("input", { type: "checkbox", checked: onlyDiffering, onchange });
    return h(
      "div.row.toolbar",
      {},
      filterBox("Filter agents", "Filter agents", filter, (text) => (filter = text)),
      h("span.muted", {}, shown < group.agents.length && `${count(shown)} of ${plural(group.agents.length, "agent")}`),
      spacer,
      group.beside !== null && h("span.row.small", {}, h("label.row", {}, only, "Only those that differ"), GRID_KEYS),
    );
  }

  return ({ group, jobs, link, ...picture }, usable) => {
    if (keep >= group.rounds || !usable) keep = null;
    // The kernel lags behind a key that is held, so the cell that was last asked for counts as open.
    const opened = jobs.findLast((job) => job.do === "opencell") ?? picture.cell;
    const open = (agent, round) => usable && send("opencell", { agent, round });
    const [words, narrowed] = [filterWords(filter), onlyDiffering && group.beside !== null];
    const agents = group.agents
      .filter(({ name }) => words.every((word) => folded(name).includes(word)))
      .filter(({ cells }) => !narrowed || cells.some(differs));
    const openedAt = agents.findIndex(({ name }) => name === opened?.agent);

    function onkeydown(event) {
      const step = agents.length && takeKey(event, CELL_STEPS);
      if (!step) return;
      const [[down, right], grid] = [openedAt < 0 ? [1, 0] : step, event.currentTarget];
      const index = clamp(openedAt + down, 0, agents.length - 1);
      open(agents[index].name, clamp((opened?.round ?? 0) + right, 0, agents[index].cells.length - 1));
      sheet.reveal(index, agents.length);
      afterRedraw(() => grid.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" }));
    }

    function drawRow({ name, cells, busy }, index) {
      const replies = cells.map((cell, round) =>
        replyCell(cell, {
          id: sheet.id(index, round),
          ariaSelected: index === openedAt && round === opened.round,
          dataDoomed: keep !== null && round >= keep,
          onclick: () => open(name, round),
        }),
      );
      const label = h("div.agent-name", { role: "rowheader" }, nameLabel(agents, index));
      return h("div.agent", { role: "row", ariaRowIndex: index + 2, dataBusy: busy }, label, replies);
    }

    const headings = Array.from({ length: group.rounds }, (_, round) => roundHeading(group, round, !usable));
    const ariaLabel = "Replies by agent and round. The arrow keys open one.";
    const aria = { ariaLabel, ariaRowCount: agents.length + 1, ariaActiveDescendant: sheet.id(openedAt, opened?.round) };
    const style = `--rounds: ${group.rounds || 1}`;
    const grid = h(
      "div.replies",
      { role: "grid", tabindex: 0, dataHome: "", style, onscroll: justRedraw, onkeydown, ...aria },
      h("div.agent.rounds", { role: "row" }, h("div.agent-name", { role: "columnheader" }, "Agent"), headings),
      sheet.draw(agents, drawRow),
    );
    const nothing = !agents.length ? "No agent matches." : !group.rounds && "No agent has replied yet.";
    const hint = keep !== null ? describeRewind(group, keep) : link === "live" && group.rounds > 0 && GRID_HINT;
    return [
      toolbar(group, agents.length),
      grid,
      nothing && h("div.empty", {}, nothing),
      h("div.hint.small", { dataActive: keep !== null }, hint),
    ];
  };
}
