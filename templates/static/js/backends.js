// Choosing a model that Test connection found fills in the form.

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-offered]");
  if (!button) return;
  const { model_alias, upstream_model } = button.form.elements;
  upstream_model.value = button.dataset.offered;
  model_alias.value ||= button.dataset.offered.split("/").filter(Boolean).at(-1);
  model_alias.focus();
});
