// The page's copy of the kernel's picture, and the glue between a view and anywidget.
import { button, h, setText } from "./dom.js";

/** Applies one step from patch.py. A list that changes is replaced, so views can compare by identity. */
function applyStep(picture, [verb, path, value, items]) {
  const parent = path.slice(0, -1).reduce((node, key) => node[key], picture);
  const key = path.at(-1);
  if (verb === "set") parent[key] = value;
  else if (verb === "drop") delete parent[key];
  else if (verb === "append") parent[key] += value;
  else parent[key] = parent[key].slice(0, value).concat(items);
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

/** An anywidget definition. `build(send, banner)` returns { el, update(picture) }. */
export function liveWidget(build) {
  let version = 0;
  let picture = null;
  const views = new Set();

  function initialize({ model }) {
    let asked = false;
    const sync = () => {
      if (!asked) model.send({ do: "sync" });
      asked = true;
    };
    const load = () => {
      const [at, whole] = model.get("_keyframe");
      if (at <= version) return;
      [version, picture] = [at, structuredClone(whole)];
      views.forEach((redraw) => redraw());
    };
    model.on("change:_keyframe", () => {
      asked = false;
      load();
    });
    model.on("msg:custom", (patch) => {
      if (patch.version > version + 1) sync();
      if (patch.version !== version + 1) return;
      for (const step of patch.steps) applyStep(picture, step);
      [version, asked] = [patch.version, false];
      views.forEach((redraw) => redraw());
    });
    load();
    sync();
  }

  function render({ model, el }) {
    const send = (name, fields = {}) => model.send({ do: name, ...fields });
    const banner = errorBanner(send);
    const view = build(send, banner.el);
    // Or JupyterLab would take keys for its own shortcuts. It heeds this only on the focused element.
    const onfocusin = (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true");
    el.append(h("div.root", { onfocusin }, view.el));
    let frame = 0;
    const redraw = () => {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        if (!picture) return;
        banner.update(picture.error);
        view.update(picture);
      });
    };
    views.add(redraw);
    redraw();
    return () => {
      views.delete(redraw);
      cancelAnimationFrame(frame);
    };
  }

  return { initialize, render };
}
