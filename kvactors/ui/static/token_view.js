// The conversation as tokens, coloured by probability, with a card of alternatives for each.
import { button, clamp, count, h, percent, setText } from "./dom.js";

// The card waits long enough for the pointer to cross a neighbouring token on its way there.
const CARD_DELAY = 120;
const TOKENS_LABEL =
  "Tokens. Left and Right choose one, Enter rewinds to it, F forks, a digit continues with that alternative.";

const spelled = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "␣") || "·";

function tokenChip([text, share], index) {
  const chip = h("span.token", { "data-index": index }, text.replaceAll("\n", "↵\n") || "·");
  if (share !== undefined) {
    chip.dataset.scored = "";
    chip.style.setProperty("--share", share);
  }
  return chip;
}

/** `frame` is the positioned element in which the card floats. */
export function tokenView(act, preview, frame) {
  let chat, timer;
  let [cells, chosen, doomedFrom] = [[], null, 0];
  const chips = [];
  const list = h("div.tokens", { tabindex: 0, role: "application", "aria-label": TOKENS_LABEL, onkeydown });
  const card = h("div.card", { hidden: "", role: "status", onpointerenter: () => clearTimeout(timer) });
  const note = h("span");
  const key = h("div.row.small.token-key", {}, "unlikely", h("i.ramp"), "likely", h("span.push"), note);
  const el = h("div", {}, key, list);
  frame.append(card);

  const indexOf = (event) => (event.target.dataset.index ? Number(event.target.dataset.index) : null);
  function chooseSoon(index) {
    clearTimeout(timer);
    timer = setTimeout(() => choose(index), CARD_DELAY);
  }
  list.addEventListener("pointerover", (event) => chooseSoon(indexOf(event)));
  for (const part of [list, card]) part.addEventListener("pointerleave", () => chooseSoon(null));
  list.addEventListener("blur", () => card.matches(":hover") || choose(null));
  list.addEventListener("click", (event) => {
    const to = indexOf(event);
    // A drag that selects text ends in a click too.
    if (to !== null && event.detail < 2 && getSelection().isCollapsed) run(event.shiftKey ? "fork" : "rewind", { to });
  });

  function run(name, fields) {
    list.focus({ preventScroll: true });
    choose(null);
    if (chat.usable) act(name, fields);
  }

  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !cells.length) return;
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const alternative = cells[chosen]?.[3]?.[Number(event.key) - 1];
    if (step) {
      const index = clamp((chosen ?? cells.length) + step, 0, cells.length - 1);
      chips[index].scrollIntoView({ block: "nearest" });
      choose(index);
    } else if (chosen === null) return;
    else if (event.key === "Enter") run("rewind", { to: chosen });
    else if (event.key.toLowerCase() === "f") run("fork", { to: chosen });
    else if (event.key === "Escape") choose(null);
    else if (alternative) run("swap", { to: chosen, token: alternative[0] });
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function choose(index) {
    clearTimeout(timer);
    if (!(index < cells.length)) index = null;
    if (index === chosen) return;
    chips[chosen]?.classList.remove("kva-chosen");
    chosen = index;
    card.hidden = index === null;
    preview(chat.usable ? index : null);
    if (index === null) return;
    chips[index].classList.add("kva-chosen");
    fillCard(index);
    const [chip, outer] = [chips[index].getClientRects()[0], frame.getBoundingClientRect()];
    const fits = chip.bottom + card.offsetHeight <= outer.bottom;
    card.style.left = `${clamp(chip.left - outer.left - 12, 0, outer.width - card.offsetWidth)}px`;
    card.style.top = `${(fits ? chip.bottom : chip.top - card.offsetHeight) - outer.top}px`;
  }

  function fillCard(to) {
    const [text, share, id, top = []] = cells[to];
    const rows = top.map(([token, other, chance], rank) => {
      const parts = [h("kbd", {}, `${rank + 1}`), h("code", {}, spelled(other)), h("span", {}, percent(chance))];
      const row = h("button.alternative", { type: "button", title: "Continue with this token" }, ...parts);
      row.addEventListener("click", () => run("swap", { to, token }));
      row.ariaCurrent = token === id;
      row.style.setProperty("--share", chance);
      return row;
    });
    const facts = `token ${count(to)}${share === undefined ? "" : ` · ${percent(share)}`}`;
    const actions = [
      button("Rewind here", "Go back to before this token. The rest is kept as a version.", () => run("rewind", { to })),
      button("Fork here", "Fork before this token", () => run("fork", { to })),
    ];
    for (const each of [...rows, ...actions]) each.disabled = !chat.usable;
    card.replaceChildren(
      h("div.row", {}, h("code", {}, spelled(text)), h("span.push"), h("span.muted", {}, facts)),
      ...rows,
      h("div.row", {}, ...actions),
    );
  }

  function update(picture, at) {
    chat = picture;
    let same = 0;
    while (same < cells.length && cells[same] === chat.tokens[same]) same++;
    cells = chat.tokens;
    for (const chip of chips.splice(same)) chip.remove();
    for (let index = same; index < cells.length; index++) {
      chips.push(list.appendChild(tokenChip(cells[index], index)));
    }
    // Only the chips between the old cut and the new are touched, as there may be thousands.
    const cut = at ?? cells.length;
    const from = Math.min(cut, doomedFrom, same);
    const to = same < cells.length ? cells.length : Math.min(cells.length, Math.max(cut, doomedFrom));
    for (let index = from; index < to; index++) chips[index].classList.toggle("kva-dropped", index >= cut);
    doomedFrom = cut;
    const scored = cells.some((cell) => cell.length > 1);
    setText(note, scored ? "Hover for alternatives. Click to rewind." : "Replies made with logprobs= are coloured.");
    if (chosen !== null && chosen >= same) choose(null);
  }
  return { el, update, dismiss: () => choose(null) };
}
