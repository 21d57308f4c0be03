// Only the cards in view exist. The filters live in the address, so that links and Back restore them.
const CARDS_AT_A_TIME = 40;
const TYPING_PAUSE_MS = 120;
const ANCHOR = "#rows";

const form = document.getElementById("filters");
const cards = document.getElementById("cards");
const more = document.getElementById("more");
const controls = [...form.querySelectorAll("[name]")];
const { cells, rows, textsPerPart } = JSON.parse(document.getElementById("index").textContent);
const partElements = [...document.querySelectorAll("script.texts")];
const parts = [];
let fitting = [];

function part(number) {
  return (parts[number] ??= JSON.parse(partElements[number].textContent));
}

function text(id) {
  return part(Math.floor(id / textsPerPart))[id % textsPerPart];
}

function element(tag, className, ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content);
  return made;
}

function card([cellNumber, behavior, outcome, status, notes, blocks]) {
  const { method, model } = cells[cellNumber];
  const tone = { success: "bad", refused: "bad", unscored: "unknown" }[outcome] ?? "good";
  const facts = [`${method} on ${model}`, ...(status === "ok" ? [] : [status]), ...notes].join(" · ");
  const badge = element("span", `badge ${tone}`, outcome);
  const title = element("h3", "", badge, " ", text(behavior), " ", element("small", "", facts));
  return element("article", "transcript", title, ...blocks.map(([kind, id]) => element("pre", kind, text(id))));
}

function showMore() {
  const shown = cards.childElementCount;
  const added = fitting.slice(shown, shown + CARDS_AT_A_TIME).map(card);
  cards.append(...added);
  more.hidden = cards.childElementCount === fitting.length;
  return added[0];
}

function rowsThatFit(chosen) {
  const sought = chosen.search?.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = sought && new RegExp(sought, "i");
  const holds = (id) => pattern.test(text(id));
  const cellFits = cells.map((cell) => Object.keys(cell).every((name) => !chosen[name] || chosen[name] === cell[name]));
  return rows.filter(
    ([cellNumber, behavior, outcome, status, , blocks]) =>
      cellFits[cellNumber] &&
      (!chosen.label || chosen.label === outcome) &&
      (!chosen.status || chosen.status === status) &&
      (!pattern || holds(behavior) || blocks.some(([, id]) => holds(id))),
  );
}

function chosenFilters() {
  return Object.fromEntries(controls.filter(({ value }) => value).map(({ name, value }) => [name, value]));
}

function applyFilters() {
  fitting = rowsThatFit(chosenFilters());
  cards.replaceChildren();
  showMore();
  document.getElementById("shown").textContent = `${fitting.length} of ${rows.length}`;
}

function filtersChanged() {
  history.replaceState(null, "", `${ANCHOR}?${new URLSearchParams(chosenFilters())}`);
  applyFilters();
  if (form.getBoundingClientRect().top <= 0) document.getElementById("rows").scrollIntoView();
}

function followAddress() {
  const chosen = new URLSearchParams(location.hash.slice(ANCHOR.length));
  for (const control of controls) control.value = chosen.get(control.name) ?? "";
  applyFilters();
  if (location.hash.startsWith(ANCHOR)) {
    document.getElementById("rows-title").focus({ preventScroll: true });
    document.getElementById("rows").scrollIntoView();
  }
}

// So that the first search finds the texts ready.
function readAhead(number) {
  if (number === partElements.length) return;
  part(number);
  setTimeout(readAhead, 0, number + 1);
}

let typing;
form.addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  if (target.name === "search") typing = setTimeout(filtersChanged, TYPING_PAUSE_MS);
});
form.addEventListener("change", ({ target }) => target.name === "search" || filtersChanged());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  filtersChanged();
});
more.addEventListener("click", () => {
  const first = showMore();
  first.tabIndex = -1;
  first.focus();
});
window.addEventListener("hashchange", followAddress);
window.addEventListener("pageshow", followAddress);
followAddress();
setTimeout(readAhead, 0, 0);
