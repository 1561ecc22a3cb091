// Says when a page that updates itself no longer can, and withdraws the states that it shows.
// It covers every page with a part that polls (`hx-trigger="every …"`) or is marked `data-live`.

const LOGIN_PATH = "/login/";
const POLLS = '[hx-trigger^="every"]';
const CHECK_EVERY_MS = 2000;
const CHECK_TIMEOUT_MS = 6000;
const POLL_TIMEOUT_MS = 20000;

// The first of these that holds is the one shown.
const NOTICES = {
  login: "Your login has ended, so this page is out of date. Send the form to sign in again: what you typed is kept.",
  gone: "This no longer exists. It was deleted after the page was opened.",
  server: "Connection lost: the server does not answer, so this page is out of date. Retrying…",
  redis: "The server cannot reach Redis, so it does not know the state of the fleet. Retrying…",
  update: "This page could not be updated, so it is out of date. Retrying…",
};

const notice = document.getElementById("stale");
const problems = new Map(); // by what found each: a polled part, a socket, or the check below
const withdrawn = new WeakMap(); // each state's class and text from before it became Unknown
let isEditing = false;

/** Records what `source` last found: a key of NOTICES, or null if all is well. */
export function report(source, problem) {
  problems.set(source, problem);
  for (const each of problems.keys()) if (each.isConnected === false) problems.delete(each);
  const worst = Object.keys(NOTICES).find((name) => [...problems.values()].includes(name));
  const text = NOTICES[worst] ?? "";
  if (notice.textContent !== text) notice.textContent = text; // a screen reader repeats each write
  Object.assign(notice, { hidden: !worst, role: worst ? "alert" : null });
  if (worst) withdrawStates();
  else restoreStates();
}

/** Reloading leads to the login page, but would lose what has been typed into a form. */
function signedOut() {
  if (isEditing) report("check", "login");
  else location.reload();
}

function withdrawStates() {
  for (const state of document.querySelectorAll("main .state:not(.unknown, .checking, .reconnecting)")) {
    withdrawn.set(state, { className: state.className, textContent: state.textContent });
    Object.assign(state, { className: "state unknown", textContent: "Unknown" });
  }
}

function restoreStates() {
  for (const state of document.querySelectorAll("main .state.unknown")) Object.assign(state, withdrawn.get(state));
}

/** A poll may be a minute apart, and a socket does not notice a server that has gone silent. */
async function checkServer() {
  if (document.querySelector(`${POLLS}, [data-live]`)) {
    try {
      const reply = await fetch(notice.dataset.check, { signal: AbortSignal.timeout(CHECK_TIMEOUT_MS) });
      if (reply.redirected) signedOut();
      else report("check", (await reply.json()).redis ? null : "redis");
    } catch {
      report("check", "server");
    }
  }
  setTimeout(checkServer, CHECK_EVERY_MS);
}

document.addEventListener("input", ({ target }) => {
  isEditing ||= target.matches("form:has(footer):has([name=opened_with]) *");
});

document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (new URL(detail.xhr.responseURL).pathname !== LOGIN_PATH) return;
  Object.assign(detail, { shouldSwap: false, isError: true });
  signedOut();
});

document.addEventListener("htmx:configRequest", ({ detail }) => {
  if (detail.elt.matches(POLLS)) detail.timeout = POLL_TIMEOUT_MS;
});

document.addEventListener("htmx:afterRequest", ({ detail: { elt, xhr, successful } }) => {
  if (elt.matches(POLLS)) report(elt, successful ? null : xhr.status === 404 ? "gone" : "update");
});

setTimeout(checkServer, CHECK_EVERY_MS / 4);
