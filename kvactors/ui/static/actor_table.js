// A sortable table of the open and the stored conversations.
import { band, filterBox, legendKey, nameLabel, spacer, stateBadge, takeKey } from "./controls.js";
import { cached, h } from "./dom.js";
import { clamp, count, filterWords, folded, joined, plural, roomFor } from "./format.js";
import { kvMarks } from "./kv_bar.js";
import { justRedraw, ROW_STEPS, rowSheet } from "./rows.js";

const ROWS_IN_SIGHT = 12;
const TABLE_STEPS = { ...ROW_STEPS, PageDown: ROWS_IN_SIGHT, PageUp: -ROWS_IN_SIGHT };
const COLUMNS = { name: "Actor", state: "State", device: "Device", queued: "Queue", kv: "KV length" };
const TABLE_KEYS = [legendKey("shared", "shared"), legendKey("parked", "parked"), legendKey("missing", "not yet computed")];
const STATE_ORDER = ["stalled", "decode", "prefill", "queued", "idle", "parked", "closed", "stored"];
const byText = new Intl.Collator("en", { numeric: true }).compare;
const COMPARE = {
  name: (a, b) => byText(a.name, b.name),
  state: (a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state),
  device: (a, b) => byText(a.device, b.device),
  queued: (a, b) => a.queued - b.queued,
  kv: (a, b) => a.kv - b.kv,
};

const remarkOnActor = ({ parent, meta }) => joined(" · ", meta, parent !== null && `forked from ${parent}`);

function actorCells(rows, index, scale) {
  const row = rows[index];
  const { state, tokens, kv } = row;
  const [remark, stored] = [remarkOnActor(row), state === "stored"];
  // A reply's last token always waits for the next step, which is not worth a mark on every row.
  const marks = kvMarks(row, !stored && tokens > kv + 1 ? tokens : 0, scale);
  const where = stored ? "in the store" : `${count(kv)} with KV, ${count(row.shared)} shared, ${count(row.parked)} parked`;
  const track = h("div.track", {}, band("div.segment", 0, tokens, scale), marks);
  const cells = [
    h("span.names", {}, nameLabel(rows, index), h("span.origin", { title: remark }, remark)),
    stateBadge(state),
    row.device,
    row.queued ? count(row.queued) : "–",
    h("span.row-bar", { title: `${plural(tokens, "token")}: ${where}` }, track, count(stored ? tokens : kv)),
  ];
  return cells.map((cell) => h("div", { role: "gridcell" }, cell));
}

/** Every word must match. A word that names a device means that device, so "CPU" does not match "CPU#2". */
function matches(row, words, devices) {
  row.text ??= folded(`${row.name} ${row.state} ${row.device} ${row.meta}`);
  return words.every((word) => (devices.includes(word) ? folded(row.device) === word : row.text.includes(word)));
}

/** Returns a row for each of the picture's open conversations, and for each listed one that is only stored. */
function actorRows({ actors, stored, link }) {
  const open = Object.entries(actors).map(([key, [state, device, queued, tokens, kv, shared, parked, parent, meta]]) => {
    if (link !== "live") [state, queued] = ["–", 0];
    return { name: key.slice(1), state, device, queued, tokens, kv, shared, parked, parent, meta };
  });
  const absent = { state: "stored", device: "–", queued: 0, kv: 0, shared: 0, parked: 0 };
  const rest = (stored?.rows ?? []).filter(([name]) => !(`@${name}` in actors));
  return [...open, ...rest.map(([name, tokens, parent, meta]) => ({ ...absent, name, tokens, parent, meta }))];
}

function tableSummary(all, rows, stored, filtered) {
  const part = (shown) => (filtered ? `${count(shown)} of ` : "");
  const open = (some) => some.filter((row) => row.state !== "stored").length;
  const inStore = stored && `${part(stored.matches)}${count(stored.total)} stored`;
  return joined(" · ", `${part(open(rows))}${plural(open(all), "actor")}`, inStore);
}

export function actorTable(send) {
  let column, revealed, searched;
  let [filter, direction] = ["", 1];
  // Where the selected row last stood, so that the arrow keys go on from there once it is closed.
  let selectedAt = -1;
  // Open rows come first, in the order in which they were seen. A row that the user opens or closes stays put.
  const [seenOpen, chosenAs] = [new Map(), new Map()];
  const sheet = rowSheet(ROWS_IN_SIGHT);

  function select({ name, state }) {
    if (!chosenAs.has(name)) chosenAs.set(name, state);
    send("select", { name });
  }

  function refilter(text) {
    [filter, selectedAt] = [text, -1];
    chosenAs.clear();
    sheet.toTop();
  }

  function header([key, label]) {
    function onclick() {
      const largestFirst = key === "kv" || key === "queued";
      [column, direction] = [key, key === column ? -direction : largestFirst ? -1 : 1];
      sheet.toTop();
    }
    const ariaSort = key !== column ? null : direction > 0 ? "ascending" : "descending";
    return h("div", { role: "columnheader", ariaSort }, h("button.sorter", { type: "button", onclick }, label));
  }

  /** Returns the rows that match the filter, in their order. */
  function arranged(all, { stored, devices }) {
    const [words, deviceNames] = [filterWords(filter), devices.map(({ name }) => folded(name))];
    const places = new Map(stored?.rows.map(([name], place) => [name, place]));
    // A row holds only the start of its meta, so the store's own matches count too.
    const storeMatched = stored?.words === words.join(" ");
    const rows = all.filter((row) => (storeMatched && places.has(row.name)) || matches(row, words, deviceNames));
    const ranked = rows.map((row) => {
      const open = (chosenAs.get(row.name) ?? row.state) !== "stored";
      if (open && !seenOpen.has(row.name)) seenOpen.set(row.name, seenOpen.size);
      return { ...row, rank: open ? seenOpen.get(row.name) : 1e9 + (places.get(row.name) ?? -1) };
    });
    return ranked.sort((a, b) => (column && direction * COMPARE[column](a, b)) || a.rank - b.rank);
  }

  /** Asks the kernel for the stored conversations that match the filter, and for more as the end comes into sight. */
  function search(stored, nearEnd) {
    const words = filterWords(filter).filter((word) => word !== "stored").join(" ");
    searched ??= stored;
    const more = nearEnd && stored.words === words && stored.pages === searched.pages && stored.rows.length < stored.matches;
    if (words !== searched.words || more) send("search", (searched = { words, pages: more ? 2 * stored.pages : 1 }));
  }

  return (picture) => {
    const { actors, stored, link, jobs } = picture;
    // The kernel lags behind a key that is held, so the row that was last asked for counts as selected.
    const selected = (jobs.findLast((job) => job.do === "select") ?? picture.selected)?.name;
    const isSelected = (row) => row.name === selected;
    const all = cached(actors, [stored, link], () => actorRows(picture));
    const matching = () => cached(all, [sheet, filter, column, direction], () => arranged(all, picture));
    const reveals = selected !== revealed && (!selected || `@${selected}` in actors);
    if (reveals && selected && !matching().some(isSelected)) refilter("");
    const rows = matching();
    const index = rows.findIndex(isSelected);
    if (index >= 0 || !selected) selectedAt = index;

    function after(viewport) {
      if (reveals && viewport.clientHeight) {
        revealed = selected;
        if (selected) sheet.reveal(index, rows.length);
      }
      if (stored && link === "live") search(stored, sheet.reachesEnd(rows.length));
    }

    function onkeydown(event) {
      const step = rows.length && takeKey(event, TABLE_STEPS);
      const gone = Boolean(selected) && index < 0;
      if (step) select(rows[clamp(selectedAt + step - (gone && step > 0), 0, rows.length - 1)]);
    }

    const scale = roomFor(all.reduce((most, row) => Math.max(most, row.tokens), 0), picture.limit);
    function drawRow(row, at) {
      // A mouse selects on press, because a live sort can put another actor in this row before the release.
      const onpointerdown = (event) => event.pointerType === "mouse" && event.button === 0 && select(row);
      const onclick = (event) => event.pointerType !== "mouse" && select(row);
      const look = { role: "row", id: sheet.id(at), ariaRowIndex: at + 2, ariaSelected: at === index, dataState: row.state };
      return h("div.actor", { ...look, onpointerdown, onclick }, actorCells(rows, at, scale));
    }

    const filtered = filterWords(filter).length > 0;
    const box = filterBox("Filter", "Filter by name, meta, state or device", filter, refilter);
    const summary = h("span.muted", {}, tableSummary(all, rows, stored, filtered));
    const ariaLabel = "Actors. Up and Down select one.";
    const aria = { ariaLabel, ariaRowCount: rows.length + 1, ariaActiveDescendant: sheet.id(index) };
    const style = `max-height: calc(${ROWS_IN_SIGHT} * var(--row))`;
    const grid = h(
      "div.grid",
      { role: "grid", tabindex: 0, dataHome: "", dataForks: all.some(remarkOnActor), onkeydown, ...aria },
      h("div.actor.header", { role: "row", ariaRowIndex: 1 }, Object.entries(COLUMNS).map(header)),
      h("div.viewport", { role: "rowgroup", tabindex: -1, style, onscroll: justRedraw, after }, sheet.draw(rows, drawRow)),
    );
    const nothing = filtered ? "No conversation matches." : `No conversation is open${stored ? " or stored" : ""}.`;
    const toolbar = h("div.row.toolbar", {}, box, summary, spacer, h("span.legend.small", {}, TABLE_KEYS));
    return h("div", {}, toolbar, grid, !rows.length && h("div.empty", {}, nothing));
  };
}
