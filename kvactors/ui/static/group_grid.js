// A group's replies, with a row for each agent and a column for each round. Only the rows in sight exist.
import { clamp, count, filterWords, folded, h, nameLabel, plural, repeat, setText, stretch, toolButton } from "./dom.js";

const AGENT_ROW_PIXELS = 64;
const AGENTS_DRAWN = 16;
const CELL_STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-7, 0], PageDown: [7, 0] };

function roundHeading(act, preview) {
  let keep;
  const run = (name) => {
    act(name, { keep });
    preview(null);
  };
  const [label, note, share] = [h("b"), h("span.muted"), h("div.gauge-fill")];
  const onclick = (event) => event.detail > 1 || run(event.shiftKey ? "forkgroup" : "rewindgroup");
  const pick = h("button.round", { type: "button", onclick }, label, note);
  // The preview follows a move and not an entry, as a new column can slide under a pointer at rest.
  for (const name of ["pointermove", "focus"]) pick.addEventListener(name, () => pick.disabled || preview(keep));
  for (const name of ["pointerleave", "blur"]) pick.addEventListener(name, () => preview(null));
  const fork = toolButton("Fork", "Fork the group from before this round", () => run("forkgroup"));
  function update({ differing, agents, usable }, index) {
    keep = index;
    setText(label, `Round ${index + 1}`);
    setText(note, differing ? `${count(differing)} differ${differing === 1 ? "s" : ""}` : "");
    stretch(share, 0, differing, agents);
    pick.ariaLabel = `Rewind to before round ${index + 1}`;
    fork.ariaLabel = `Fork before round ${index + 1}`;
    pick.disabled = fork.disabled = !usable;
  }
  return { el: h("div.round-head", { role: "columnheader" }, pick, fork, share), update };
}

function replyCell(open) {
  let place;
  const [text, other, size] = [h("span.said"), h("span.said.other"), h("span.cell-size")];
  const id = `kva-cell-${Math.random().toString(36).slice(2)}`;
  const el = h("div.cell", { role: "gridcell", id, onclick: () => open(place) }, text, other, size);
  function update({ agent, cell: [reply, length, mark, theirs], doomed, chosen }, round) {
    place = { agent, round };
    setText(text, reply);
    setText(other, theirs ?? "");
    setText(size, `${count(length)} KV`);
    el.title = [reply, theirs, mark === "reached" && "Its history differs, but this reply is the same."].filter(Boolean).join("\n\n");
    Object.assign(el.dataset, { mark: mark ?? "", doomed });
    el.ariaSelected = chosen === round;
  }
  return { el, update };
}

function agentRow(open) {
  const name = nameLabel();
  const el = h("div.agent", { role: "row" }, h("div.agent-name", { role: "rowheader" }, name.el));
  const show = repeat(el, () => replyCell(open));
  function update({ agents, index, keep, cell }) {
    const { key, cells, busy } = agents[index];
    el.style.top = `${index * AGENT_ROW_PIXELS}px`;
    [el.ariaRowIndex, el.dataset.busy] = [index + 2, busy];
    name.set(key, [agents[index - 1]?.key, agents[index + 1]?.key]);
    const chosen = cell?.agent === key ? cell.round : null;
    show(cells.map((each, round) => ({ agent: key, cell: each, doomed: keep !== null && round >= keep, chosen })));
  }
  return { el, update };
}

/** `onpreview` gets how many rounds the rewind under the pointer would keep, or null. */
export function groupGrid(send, act, onpreview) {
  let group, cell, agents, usable;
  let keep = null;
  const open = (place) => usable && send("opencell", (cell = place));
  function preview(rounds) {
    onpreview((keep = rounds));
    draw();
  }
  const filter = h("input.input.filter", { type: "search", placeholder: "Filter agents", "aria-label": "Filter agents", oninput: arrange });
  const only = h("input", { type: "checkbox", onchange: arrange });
  const keys = [["differs", "reply differs"], ["reached", "only its history differs"]].map(([kind, label]) =>
    h("span.key", {}, h("i.swatch", { "data-mark": kind }), label),
  );
  const [matches, differences] = [h("span.muted"), h("span.row.small", {}, h("label.row", {}, only, "Only those that differ"), ...keys)];
  const [headings, sheet, empty] = [h("div.agent.rounds", { role: "row" }, h("div.agent-name", { role: "columnheader" }, "Agent")), h("div.sheet"), h("div.empty")];
  const label = "Replies by agent and round. The arrow keys open one.";
  const grid = h("div.replies", { role: "grid", tabindex: 0, "data-home": "", "aria-label": label, onscroll: draw, onkeydown }, headings, sheet);
  grid.style.setProperty("--row", `${AGENT_ROW_PIXELS}px`);
  const [showHeadings, showRows] = [repeat(headings, () => roundHeading(act, preview)), repeat(sheet, () => agentRow(open))];

  function onkeydown(event) {
    if (!(event.key in CELL_STEPS) || !agents.length) return;
    event.preventDefault();
    event.stopPropagation();
    const from = agents.findIndex((agent) => agent.key === cell?.agent);
    const [down, right] = from < 0 ? [1, 0] : CELL_STEPS[event.key];
    const index = clamp(from + down, 0, agents.length - 1);
    open({ agent: agents[index].key, round: clamp((cell?.round ?? 0) + right, 0, agents[index].cells.length - 1) });
    grid.scrollTop = clamp(grid.scrollTop, (index + 2) * AGENT_ROW_PIXELS - grid.clientHeight, index * AGENT_ROW_PIXELS);
    draw();
    sheet.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function arrange() {
    const words = filterWords(filter.value);
    const wanted = ({ key, cells }) =>
      words.every((word) => folded(key).includes(word)) &&
      (differences.hidden || !only.checked || cells.some((each) => each[2] === "differs"));
    agents = group.agents.filter(wanted);
    sheet.style.height = `${agents.length * AGENT_ROW_PIXELS}px`;
    grid.ariaRowCount = agents.length + 1;
    setText(matches, agents.length < group.agents.length ? `${count(agents.length)} of ${plural(group.agents.length, "agent")}` : "");
    setText(empty, agents.length ? "No agent has replied yet." : "No agent matches.");
    empty.hidden = agents.length > 0 && group.rounds > 0;
    draw();
  }

  function draw() {
    const first = clamp(Math.floor(grid.scrollTop / AGENT_ROW_PIXELS) - 4, 0, Math.max(0, agents.length - AGENTS_DRAWN));
    showRows(agents.slice(first, first + AGENTS_DRAWN).map((_, offset) => ({ agents, index: first + offset, keep, cell })));
    grid.setAttribute("aria-activedescendant", sheet.querySelector("[aria-selected=true]")?.id ?? "");
  }

  function update(...state) {
    [group, cell, usable] = state;
    if (keep >= group.rounds || !usable) onpreview((keep = null));
    grid.style.setProperty("--rounds", Math.max(1, group.rounds));
    differences.hidden = group.beside === null;
    const differing = (round) => group.agents.filter(({ cells }) => cells[round]?.[2] === "differs").length;
    showHeadings(Array.from({ length: group.rounds }, (_, round) => ({ differing: differing(round), agents: group.agents.length, usable })));
    arrange();
  }
  return { el: h("div", {}, h("div.row.toolbar", {}, filter, matches, h("span.push"), differences), grid, empty), update };
}
