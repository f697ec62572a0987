// The KV bar: a segment for each message, and a slider that previews and makes rewinds.
import { band, button, legendKey, spacer, takeKey } from "./controls.js";
import { h } from "./dom.js";
import { clamp, count, percent, plural, roomFor } from "./format.js";

const SNAP_PIXELS = 5;
const DOUBLE_CLICK_MS = 300;
const BAR_HINT = "Click or drag to rewind. Shift-click to fork.";
const SLIDER_LABEL = "Rewind point. Enter rewinds, Shift+Enter forks, Page Up and Page Down step by message.";

/** Moves a cut that would leave an empty message, or part of a summary, to that message's start. */
export function snapped(chat, position) {
  const inHeader = ({ role, span }) => span && span[0] < position && position <= (role === "summary" ? span[2] - 1 : span[1]);
  return chat.messages.find((message) => message.role !== "raw" && inHeader(message))?.span[0] ?? position;
}

/** The marks that lie over a bar's segments. The tokens from `kv` to `end` have no KV. */
export const kvMarks = ({ kv, shared, parked }, end, scale) => [
  band("div.missing", kv, end, scale),
  band("div.shared", 0, shared, scale),
  band("div.parked", kv - parked, kv, scale),
];

function kvHeading({ tokens: { length }, kv, limit, usable, busy, compacted, canUndo, canCompact, jobs }, act) {
  const title = [h("b.length", {}, count(kv)), h("span.muted", {}, ` / ${count(limit)}`), h("span.muted.unit", {}, " tokens")];
  const meter = { role: "meter", ariaLabel: "Context in use", ariaValueMin: 0, ariaValueNow: length, ariaValueMax: limit };
  const share = { title: `${percent(length / limit)} of the context`, dataFull: length > 0.9 * limit };
  const gauge = h("div.gauge", { ...meter, ...share }, band("div.gauge-fill", 0, length, limit));
  const compacting = jobs.some((job) => job.do === "compact");
  const compactable = usable && canCompact && !compacting;
  const compacts = "Replace all but the last two turns with a summary that the model writes";
  const undoes = compacted ? "Undo the compaction" : "Undo the last rewind";
  const buttons = [
    button(compacting ? "Compacting…" : "Compact", compacts, () => act("compact"), { disabled: !compactable }),
    button("Undo", undoes, () => act("undo"), { disabled: !usable || busy || !(canUndo || compacted) }),
    button("Fork", "Fork the whole conversation", () => act("fork", { to: length }), { disabled: !usable }),
  ];
  return h("div.row", {}, h("span", {}, "KV cache ", title), gauge, spacer, h("span.row", {}, buttons));
}

function kvLegend(chat, inLog) {
  const marks = [
    ["shared", chat.shared, "shared"],
    ["parked", chat.parked, "parked"],
    ["missing", chat.tokens.length - chat.kv, chat.state === "closed" ? "freed" : "not yet computed"],
  ];
  return h(
    "div.legend",
    {},
    [...new Set(inLog.map(({ role }) => role))].map((role) => legendKey(role, role)),
    marks.map(([kind, size, label]) => size > 0 && legendKey(kind, `${count(size)} ${label}`)),
  );
}

function describeCut(at, total, inLog) {
  if (at === total) return `Keeps all ${plural(total, "token")}.`;
  const whole = inLog.filter(({ span }) => span[0] >= at).length;
  return `Rewind to ${count(at)}: drops ${plural(total - at, "token")}${whole ? `, ${plural(whole, "whole message")}` : ""}.`;
}

export function kvBar(pane) {
  let scale, dragging;
  let clickedAt = -Infinity;
  /** While the pointer is over the bar: how many pixels along it is, and the bar's width. */
  let pointer = null;
  const peek = (position) => pane.preview(position, { scroll: true });

  function abandon() {
    [dragging, pointer] = [false, null];
    peek(null);
  }

  return (chat) => {
    const total = chat.tokens.length;
    const inLog = chat.messages.filter(({ span }) => span);
    const boundaries = [...inLog.map(({ span }) => span[0]), total];
    const disabled = !chat.usable || !total;
    // The scale holds still across a rewind, so that the bar is seen to shrink, and under the pointer.
    const fitted = roomFor(total, chat.limit);
    const holds = scale >= fitted && (chat.canUndo || scale <= 4 * fitted);
    if (pointer === null && !holds) scale = fitted;

    function underPointer() {
      const exact = clamp((pointer.x / pointer.width) * scale, 0, total);
      const nearest = boundaries.reduce((a, b) => (Math.abs(b - exact) < Math.abs(a - exact) ? b : a));
      return (Math.abs(nearest - exact) * pointer.width) / scale <= SNAP_PIXELS ? nearest : snapped(chat, Math.round(exact));
    }
    // The preview stays under a pointer at rest while the conversation grows, so that a click does what is shown.
    if (pointer !== null && !disabled && underPointer() !== pane.at) peek(underPointer());
    const at = pane.at ?? total;

    function commit(forking) {
      if (forking || at < total) pane.act(forking ? "fork" : "rewind", { to: at });
      abandon();
    }

    function onpointermove({ clientX, currentTarget }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      pointer = disabled ? null : { x: clientX - left, width };
    }

    function onpointerdown(event) {
      if (event.button !== 0 || disabled) return;
      event.preventDefault();
      dragging = true;
      event.currentTarget.setPointerCapture(event.pointerId);
      event.currentTarget.querySelector("input").focus({ preventScroll: true });
      onpointermove(event);
    }

    function onpointerup(event) {
      if (dragging && pane.at !== null && performance.now() - clickedAt > DOUBLE_CLICK_MS) commit(event.shiftKey);
      [dragging, clickedAt] = [false, performance.now()];
    }

    /** Previews the slider's value. A step to the right leaps over a header, or it would snap back for ever. */
    function oninput({ target }) {
      let to = target.valueAsNumber;
      while (to > at && to < total && snapped(chat, to) !== to) to++;
      pointer = null;
      peek(to);
    }

    function onkeydown(event) {
      if (event.key !== "Shift") pointer = null;
      takeKey(event, {
        Enter: () => event.repeat || commit(event.shiftKey),
        Escape: abandon,
        PageDown: () => peek(boundaries.findLast((edge) => edge < at) ?? 0),
        PageUp: () => peek(boundaries.find((edge) => edge > at) ?? at),
      })?.();
    }

    const described = describeCut(at, total, inLog);
    const range = { type: "range", min: 0, max: total, value: at, disabled, ariaLabel: SLIDER_LABEL };
    const track = h(
      "div.track",
      {},
      band("div.room", total, scale, scale, {}, h("span.bar-end", {}, count(scale))),
      h("div", {}, inLog.map(({ role, span }) => band("div.segment", span[0], span[2], scale, { dataRole: role }))),
      kvMarks(chat, total, scale),
      band("div.doomed", at, total, scale),
    );
    const bar = h(
      "div.bar",
      { onpointerdown, onpointermove, onpointerup, onpointerleave: abandon, onpointercancel: abandon },
      h("input.slider", { ...range, ariaValueText: described, oninput, onkeydown, onblur: () => dragging || peek(null) }),
      track,
      h("div.thumb", { style: `left: ${(100 * Math.min(at, scale)) / scale}%` }),
    );
    const hint = h("span.hint", { dataActive: at < total }, !disabled && (pane.at === null ? BAR_HINT : described));
    return h("div.kv", {}, kvHeading(chat, pane.act), bar, h("div.row.small", {}, kvLegend(chat, inLog), spacer, hint));
  };
}
