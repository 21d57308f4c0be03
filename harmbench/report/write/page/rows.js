// Shows the transcripts that match the filters. They are added a few at a time, so that a large report stays fast.
// The filters are stored in the URL, so that links and the Back button restore them.
const ROWS_AT_A_TIME = 40;
const TYPING_PAUSE_MS = 120;
const FADED_EDGE_PX = 24;
const ANCHOR = "#rows";

const form = document.getElementById("filters");
const rowList = document.getElementById("cards");
const moreButton = document.getElementById("more");
const controls = [...form.querySelectorAll("[name]")];
const links = [...document.querySelectorAll(`a[href^="${ANCHOR}"]`)];
const { cells, captions, rows, textsPerPart } = JSON.parse(document.getElementById("index").textContent);
const partElements = [...document.querySelectorAll("script.texts")];
const parts = [];
let matchingRows = [];
let typingTimer;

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

// Returns the line that says where a row comes from.
function formatFacts([cellNumber, , , status, notes]) {
  return [captions[cellNumber], ...(status === "ok" ? [] : [status]), ...notes].join(" · ");
}

function renderTranscript(row) {
  const [, behavior, outcome, , , blocks] = row;
  const tone = { success: "bad", refused: "bad", unscored: "unknown" }[outcome] ?? "good";
  const badge = createElement("span", `badge ${tone}`, outcome);
  const title = createElement("h3", "", badge, " ", getText(behavior), " ", createElement("small", "", formatFacts(row)));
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
  return rows.filter((row) => {
    const [cellNumber, behavior, outcome, status, , blocks] = row;
    if (!cellMatches[cellNumber]) return false;
    if (filters.label && filters.label !== outcome) return false;
    if (filters.status && filters.status !== status) return false;
    if (!pattern) return true;
    return pattern.test(`${outcome} ${getText(behavior)} ${formatFacts(row)}`) || blocks.some(([, id]) => hasMatch(id));
  });
}

function readFilters() {
  return Object.fromEntries(controls.filter(({ value }) => value).map(({ name, value }) => [name, value]));
}

function applyFilters() {
  clearTimeout(typingTimer);
  const filters = readFilters();
  matchingRows = filterRows(filters);
  rowList.replaceChildren();
  showMore();
  document.getElementById("shown").textContent = `${matchingRows.length} of ${rows.length}`;
  document.getElementById("nothing").hidden = matchingRows.length > 0;
  document.getElementById("clear").disabled = Object.keys(filters).length === 0;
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
}

// Shows what the current history entry stands for. If the reader left it by a link, the focus returns to that link.
function showHistoryEntry() {
  restoreFiltersFromUrl();
  if (history.state) {
    links[history.state.followedLink]?.focus();
  } else if (location.hash.startsWith(ANCHOR)) {
    document.getElementById("rows-title").focus({ preventScroll: true });
    document.getElementById("rows").scrollIntoView();
  }
}

// The browser would ignore a link to the current URL, and would not remember which link had the focus.
function followLink(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.replaceState({ followedLink: links.indexOf(event.currentTarget) }, "");
  history.pushState(null, "", event.currentTarget.hash);
  showHistoryEntry();
}

// The browser scrolls to a focused link only if it is wholly out of view, so a part of it could stay hidden.
function revealLink({ currentTarget: link }) {
  const table = link.closest(".scroll");
  if (!table || !link.matches(":focus-visible")) return;
  const { left, right } = link.getBoundingClientRect();
  const namesEnd = table.querySelector("th").getBoundingClientRect().right;
  if (left < namesEnd || right > table.getBoundingClientRect().right - FADED_EDGE_PX) {
    link.parentElement.scrollIntoView({ block: "nearest", inline: "start" });
  }
}

// Parses the texts in the background, so that the first search does not have to wait for them.
function preloadTexts(number) {
  if (number === partElements.length) return;
  getPart(number);
  setTimeout(preloadTexts, 0, number + 1);
}

form.addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  if (target.name === "search") typingTimer = setTimeout(handleFilterChange, TYPING_PAUSE_MS);
});
form.addEventListener("change", ({ target }) => target.name === "search" || handleFilterChange());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  handleFilterChange();
});
form.addEventListener("reset", (event) => {
  // The browser would clear the controls only after this listener has run.
  event.preventDefault();
  for (const control of controls) control.value = "";
  handleFilterChange();
  document.getElementById("rows-title").focus({ preventScroll: true });
});
for (const link of links) {
  link.addEventListener("click", followLink);
  link.addEventListener("focus", revealLink);
}
moreButton.addEventListener("click", () => {
  const first = showMore();
  first.tabIndex = -1;
  first.focus();
});
window.addEventListener("popstate", showHistoryEntry);
window.addEventListener("pageshow", showHistoryEntry);
showHistoryEntry();
setTimeout(preloadTexts, 0, 0);
