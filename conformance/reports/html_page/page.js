"use strict";

const filters = document.getElementById("filters");
const [text, outcome, level] = ["text", "outcome", "level"].map((id) => document.getElementById(id));
const cases = [...document.querySelectorAll(".case")].map((element) => {
  const rule = element.closest(".rule");
  const parts = [element.dataset.id, rule.firstElementChild.textContent, element.textContent];
  return { element, level: rule.dataset.level, text: parts.join(" ").toLowerCase() };
});

function hasChosenOutcome(element) {
  const own = element.dataset.outcome;
  return outcome.value === "not-pass" ? own !== "pass" : ["", own].includes(outcome.value);
}

function applyFilters() {
  const words = text.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const entry of cases) {
    entry.element.hidden = !(
      hasChosenOutcome(entry.element) &&
      ["", entry.level].includes(level.value) &&
      words.every((word) => entry.text.includes(word))
    );
  }
  for (const holder of document.querySelectorAll(".rule, .group")) {
    holder.hidden = !holder.querySelector(".case:not([hidden])");
  }
  for (const rule of document.querySelectorAll(".rule")) {
    rule.open = Boolean(words.length || outcome.value);
  }
  const shown = cases.filter((entry) => !entry.element.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${cases.length} cases`;
}

// A link must arrive even if its target is folded away or filtered out.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    text.value = outcome.value = level.value = "";
    applyFilters();
  }
  for (let node = target; node; node = node.parentElement) {
    if (node instanceof HTMLDetailsElement) node.open = true;
  }
  target.scrollIntoView();
  target.querySelector("summary")?.focus({ preventScroll: true });
}

if (filters) {
  filters.hidden = false;
  filters.addEventListener("input", applyFilters);
  for (const choice of [outcome, level]) choice.addEventListener("change", applyFilters);
  // A second click on the same link changes no hash.
  document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
  window.addEventListener("hashchange", () => reveal(location.hash));
  applyFilters();
  reveal(location.hash);
}
