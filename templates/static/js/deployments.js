// A deployment's form offers only its runtime's options, and its log holds still while selected.

const runtime = document.getElementById("runtime");

function offerOptions() {
  const taken = JSON.parse(document.getElementById("runtime-options").textContent)[runtime.value];
  for (const input of document.querySelectorAll("#options [name]")) {
    input.disabled = input.closest(".field").hidden = !taken.includes(input.name) && !input.ariaInvalid;
  }
}

if (runtime) {
  runtime.addEventListener("change", offerOptions);
  offerOptions();
}

document.addEventListener("htmx:oobBeforeSwap", ({ detail }) => {
  const selection = getSelection();
  if (!selection.isCollapsed && detail.target.contains(selection.anchorNode)) detail.shouldSwap = false;
});
