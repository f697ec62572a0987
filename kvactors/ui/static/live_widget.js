// The glue between a view and anywidget. It keeps the page's copy of the picture: the view state from live.py.
import { button } from "./controls.js";
import { h, mount } from "./dom.js";
import { kernelLink } from "./link.js";
import { outbox } from "./outbox.js";

const NOTICES = {
  reconnecting: "Not connected. This view goes on when the page reaches its kernel again.",
  disconnected: "Disconnected: the kernel has restarted or stopped. Run the cell again for a live view.",
  saved: "Not live: this is the view as it was saved with the notebook. Run the cell for a live one.",
};

/** Applies the steps of patch.py. Each node above a change is copied, so views can compare by identity. */
function patched(picture, steps) {
  const copies = new Set();
  const own = (node) => {
    if (!copies.has(node)) copies.add((node = Array.isArray(node) ? [...node] : { ...node }));
    return node;
  };
  const root = own(picture);
  for (const [verb, path, value, items] of steps) {
    const parent = path.slice(0, -1).reduce((node, key) => (node[key] = own(node[key])), root);
    const key = path.at(-1);
    if (verb === "set") parent[key] = value;
    else if (verb === "drop") delete parent[key];
    else if (verb === "append") parent[key] += value;
    else parent[key] = parent[key].slice(0, value).concat(items);
  }
  return root;
}

/** Shows the last command's error, or else its note. */
function errorBanner({ error, note }, send) {
  const dismiss = button("Dismiss", "Hide this message", () => send("dismiss"));
  return (error || note) && h("div.error", { dataNote: !error }, h("span", { role: "alert" }, error ?? note), dismiss);
}

/** Keeps JupyterLab from taking the keys that are pressed in `root`, except for the one that saves. */
function claimKeys(root) {
  // JupyterLab heeds this attribute only on the focused element.
  root.addEventListener("focusin", (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true"));
  // Inside a cell, JupyterLab cancels line breaks and undo with a listener on the text box itself.
  root.addEventListener("beforeinput", (event) => event.stopPropagation(), { capture: true });
  root.addEventListener("keydown", (event) => {
    // A held Enter would press a button again and again, and so confirm the button's own question.
    if (event.repeat && event.key === "Enter" && !event.shiftKey) event.preventDefault();
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey) || !root.closest(".jp-ThemedContainer")) return;
    event.preventDefault();
    root.parentNode.dispatchEvent(new KeyboardEvent("keydown", event));
  });
}

/**
 * An anywidget definition. `build(send)` returns a view: a function of the picture and of the error's banner.
 * The picture is the kernel's, with the page's own `link`, `kernel`, `jobs` and `unheard`.
 */
export function liveWidget(build) {
  let [version, picture] = [0, null];
  let link, commands;
  const views = new Set();
  const redrawAll = () => views.forEach((redraw) => redraw());

  function initialize({ model }) {
    let asked = false;
    [link, commands] = [kernelLink(model, redrawAll), outbox(model, redrawAll)];
    const sync = () => {
      if (!asked) model.send({ do: "sync" });
      asked = true;
    };
    const take = (at, next) => {
      if (at > version) [version, picture] = [at, next];
      // The notebook saves the keyframe. It is changed in place, as model.set would send it to the kernel.
      Object.assign(model.get("_keyframe"), [version, picture]);
      commands.acknowledge(picture?.tickets ?? {});
      asked = false;
      redrawAll();
    };
    model.on("change:_keyframe", () => take(...model.get("_keyframe")));
    model.on("msg:custom", (patch) => {
      if (patch.version > version + 1) sync();
      if (patch.version === version + 1) take(patch.version, patched(picture, patch.steps));
    });
    take(...model.get("_keyframe"));
    sync();
    return link.close;
  }

  function render({ el }) {
    const send = async (name, fields) => link.state(el) === "live" && commands.send(name, fields);
    const root = Object.assign(document.createElement("div"), { className: "kva-root", tabIndex: -1 });
    const [view, show] = [build(send), mount(root, draw)];
    let [frame, pressing] = [0, false];
    claimKeys(root);
    el.append(root);

    function draw() {
      if (!picture || pressing) return;
      const state = (root.dataset.link = link.state(el));
      if (state === "disconnected") commands.abandon();
      const jobs = commands.jobs();
      const unheard = jobs.some((job) => job.late && !job.begun);
      const banner = state === "live" && errorBanner(picture, send);
      const notice = h("div.notice", { role: "status", hidden: state === "live" }, NOTICES[state]);
      show(notice, view({ ...picture, link: state, kernel: link.kernelId(), jobs, unheard }, banner));
    }
    const redraw = () => {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        draw();
      });
    };
    // Nothing is redrawn while a button is held down, or it could move away before the click.
    root.addEventListener("pointerdown", (event) => (pressing = event.button === 0 && !!event.target.closest("button:enabled")));
    for (const name of ["pointerup", "pointercancel", "pointerleave"]) {
      root.addEventListener(name, () => {
        pressing = false;
        redraw();
      });
    }
    const resizing = new ResizeObserver(redraw);
    resizing.observe(root);
    views.add(redraw);
    redraw();
    return () => {
      views.delete(redraw);
      resizing.disconnect();
      cancelAnimationFrame(frame);
    };
  }

  return { initialize, render };
}
