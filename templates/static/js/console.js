// What every page of the console does: copy buttons, forms, and htmx calls that fail.

const RESEND_AFTER_MS = 2000;

document.querySelector('[aria-current="page"]')?.scrollIntoView({ block: "nearest", inline: "center" });

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from a page served over plain HTTP.
    getSelection().selectAllChildren(code);
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// A double click sends one request. The server would act only once anyway, so a form that gets no
// answer may be sent again after a moment.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented) return;
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  setTimeout(() => (form.ariaBusy = null), RESEND_AFTER_MS);
});

// A form that comes back with an error holds its secrets encrypted, so typing must replace them.
document.addEventListener("focusin", ({ target }) => {
  if (target.type === "password" && target.value && target.value === target.defaultValue) target.select();
});

// A switch shows what is stored, so one that could not be saved flips back.
document.addEventListener("htmx:afterRequest", ({ detail }) => {
  const toggle = detail.elt.matches(".switch") && detail.elt.querySelector('[role="switch"]');
  if (!toggle) return;
  if (detail.successful) {
    toggle.defaultChecked = detail.requestConfig.formData.has(toggle.name);
    return;
  }
  toggle.checked = toggle.defaultChecked;
  const notice = document.createElement("p");
  notice.className = "notice error grow";
  notice.textContent = "That was not saved. Reload the page, and try again.";
  detail.target.replaceChildren(notice);
});
