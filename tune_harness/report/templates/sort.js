const body = document.querySelector("tbody");
const headings = [...document.querySelectorAll("th")];
const words = new Intl.Collator("en", { numeric: true });

function compare(first, second) {
  const difference = Number(first.replace(/%$/, "")) - Number(second.replace(/%$/, ""));
  return Number.isNaN(difference) ? words.compare(first, second) : difference;
}

headings.forEach((heading, column) =>
  heading.addEventListener("click", () => {
    const direction = heading.ariaSort === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.ariaSort = direction > 0 ? "ascending" : "descending";
    const rows = [...body.rows].map((row) => ({ row, text: row.cells[column].textContent.trim() }));
    // Empty cells go last in both directions.
    rows.sort((a, b) => !a.text - !b.text || direction * compare(a.text, b.text));
    body.replaceChildren();
    rows.forEach(({ row }) => body.append(row));
  }),
);
