// Buttons, dialogs and filters. What they do is declared in their `data-` attributes.

import { complain, refresh } from "./live.js";

const TYPING_PAUSE_MS = 200;

/** Calls the API. A failure is thrown as the service's error document. */
export async function call(method, url, body) {
  const response = await fetch(url, { method, body }).catch(() => {
    throw { detail: "The service does not answer." };
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  throw answer ?? { detail: `The service answered with status ${response.status}.` };
}

/** The fields of a form or fieldset that are not empty. */
export function valuesOf(container) {
  const given = [...container.elements].filter((field) => field.name && field.value.trim());
  return Object.fromEntries(given.map((field) => [field.name, field.value]));
}

export function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest(selector);
    if (!element) return;
    if (type === "submit") event.preventDefault();
    handle(element);
  });
}

on("click", "[data-call]", async (button) => {
  button.disabled = true;
  try {
    const answer = await call(...button.dataset.call.split(" "), button.dataset.body);
    if (button.dataset.then) location.assign(button.dataset.then + answer.id);
    else await refresh();
  } catch (error) {
    complain(error.detail);
  }
  button.disabled = false;
});

on("click", "[data-dialog]", (button) => {
  const dialog = document.getElementById(button.dataset.dialog);
  dialog.querySelector("form").reset();
  dialog.querySelector(".error").textContent = "";
  for (const place of dialog.querySelectorAll("[data-fill]")) {
    place[place.matches("code") ? "textContent" : "value"] = button.dataset[place.dataset.fill];
    if (place.matches("option")) place.textContent = place.dataset.label + place.value;
  }
  // To the service a name without parameters means the whole family.
  for (const select of dialog.querySelectorAll("[data-renames]")) {
    select.options[0].disabled = button.dataset.algorithm === button.dataset.family;
    select.selectedIndex = select.options[0].disabled ? 1 : 0;
  }
  dialog.showModal();
});

on("click", "[data-close]", (button) => button.closest("dialog").close());

on("submit", "[data-post]", async (form) => {
  for (const select of form.querySelectorAll("[data-renames]")) {
    select.name = select.selectedOptions[0].dataset.fill;
  }
  try {
    await call("POST", form.dataset.post, JSON.stringify(valuesOf(form)));
    form.closest("dialog").close();
    await refresh();
  } catch (error) {
    form.querySelector(".error").textContent = error.detail;
  }
});

on("click", "[data-copy]", (button) => {
  // navigator.clipboard is absent over plain HTTP, which is how many clusters serve this page.
  getSelection().selectAllChildren(button.closest("figure").querySelector("pre"));
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

let typing;

function filter(form) {
  const url = new URL(location.href);
  for (const name of ["after", ...new FormData(form).keys()]) url.searchParams.delete(name);
  for (const [name, value] of Object.entries(valuesOf(form))) url.searchParams.set(name, value);
  history.replaceState(null, "", url);
  clearTimeout(typing);
  typing = setTimeout(refresh, document.activeElement.matches("input") ? TYPING_PAUSE_MS : 0);
}

on("input", "[data-filter]", filter);
on("submit", "[data-filter]", filter);
