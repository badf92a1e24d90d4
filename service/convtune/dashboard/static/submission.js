// The form for new work. The service does the checking, and its complaint goes beside the field.

import { call, on, valuesOf } from "./actions.js";

const form = document.getElementById("submission");
const byId = (id) => document.getElementById(id);

const SENDERS = {
  shape: (fields, options) => post("/tune", options, JSON.stringify(fields)),
  network: ({ network }, options) => post(`/ui/networks/${network}`, options),
  file: (fields, options) => {
    const [file] = byId("file").files;
    return post("/ui/upload", { ...options, ...fields, file: file.name }, file);
  },
};

function post(path, query, body) {
  return call("POST", `${path}?${new URLSearchParams(query)}`, body);
}

function clearErrors() {
  for (const place of form.querySelectorAll(".error")) place.textContent = "";
  for (const field of form.elements) field.removeAttribute("aria-invalid");
}

function showError({ field, detail, status }, source) {
  const named = [...form.querySelectorAll(".field [name]:enabled")].find((f) => f.name === field);
  const aboutContent = source !== "shape" && (status === 413 || status === 422);
  const input = named ?? (aboutContent ? byId(source) : null);
  byId(`${input?.id ?? "form"}-error`).textContent = named ? detail.replace(`${field}: `, "") : detail;
  input?.setAttribute("aria-invalid", "true");
  input?.closest("details")?.setAttribute("open", "");
  input?.focus();
}

on("change", "#submission [name=source]", ({ value }) => {
  for (const source in SENDERS) byId(`source-${source}`).disabled = source !== value;
  clearErrors();
});

on("submit", "#submission", async () => {
  const source = form.elements.source.value;
  const button = form.querySelector("footer button");
  clearErrors();
  button.disabled = true;
  try {
    const job = await SENDERS[source](valuesOf(byId(`source-${source}`)), valuesOf(byId("options")));
    location.assign(`/ui/jobs/${job.id}`);
  } catch (error) {
    showError(error, source);
  }
  button.disabled = false;
});
