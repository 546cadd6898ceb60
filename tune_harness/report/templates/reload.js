// The view state is stored in the history entry, which a reload keeps. A final page restores it too.
const tableViewport = document.querySelector("#trials .scroll");
const details = document.querySelector("details");

function saveViewState() {
  const sortedColumn = headings.findIndex((heading) => heading.ariaSort);
  history.replaceState(
    {
      sortedColumn,
      isDescending: headings[sortedColumn]?.ariaSort === "descending",
      isDetailsOpen: details?.open,
      tablePosition: [tableViewport.scrollLeft, tableViewport.scrollTop],
      pagePosition: [scrollX, scrollY],
    },
    "",
  );
}

function restoreViewState(state) {
  headings[state.sortedColumn]?.click();
  if (state.isDescending) headings[state.sortedColumn]?.click();
  if (state.isDetailsOpen && details) details.open = true;
  tableViewport.scrollTo(...state.tablePosition);
  scrollTo(...state.pagePosition);
}

if (history.state) {
  restoreViewState(history.state);
  history.replaceState(null, "");
}

const reloadSeconds = Number(document.documentElement.dataset.reloadSeconds);
if (reloadSeconds) {
  setInterval(() => {
    // A reload would clear the text that the user is selecting.
    if (!getSelection().isCollapsed) return;
    saveViewState();
    location.reload();
  }, 1000 * reloadSeconds);
}
