// A deployment's form offers only its runtime's options, and shows in each what was chosen for it.

const byId = (id) => document.getElementById(id);
const options = [...document.querySelectorAll("#options [name]:not(#clear_env)")];

function offerOptions() {
  const taken = JSON.parse(byId("runtime-options").textContent)[byId("runtime").value];
  for (const input of options) {
    input.disabled = input.closest(".field").hidden = !taken.includes(input.name) && !input.ariaInvalid;
  }
}

function showChosen() {
  const chosen = JSON.parse(byId("chosen-options")?.textContent ?? "{}");
  for (const input of options) {
    const [blank, text] = input.options ? [input.options[0], "text"] : [input, "placeholder"];
    input.dataset.usual ??= blank[text];
    blank[text] = input.name in chosen ? `auto: ${chosen[input.name]}` : input.dataset.usual;
  }
}

// The name and the alias follow the model until the user types a name or an alias.
function suggestNames() {
  const last = byId("model").value.trim().split("/").filter(Boolean).pop() ?? "";
  for (const input of [byId("name"), byId("model_alias")]) {
    if (!input || input.value !== (input.dataset.suggested ?? "")) return;
    input.value = input.dataset.suggested = last.replace(/\.gguf$|:.*/i, "").toLowerCase();
  }
}

byId("runtime").addEventListener("change", offerOptions);
byId("model").addEventListener("input", suggestNames);
byId("check")?.addEventListener("htmx:afterSwap", showChosen);
offerOptions();
