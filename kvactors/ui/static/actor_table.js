// A sortable row for each actor. Only the rows in sight exist, so a thousand cost what a dozen do.
import { clamp, count, h, plural, repeat, roomFor, setText, showState, stretch } from "./dom.js";

const ROWS_IN_SIGHT = 12;
const SPARE_ROWS = 6;
const COLUMNS = { name: "Actor", state: "State", device: "Device", queued: "Queue", kv: "KV length" };
const STATE_ORDER = ["stalled", "decode", "prefill", "queued", "idle", "parked", "closed"];
const byText = new Intl.Collator("en", { numeric: true }).compare;
const COMPARE = {
  name: (a, b) => byText(a.name, b.name),
  state: (a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state),
  device: (a, b) => byText(a.device, b.device),
  queued: (a, b) => a.queued - b.queued,
  kv: (a, b) => a.kv - b.kv,
};

function actorRow(select) {
  let actor;
  const [name, state, device, queued, size] = [h("span.name"), h("span.state"), h("span"), h("span"), h("span")];
  const origin = h("span.origin");
  const [held, missing, shared, parked] = [h("div.segment"), h("div.missing"), h("div.shared"), h("div.parked")];
  const bar = h("span.row-bar", {}, h("div.track", {}, held, missing, shared, parked), size);
  const cells = [h("span.names", {}, name, origin), state, device, queued, bar].map((cell) => h("div", { role: "gridcell" }, cell));
  // On press, because a live sort can put another actor in this row before the release.
  const onpointerdown = (event) => event.pointerType === "mouse" && event.button === 0 && select(actor.name);
  const onclick = (event) => event.pointerType !== "mouse" && select(actor.name);
  const id = `kva-row-${Math.random().toString(36).slice(2)}`;
  const el = h("div.actor", { role: "row", id, onpointerdown, onclick }, ...cells);

  function update({ row, index, scale, selected }) {
    actor = row;
    el.style.top = `calc(${index} * var(--row))`;
    Object.assign(el, { ariaRowIndex: index + 2, ariaSelected: row.name === selected });
    setText(name, (name.title = row.name));
    setText(origin, row.parent === null ? "" : `forked from ${row.parent}`);
    origin.title = row.parent === null ? "" : `Forked from ${row.parent} after ${plural(row.forkedAt, "token")}`;
    showState(state, row.state);
    setText(device, row.device);
    setText(queued, row.queued ? count(row.queued) : "–");
    setText(size, count(row.kv));
    stretch(held, 0, row.tokens, scale);
    // A reply's last token always waits for the next step, which is not worth a mark on every row.
    stretch(missing, row.kv, row.tokens > row.kv + 1 ? row.tokens : 0, scale);
    stretch(shared, 0, row.shared, scale);
    stretch(parked, row.kv - row.parked, row.kv, scale);
    bar.title = `${count(row.kv)} of ${plural(row.tokens, "token")} have KV: ${count(row.shared)} shared, ${count(row.parked)} parked`;
  }
  return { el, update };
}

/** Every word must match. One that names a device means that device, so "CPU" does not match "CPU#2". */
function matches(row, words, devices) {
  const text = `${row.name} ${row.state} ${row.device}`.toLowerCase();
  return words.every((word) => (devices.includes(word) ? row.device.toLowerCase() === word : text.includes(word)));
}

export function actorTable(select) {
  let [all, rows, devices, limit, selected, column, direction] = [[], [], [], 1, null, null, 1];
  let [actors, link, revealed] = [null, null, null];
  const filter = h("input.input.filter", { type: "search", placeholder: "Filter", oninput: arrange });
  filter.ariaLabel = "Filter by name, state or device";
  const headers = Object.entries(COLUMNS).map(([key, label]) => {
    const sorter = h("button.sorter", { type: "button", onclick: () => sortBy(key) }, label);
    return h("div", { role: "columnheader", "data-column": key }, sorter);
  });
  const [summary, sheet, empty] = [h("span.muted"), h("div.sheet"), h("div.empty")];
  const viewport = h("div.viewport", { role: "rowgroup", tabindex: -1, onscroll: draw }, sheet);
  viewport.style.maxHeight = `calc(${ROWS_IN_SIGHT} * var(--row))`;
  const grid = h(
    "div.grid",
    { role: "grid", tabindex: 0, "data-home": "", "aria-label": "Actors. Up and Down select one.", onkeydown },
    h("div.actor.header", { role: "row", "aria-rowindex": 1 }, ...headers),
    viewport,
  );
  // The style sheet sets it, as a narrow table has two lines to a row.
  const rowPixels = () => parseFloat(getComputedStyle(viewport).getPropertyValue("--row")) || 1;
  const keys = [["shared", "shared"], ["parked", "parked"], ["missing", "not yet computed"]].map(([kind, label]) =>
    h("span.key", {}, h("i.swatch", { "data-role": kind }), label),
  );
  const toolbar = h("div.row.toolbar", {}, filter, summary, h("span.push"), h("span.legend.small", {}, ...keys));
  const show = repeat(sheet, () => actorRow(select));

  function sortBy(key) {
    const largestFirst = key === "kv" || key === "queued";
    [column, direction] = [key, key === column ? -direction : largestFirst ? -1 : 1];
    for (const header of headers) {
      header.ariaSort = header.dataset.column !== key ? null : direction > 0 ? "ascending" : "descending";
    }
    viewport.scrollTop = 0;
    arrange();
  }

  function onkeydown(event) {
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: ROWS_IN_SIGHT, PageUp: -ROWS_IN_SIGHT };
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (!step || !rows.length) return;
    event.preventDefault();
    event.stopPropagation();
    const index = clamp(rows.findIndex((row) => row.name === selected) + step, 0, rows.length - 1);
    select((selected = rows[index].name));
  }

  /** Scrolls to the selected row, and clears a filter that hides it. */
  function reveal() {
    const place = () => rows.findIndex((row) => row.name === selected);
    if (place() < 0) {
      filter.value = "";
      arrange();
    }
    const [index, height] = [place(), rowPixels()];
    viewport.scrollTop = clamp(viewport.scrollTop, (index + 1 - ROWS_IN_SIGHT) * height, index * height);
    draw();
  }

  function arrange() {
    const wanted = filter.value.toLowerCase().match(/\S+/g);
    rows = all.filter((row) => matches(row, wanted ?? [], devices));
    if (column) rows.sort((a, b) => direction * COMPARE[column](a, b));
    sheet.style.height = `calc(${rows.length} * var(--row))`;
    grid.ariaRowCount = rows.length + 1;
    setText(summary, `${wanted ? `${count(rows.length)} of ` : ""}${plural(all.length, "actor")}`);
    setText(empty, all.length ? "No actor matches." : "No conversation is open.");
    empty.hidden = rows.length > 0;
    draw();
  }

  function draw() {
    const top = Math.min(Math.floor(viewport.scrollTop / rowPixels()), rows.length - ROWS_IN_SIGHT);
    const first = Math.max(0, top - SPARE_ROWS);
    const scale = roomFor(all.reduce((most, row) => Math.max(most, row.tokens), 0), limit);
    const seen = rows.slice(first, first + ROWS_IN_SIGHT + 2 * SPARE_ROWS);
    const parts = show(seen.map((row, offset) => ({ row, index: first + offset, scale, selected })));
    grid.setAttribute("aria-activedescendant", parts[seen.findIndex((row) => row.name === selected)]?.el.id ?? "");
  }

  function update(picture) {
    if (actors !== picture.actors || link !== picture.link) {
      ({ actors, link } = picture);
      all = Object.entries(actors).map(([key, [state, device, queued, tokens, kv, shared, parked, parent, forkedAt]]) => {
        if (link !== "live") [state, queued] = ["–", 0];
        return { name: key.slice(1), state, device, queued, tokens, kv, shared, parked, parent, forkedAt };
      });
    }
    // The kernel lags behind a key that is held, so the last row that was asked for comes first.
    const asked = picture.jobs.findLast((job) => job.do === "select");
    [limit, selected] = [picture.limit, asked ? asked.name : picture.chat?.name];
    devices = picture.devices.map((device) => device.name.toLowerCase());
    grid.dataset.forks = all.some((row) => row.parent !== null);
    arrange();
    if (selected !== revealed && (!selected || (`@${selected}` in actors && viewport.clientHeight))) {
      if ((revealed = selected)) reveal();
    }
  }
  return { el: h("div", {}, toolbar, grid, empty), update };
}
