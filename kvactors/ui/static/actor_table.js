// A sortable table of the open and the stored conversations. Only the rows in sight exist in the page.
import { clamp, count, filterWords, folded, h, nameLabel, plural, repeat, roomFor, setText, showState, stretch } from "./dom.js";

const ROWS_IN_SIGHT = 12;
const SPARE_ROWS = 6;
const COLUMNS = { name: "Actor", state: "State", device: "Device", queued: "Queue", kv: "KV length" };
const STATE_ORDER = ["stalled", "decode", "prefill", "queued", "idle", "parked", "closed", "stored"];
const byText = new Intl.Collator("en", { numeric: true }).compare;
const COMPARE = {
  name: (a, b) => byText(a.name, b.name),
  state: (a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state),
  device: (a, b) => byText(a.device, b.device),
  queued: (a, b) => a.queued - b.queued,
  kv: (a, b) => a.kv - b.kv,
};

const remarkOnActor = ({ parent, meta }) => [meta, parent !== null && `forked from ${parent}`].filter(Boolean).join(" · ");

function actorRow(select) {
  let actor;
  const [name, state, device, queued, size] = [nameLabel(), h("span.state"), h("span"), h("span"), h("span")];
  const origin = h("span.origin");
  const [held, missing, shared, parked] = [h("div.segment"), h("div.missing"), h("div.shared"), h("div.parked")];
  const bar = h("span.row-bar", {}, h("div.track", {}, held, missing, shared, parked), size);
  const cells = [h("span.names", {}, name.el, origin), state, device, queued, bar].map((cell) => h("div", { role: "gridcell" }, cell));
  // A mouse selects on press, because a live sort can put another actor in this row before the release.
  const onpointerdown = (event) => event.pointerType === "mouse" && event.button === 0 && select(actor.name);
  const onclick = (event) => event.pointerType !== "mouse" && select(actor.name);
  const id = `kva-row-${Math.random().toString(36).slice(2)}`;
  const el = h("div.actor", { role: "row", id, onpointerdown, onclick }, ...cells);

  function update({ row, neighbours, index, scale, selected }) {
    actor = row;
    el.style.top = `calc(${index} * var(--row))`;
    Object.assign(el, { ariaRowIndex: index + 2, ariaSelected: row.name === selected });
    name.set(row.name, neighbours);
    setText(origin, (origin.title = remarkOnActor(row)));
    showState(state, row.state);
    setText(device, row.device);
    setText(queued, row.queued ? count(row.queued) : "–");
    setText(size, count(row.state === "stored" ? row.tokens : row.kv));
    el.dataset.state = row.state;
    stretch(held, 0, row.tokens, scale);
    // A reply's last token always waits for the next step, which is not worth a mark on every row.
    stretch(missing, row.kv, row.state !== "stored" && row.tokens > row.kv + 1 ? row.tokens : 0, scale);
    stretch(shared, 0, row.shared, scale);
    stretch(parked, row.kv - row.parked, row.kv, scale);
    const kv = `${count(row.kv)} with KV, ${count(row.shared)} shared, ${count(row.parked)} parked`;
    bar.title = `${plural(row.tokens, "token")}: ${row.state === "stored" ? "in the store" : kv}`;
  }
  return { el, update };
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

export function actorTable(send) {
  let [all, rows, devices, limit, selected, column, direction] = [[], [], [], 1, null, null, 1];
  let [actors, stored, link, revealed, searched] = [null, null, null, null, null];
  // Where the selected row last stood, so that the arrow keys go on from there once it is closed.
  let selectedAt = -1;
  // Open rows come first, in the order in which they were seen. A row that the user opens or closes stays put.
  const [seenOpen, chosenAs] = [new Map(), new Map()];
  function select(name) {
    if (!chosenAs.has(name)) chosenAs.set(name, `@${name}` in actors ? "open" : "stored");
    send("select", { name });
  }
  const filter = h("input.input.filter", { type: "search", placeholder: "Filter", oninput: refilter });
  filter.ariaLabel = "Filter by name, meta, state or device";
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
    const gone = Boolean(selected) && rows[selectedAt]?.name !== selected;
    selectedAt = clamp(selectedAt + step - (gone && step > 0), 0, rows.length - 1);
    select((selected = rows[selectedAt].name));
  }

  function refilter() {
    chosenAs.clear();
    [viewport.scrollTop, selectedAt] = [0, -1];
    arrange();
  }

  /** Asks the kernel for the stored conversations that match the filter, and for more as the end comes into sight. */
  function search(nearEnd) {
    if (!stored || link !== "live") return;
    const words = filterWords(filter.value).filter((word) => word !== "stored").join(" ");
    searched ??= stored;
    const more = nearEnd && stored.words === words && stored.pages === searched.pages && stored.rows.length < stored.matches;
    if (words === searched.words && !more) return;
    send("search", (searched = { words, pages: more ? 2 * stored.pages : 1 }));
  }

  /** Scrolls to the selected row, and clears a filter that hides it. */
  function reveal() {
    const place = () => rows.findIndex((row) => row.name === selected);
    if (place() < 0) {
      filter.value = "";
      refilter();
    }
    const [index, height] = [place(), rowPixels()];
    viewport.scrollTop = clamp(viewport.scrollTop, (index + 1 - ROWS_IN_SIGHT) * height, index * height);
    draw();
  }

  function arrange() {
    const words = filterWords(filter.value);
    // A row holds only the start of its meta, so the store's own matches count too.
    const found = new Set(words.length && stored?.words === words.join(" ") ? stored.rows.map(([name]) => name) : []);
    rows = all.filter((row) => found.has(row.name) || matches(row, words, devices));
    const places = new Map(stored?.rows.map(([name], place) => [name, place]));
    for (const row of rows) {
      const open = (chosenAs.get(row.name) ?? row.state) !== "stored";
      if (open && !seenOpen.has(row.name)) seenOpen.set(row.name, seenOpen.size);
      row.rank = open ? seenOpen.get(row.name) : 1e9 + (places.get(row.name) ?? -1);
    }
    rows.sort((a, b) => (column && direction * COMPARE[column](a, b)) || a.rank - b.rank);
    const index = rows.findIndex((row) => row.name === selected);
    if (index >= 0 || !selected) selectedAt = index;
    sheet.style.height = `calc(${rows.length} * var(--row))`;
    grid.ariaRowCount = rows.length + 1;
    const part = (shown) => (words.length ? `${count(shown)} of ` : "");
    const open = (some) => some.filter((row) => row.state !== "stored").length;
    const inStore = stored ? ` · ${part(stored.matches)}${count(stored.total)} stored` : "";
    setText(summary, `${part(open(rows))}${plural(open(all), "actor")}${inStore}`);
    setText(empty, words.length ? "No conversation matches." : `No conversation is open${stored ? " or stored" : ""}.`);
    empty.hidden = rows.length > 0;
    draw();
  }

  function draw() {
    const top = Math.min(Math.floor(viewport.scrollTop / rowPixels()), rows.length - ROWS_IN_SIGHT);
    const first = Math.max(0, top - SPARE_ROWS);
    const scale = roomFor(all.reduce((most, row) => Math.max(most, row.tokens), 0), limit);
    const seen = rows.slice(first, first + ROWS_IN_SIGHT + 2 * SPARE_ROWS);
    const neighbours = (index) => [rows[index - 1]?.name, rows[index + 1]?.name];
    const parts = show(seen.map((row, at) => ({ row, neighbours: neighbours(first + at), index: first + at, scale, selected })));
    search(first + seen.length >= rows.length);
    grid.setAttribute("aria-activedescendant", parts[seen.findIndex((row) => row.name === selected)]?.el.id ?? "");
  }

  function update(picture) {
    if (actors !== picture.actors || stored !== picture.stored || link !== picture.link) {
      ({ actors, stored, link } = picture);
      all = actorRows(picture);
    }
    // The kernel lags behind a key that is held, so the row that was last asked for counts as selected.
    const asked = picture.jobs.findLast((job) => job.do === "select");
    [limit, selected] = [picture.limit, asked ? asked.name : picture.selected?.name];
    devices = picture.devices.map((device) => folded(device.name));
    grid.dataset.forks = all.some(remarkOnActor);
    arrange();
    if (selected !== revealed && (!selected || (`@${selected}` in actors && viewport.clientHeight))) {
      if ((revealed = selected)) reveal();
    }
  }
  return { el: h("div", {}, toolbar, grid, empty), update };
}
