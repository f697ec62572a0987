// The page's copy of the kernel's picture, and the glue between a view and anywidget.
import { button, h, setText } from "./dom.js";
import { kernelLink } from "./link.js";
import { outbox } from "./outbox.js";

const NOTICES = {
  reconnecting: "Not connected. This view goes on when the page reaches its kernel again.",
  disconnected: "Disconnected: the kernel has restarted or stopped. Run the cell again for a live view.",
  saved: "Not live: this is the view as it was saved with the notebook. Run the cell for a live one.",
};

/** Applies the steps of patch.py. All on the way to a change is copied, so views can compare by identity. */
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

function errorBanner(send) {
  const text = h("span", { role: "alert" });
  const el = h("div.error", { hidden: "" }, text, button("Dismiss", "Hide this error", () => send("dismiss")));
  const update = (error) => {
    el.hidden = !error;
    setText(text, error ?? "");
  };
  return { el, update };
}

/** If `change` hides, disables or removes the focused control, the nearest [data-home] gets the focus. */
function keepingFocus(root, change) {
  const focused = root.getRootNode().activeElement;
  const sections = root.contains(focused) ? [focused.closest("section") ?? root, root] : [];
  change();
  const usable = (control) => control.isConnected && !control.disabled && !control.closest("[hidden]");
  if (!sections.length || usable(focused) || (root.matches(":focus-within") && !focused.matches(":focus"))) return;
  const homes = sections.flatMap((section) => [...section.querySelectorAll("[data-home]")]);
  (homes.find(usable) ?? root).focus({ preventScroll: true });
}

/**
 * An anywidget definition. `build(send, banner)` returns { el, update(picture) }.
 * The picture is the kernel's, with the page's own `link`, `jobs` and `unheard`.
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
      // This is what the notebook saves. It is changed in place, as model.set would send it to the kernel.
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
    const [banner, notice] = [errorBanner(send), h("div.notice", { role: "status", hidden: "" })];
    const view = build(send, banner.el);
    // Or JupyterLab would take keys for its own shortcuts. It heeds this only on the focused element.
    const onfocusin = (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true");
    // A held Enter would press a button again and again, and so confirm its own question.
    const onkeydown = (event) => event.repeat && event.key === "Enter" && !event.shiftKey && event.preventDefault();
    const root = h("div.root", { tabindex: -1, onfocusin, onkeydown }, notice, view.el);
    el.append(root);

    function draw() {
      const state = (root.dataset.link = link.state(el));
      if (state === "disconnected") commands.abandon();
      const jobs = commands.jobs();
      notice.hidden = state === "live";
      setText(notice, NOTICES[state] ?? "");
      banner.update(state === "live" ? picture.error : null);
      view.update({ ...picture, link: state, jobs, unheard: jobs.some((job) => job.late && !job.begun) });
    }
    let frame = 0;
    const redraw = () => {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        if (picture) keepingFocus(root, draw);
      });
    };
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
