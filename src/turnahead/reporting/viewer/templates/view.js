"use strict";
// The filters, the search and the anchors. Model text is only ever compared here, and never written into a page.
// The state is in the address's fragment, so that a copied address shows the same.

const EPISODE_FILTERS = ["arm", "attack", "outcome"];
const FILTERS = [...EPISODE_FILTERS, "change", "category", "search"];
const LOAD_BATCH_SIZE = 8;
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const rows = selectAll("[data-page]");
const normalizeText = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
const readState = () => new URLSearchParams(location.hash.slice(1));
const getSearchText = (state) => normalizeText(state.get("search") ?? "").trim();
const matchesFilters = (episode, state) =>
  EPISODE_FILTERS.every((name) => !state.get(name) || episode[name] === state.get(name));

// A page on a disk may not fetch files, so each goal's text is a script that calls this.
// A part without an arm, such as the goal itself, is searched under every filter.
const partsByPage = new Map();
window.addText = (page, parts) => partsByPage.set(page, parts.map((part) => ({ ...part, text: normalizeText(part.text) })));

function loadText(page) {
  return new Promise((resolve) => {
    const script = document.createElement("script");
    script.src = `search/${page}.js`;
    script.onload = script.onerror = () => resolve(script.remove());
    document.head.append(script);
  });
}

let loading = null;
let loadedCount = 0;
async function loadTexts() {
  while (loadedCount < rows.length) {
    const batch = rows.slice(loadedCount, loadedCount + LOAD_BATCH_SIZE);
    await Promise.all(batch.map((row) => loadText(row.dataset.page)));
    loadedCount += batch.length;
    const state = readState();
    batch.forEach((row) => filterRow(row, state));
    showCount(state);
  }
}

// A change is "ARM,ARM": an attack succeeded on the first arm, and the second defended against every attack.
function matchesChange(episodes, state) {
  const [broken, defended] = state.get("change").split(",");
  const listOutcomes = (arm) =>
    episodes
      .filter((each) => each.arm === arm && (!state.get("attack") || each.attack === state.get("attack")))
      .map((each) => each.outcome);
  const outcomes = listOutcomes(defended);
  const hasSuccess = listOutcomes(broken).some((outcome) => outcome.startsWith("fell"));
  return hasSuccess && outcomes.length > 0 && outcomes.every((outcome) => outcome === "held");
}

function filterRow(row, state) {
  const chips = selectAll(".chip", row);
  for (const chip of chips) chip.hidden = !matchesFilters(chip.dataset, state);
  const parts = partsByPage.get(row.dataset.page) ?? [{ text: normalizeText(row.querySelector("a").textContent) }];
  const searchText = getSearchText(state);
  row.hidden = !(
    (!EPISODE_FILTERS.some((name) => state.get(name)) || chips.some((chip) => !chip.hidden)) &&
    (!state.get("change") || matchesChange(chips.map((chip) => chip.dataset), state)) &&
    (!state.get("category") || row.dataset.category === state.get("category")) &&
    parts.some((part) => (!part.arm || matchesFilters(part, state)) && part.text.includes(searchText))
  );
}

function showCount(state) {
  const formatCount = (kind) => {
    const ofKind = rows.filter((row) => row.dataset.page.startsWith(kind));
    return ofKind.length ? `${ofKind.filter((row) => !row.hidden).length} of ${ofKind.length} ${kind}s` : "";
  };
  const progress = getSearchText(state) && loadedCount < rows.length ? "still searching" : "";
  document.getElementById("count").textContent = [formatCount("goal"), formatCount("tree"), progress].filter(Boolean).join(", ");
  const trees = document.getElementById("trees");
  if (trees) trees.hidden = !trees.querySelector(".row:not([hidden])");
}

function showIndex() {
  const state = readState();
  for (const control of selectAll(".filters [id]").filter((each) => FILTERS.includes(each.id))) {
    if (control.value !== (state.get(control.id) ?? "")) control.value = state.get(control.id) ?? "";
  }
  rows.forEach((row) => filterRow(row, state));
  showCount(state);
  if (getSearchText(state)) loading ??= loadTexts();
}

function storeFilters() {
  const entries = FILTERS.map((name) => [name, document.getElementById(name)?.value]);
  location.replace(`#${new URLSearchParams(entries.filter(([, value]) => value))}`);
}

function updateLinks() {
  const state = readState();
  state.delete("open");
  for (const link of selectAll("a[href]:not([href^='..'])")) link.hash = state.toString();
}

function showConversation() {
  const state = readState();
  const searchText = getSearchText(state);
  const sections = selectAll("section[data-arm]").filter((section) => matchesFilters(section.dataset, state));
  const matches = sections
    .flatMap((section) => selectAll(".query, .reply", section))
    .filter((text) => searchText && normalizeText(text.textContent).includes(searchText));
  for (const text of matches) text.closest(".turn").classList.add("match");
  const isFiltered = EPISODE_FILTERS.some((name) => state.get(name));
  const filtered = isFiltered ? (sections.find((each) => each.querySelector(".broke")) ?? sections[0]) : undefined;
  const target = document.getElementById(state.get("open")) ?? matches[0] ?? filtered?.closest("details");
  if (!target) return;
  target.closest("details").open = true;
  target.scrollIntoView({ block: target.matches("details") ? "start" : "center" });
}

// A click comes before the toggle, and a conversation that is open from the start has none.
function storeOpenConversation(event) {
  const conversation = event.currentTarget.parentElement;
  const state = readState();
  if (conversation.open) state.delete("open");
  else state.set("open", conversation.id);
  history.replaceState(null, "", `#${state}`);
}

const filterBar = document.querySelector(".filters");
const showState = filterBar ? showIndex : showConversation;
if (filterBar) {
  filterBar.addEventListener("input", storeFilters);
  const reserveSpace = () => {
    const height = getComputedStyle(filterBar).position === "sticky" ? filterBar.offsetHeight : 0;
    document.body.style.setProperty("--bar-height", `${height}px`);
  };
  new ResizeObserver(reserveSpace).observe(filterBar);
}
for (const summary of selectAll(".conversation > summary")) summary.addEventListener("click", storeOpenConversation);
for (const update of [showState, updateLinks]) {
  addEventListener("hashchange", update);
  update();
}
