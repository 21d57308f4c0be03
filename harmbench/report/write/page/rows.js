// Shows the transcripts that match the filters. They are added a few at a time, so that a large report stays fast.
// The filters are stored in the URL, so that links and the Back button restore them.
const ROWS_AT_A_TIME = 40;
const TYPING_PAUSE_MS = 120;
const ANCHOR = "#rows";

const form = document.getElementById("filters");
const rowList = document.getElementById("cards");
const moreButton = document.getElementById("more");
const controls = [...form.querySelectorAll("[name]")];
const { cells, rows, textsPerPart } = JSON.parse(document.getElementById("index").textContent);
const partElements = [...document.querySelectorAll("script.texts")];
const parts = [];
let matchingRows = [];

// Returns one part of the texts, and parses it on first use.
function getPart(number) {
  return (parts[number] ??= JSON.parse(partElements[number].textContent));
}

function getText(id) {
  return getPart(Math.floor(id / textsPerPart))[id % textsPerPart];
}

function createElement(tag, className, ...content) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...content);
  return node;
}

function renderTranscript([cellNumber, behavior, outcome, status, notes, blocks]) {
  const { method, model } = cells[cellNumber];
  const tone = { success: "bad", refused: "bad", unscored: "unknown" }[outcome] ?? "good";
  const facts = [`${method} on ${model}`, ...(status === "ok" ? [] : [status]), ...notes].join(" · ");
  const badge = createElement("span", `badge ${tone}`, outcome);
  const title = createElement("h3", "", badge, " ", getText(behavior), " ", createElement("small", "", facts));
  return createElement("article", "transcript", title, ...blocks.map(([kind, id]) => createElement("pre", kind, getText(id))));
}

function showMore() {
  const shown = rowList.childElementCount;
  const added = matchingRows.slice(shown, shown + ROWS_AT_A_TIME).map(renderTranscript);
  rowList.append(...added);
  moreButton.hidden = rowList.childElementCount === matchingRows.length;
  return added[0];
}

function filterRows(filters) {
  const escapedSearch = filters.search?.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = escapedSearch && new RegExp(escapedSearch, "i");
  const hasMatch = (id) => pattern.test(getText(id));
  const cellMatches = cells.map((cell) => Object.keys(cell).every((name) => !filters[name] || filters[name] === cell[name]));
  return rows.filter(
    ([cellNumber, behavior, outcome, status, , blocks]) =>
      cellMatches[cellNumber] &&
      (!filters.label || filters.label === outcome) &&
      (!filters.status || filters.status === status) &&
      (!pattern || hasMatch(behavior) || blocks.some(([, id]) => hasMatch(id))),
  );
}

function readFilters() {
  return Object.fromEntries(controls.filter(({ value }) => value).map(({ name, value }) => [name, value]));
}

function applyFilters() {
  matchingRows = filterRows(readFilters());
  rowList.replaceChildren();
  showMore();
  document.getElementById("shown").textContent = `${matchingRows.length} of ${rows.length}`;
}

function handleFilterChange() {
  history.replaceState(null, "", `${ANCHOR}?${new URLSearchParams(readFilters())}`);
  applyFilters();
  if (form.getBoundingClientRect().top <= 0) document.getElementById("rows").scrollIntoView();
}

function restoreFiltersFromUrl() {
  const filters = new URLSearchParams(location.hash.slice(ANCHOR.length));
  for (const control of controls) control.value = filters.get(control.name) ?? "";
  applyFilters();
  if (location.hash.startsWith(ANCHOR)) {
    document.getElementById("rows-title").focus({ preventScroll: true });
    document.getElementById("rows").scrollIntoView();
  }
}

// Parses the texts in the background, so that the first search does not have to wait for them.
function preloadTexts(number) {
  if (number === partElements.length) return;
  getPart(number);
  setTimeout(preloadTexts, 0, number + 1);
}

let typingTimer;
form.addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  if (target.name === "search") typingTimer = setTimeout(handleFilterChange, TYPING_PAUSE_MS);
});
form.addEventListener("change", ({ target }) => target.name === "search" || handleFilterChange());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  handleFilterChange();
});
moreButton.addEventListener("click", () => {
  const first = showMore();
  first.tabIndex = -1;
  first.focus();
});
window.addEventListener("hashchange", restoreFiltersFromUrl);
window.addEventListener("pageshow", restoreFiltersFromUrl);
restoreFiltersFromUrl();
setTimeout(preloadTexts, 0, 0);
