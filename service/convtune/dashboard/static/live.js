// Keeps a page current: fetches it again, and replaces each `data-live` region that has changed.

import { drawCharts, dropCharts } from "./charts.js";

const main = document.querySelector("main");
const regionsOf = (page) => [...page.querySelectorAll("[data-live]")];
const served = new Map(regionsOf(document).map((region) => [region.id, region.outerHTML]));
let latest = 0;

/** Shows a message above the page, or hides it. */
export function complain(message) {
  const banner = document.getElementById("trouble");
  banner.textContent = message ?? "";
  banner.hidden = !message;
}

export function enliven(root) {
  for (const place of root.querySelectorAll("[data-origin]")) place.textContent = location.origin;
  drawCharts(root);
}

export async function refresh() {
  const turn = ++latest;
  let response, page;
  try {
    response = await fetch(location.href);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return complain("The service does not answer. What you see may be out of date.");
  }
  if (turn !== latest) return;
  if (response.status === 401) return location.reload();
  if (!response.ok) {
    const cause = page.querySelector("main p")?.textContent ?? `status ${response.status}`;
    return complain(`This page could not be updated: ${cause}.`);
  }
  complain(null);
  const ending = main.dataset.refreshS && !page.querySelector("main").dataset.refreshS;
  if (ending) main.dataset.refreshS = "";
  for (const region of regionsOf(page)) {
    const old = document.getElementById(region.id);
    if (served.get(region.id) === region.outerHTML) continue;
    // Text that is being selected stays, provided that another refresh is to come.
    if (main.dataset.refreshS && isSelectedIn(old)) continue;
    served.set(region.id, region.outerHTML);
    replace(old, region);
  }
}

/** A page that is slow to make is fetched less often, and one that is hidden not at all. */
export async function keepFresh() {
  let tookMs = 0;
  while (main.dataset.refreshS) {
    const pauseMs = Math.max(1000 * main.dataset.refreshS, 4 * tookMs);
    await new Promise((resolve) => setTimeout(resolve, Math.min(pauseMs, 15_000)));
    if (document.hidden) continue;
    const start = performance.now();
    await refresh();
    tookMs = performance.now() - start;
  }
}

function isSelectedIn(region) {
  const selection = getSelection();
  return !selection.isCollapsed && region.contains(selection.anchorNode);
}

/** What the reader opened, ticked or focused stays so. */
function replace(old, region) {
  const controls = (root) => [...root.querySelectorAll("a, button, input, summary")];
  const focused = controls(old).indexOf(document.activeElement);
  const label = document.activeElement.textContent;
  for (const kept of old.querySelectorAll("details[id], input[id]")) {
    const property = kept.matches("details") ? "open" : "checked";
    const twin = region.querySelector(`#${kept.id}`);
    if (twin) twin[property] = kept[property];
  }
  dropCharts(old);
  old.replaceWith(region);
  enliven(region);
  const successor = controls(region)[focused];
  if (successor?.textContent === label) successor.focus({ preventScroll: true });
}
