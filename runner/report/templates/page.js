function valueOf(cell) {
  const text = cell.dataset.value ?? cell.textContent.trim();
  return text === "" || Number.isNaN(Number(text)) ? text : Number(text);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...body.rows].map((row) => [valueOf(row.cells[heading.cellIndex]), row]);
  rows.sort(([a], [b]) => {
    // Empty cells come last, whichever the direction.
    if (a === "" || b === "") return (a === "") - (b === "");
    if (typeof a === "number" && typeof b === "number") return sign * (a - b);
    return sign * String(a).localeCompare(String(b), undefined, { numeric: true });
  });
  for (const [, row] of rows) body.append(row);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.tabIndex = 0;
  heading.onclick = () => sortBy(heading);
  heading.onkeydown = (event) => event.key === "Enter" && sortBy(heading);
}

function openTarget() {
  document.getElementById(location.hash.slice(1))?.setAttribute("open", "");
}
addEventListener("hashchange", openTarget);
openTarget();
