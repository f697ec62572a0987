// Whether a view is connected to its kernel.

// "starting" counts as an ending: it is all that a page hears of a restart that another client asked for.
const KERNEL_ENDINGS = ["restarting", "autorestarting", "starting", "dead"];

/**
 * `state(el)` is "live", "reconnecting", "disconnected" (for good) or "saved" (loaded from a notebook's file).
 * ipywidgets reports only a restart that this page asked for, so the host's kernel is watched too, if it has one.
 */
export function kernelLink(model, onchange) {
  let [wasLive, ended] = [false, false];
  const kernel = model.widget_manager?.kernel;
  const note = (ends) => {
    ended ||= ends;
    onchange();
  };
  const watched = [
    [kernel?.statusChanged, (_, status) => KERNEL_ENDINGS.includes(status) && note(true)],
    [kernel?.connectionStatusChanged, () => note(false)],
    [kernel?.disposed, () => note(true)],
  ];
  for (const [signal, slot] of watched) signal?.connect(slot);
  model.on("comm_live_update", onchange);

  function state(el) {
    const hasComm = !el.classList.contains("jupyter-widgets-disconnected");
    wasLive ||= hasComm;
    if (!wasLive) return "saved";
    if (ended || !hasComm) return "disconnected";
    return (kernel?.connectionStatus ?? "connected") === "connected" ? "live" : "reconnecting";
  }
  return { state, kernelId: () => kernel?.id ?? "", close: () => watched.forEach(([signal, slot]) => signal?.disconnect(slot)) };
}
