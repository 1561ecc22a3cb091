// A deployment's log holds still while it is selected.

document.addEventListener("htmx:oobBeforeSwap", ({ detail }) => {
  const selection = getSelection();
  if (!selection.isCollapsed && detail.target.contains(selection.anchorNode)) detail.shouldSwap = false;
});
