// Dashboard's entry point: the device lanes, the actor table, and the selected actor.
import { actorTable } from "./actor_table.js";
import { chatPane } from "./chat_pane.js";
import { deviceLane } from "./device_lane.js";
import { askingButton, button, h, plural, repeat, setText } from "./dom.js";
import { liveWidget } from "./live_widget.js";

function selectionBar(send) {
  let name;
  const [label, moves] = [h("b.name"), h("span.row")];
  const park = button("Park", "Move its KV off the device until it is needed", () => ask(park, "park"));
  const close = askingButton("Close", null, "", () => send("close", { name }));
  const erase = askingButton("Delete", "Delete for good?", "Erase it from the store", () => send("close", { name, erase: true }), ".danger");
  const open = button("Open", "Load it from the store", () => send("select", { name }));
  const hide = button("Hide", "Deselect", () => send("select", { name: null }));
  const showMoves = repeat(moves, () => {
    let device;
    const el = button("", "Migrate it, and keep it there", () => ask(el, "move", { device }));
    return { el, update: (target) => showWaiting(el, `Move to ${(device = target.name)}`, target.waits) };
  });

  function ask(control, command, fields) {
    if (control.ariaDisabled !== "true") send(command, { name, ...fields });
  }

  /** A button whose command waits is only aria-disabled, as `disabled` would take its focus. */
  function showWaiting(control, text, waits) {
    control.ariaDisabled = waits;
    setText(control, waits ? `${text}: waiting` : text);
  }

  function update({ chat, selected, devices, jobs, link, closed }) {
    if (name !== selected.name) [close, erase].forEach((control) => control.disarm());
    setText(label, (name = selected.name));
    const usable = link === "live" && chat !== null && chat.state !== "closed";
    const waits = (kind, device) => jobs.some((job) => job.do === kind && job.name === name && job.device === device);
    const targets = devices.filter((each) => usable && each.name !== chat.device && each.state !== "retired");
    showMoves(targets.map((each) => ({ name: each.name, waits: waits("move", each.name) })));
    showWaiting(park, "Park", waits("park"));
    park.disabled = !usable || chat.state === "parked";
    close.disabled = !usable;
    close.question = selected.stored ? null : "Close for good?";
    close.title = selected.stored ? "Free its memory. It stays in the store." : "End this conversation and free its KV";
    close.classList.toggle("kva-danger", !selected.stored);
    [erase.hidden, open.hidden] = [!selected.stored, !selected.stored || usable];
    erase.disabled = open.disabled = link !== "live" || closed;
    hide.disabled = link !== "live";
  }
  return { el: h("div.row.selection", {}, "Selected", label, h("span.push"), moves, open, park, close, erase, hide), update };
}

function failureList() {
  const [summary, list] = [h("summary"), h("ul")];
  const el = h("details.failures.small", {}, summary, list);
  const show = repeat(list, () => {
    const item = h("li");
    return { el: item, update: (text) => setText(item, text) };
  });
  function update({ failures }) {
    el.hidden = !failures.length;
    setText(summary, plural(failures.length, "recent failure"));
    show(failures);
  }
  return { el, update };
}

function dashboard(send, banner) {
  const [model, status, lanes] = [h("b.name"), h("span.muted"), h("div")];
  const showLanes = repeat(lanes, deviceLane);
  const table = actorTable(send);
  const [failures, selection, pane] = [failureList(), selectionBar(send), chatPane(send)];
  const detail = h("div", { hidden: "" }, selection.el, pane.el);
  const head = h("div.row.head", {}, model, h("span.push"), status);
  const el = h("section", { "aria-label": "Runtime" }, head, lanes, table.el, failures.el, banner, detail);

  function update(picture) {
    const [samples, seconds] = picture.window;
    setText(model, picture.model);
    const { link } = picture;
    const hint = picture.selected || link !== "live" ? "" : "Select an actor to open it.";
    setText(status, picture.closed ? "The runtime is closed." : picture.unheard ? "Waiting for the kernel" : hint);
    showLanes(picture.devices.map((device) => ({ device, samples, seconds, link })));
    [detail.hidden, pane.el.hidden] = [!picture.selected, !picture.chat];
    for (const part of [table, failures, picture.selected && selection, picture.chat && pane]) part?.update(picture);
  }
  return { el, update };
}

export default () => liveWidget(dashboard);
