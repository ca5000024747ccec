// Brings the page to life. Without this, all its tables and charts still read.

function startMap() {
  const data = JSON.parse(byId("map-data").textContent);
  const [details, viewport] = [byId("details"), byId("viewport")];
  const help = [...details.children];
  const map = new PartitionMap(data.boxes, viewport, byId("world"), (box) => {
    details.replaceChildren(...(box ? describe(box, data) : help));
    details.scrollTop = 0;
  });
  map.reset();
  addEventListener("resize", () => map.resize());

  connectSearch(byId("search"), byId("matches"), byId("match-count"), map, data.reasons);
  byId("expand").addEventListener("click", () => map.expandLevel());
  byId("collapse").addEventListener("click", () => map.collapseAll());
  byId("zoom-in").addEventListener("click", () => map.camera.zoom(1.3));
  byId("zoom-out").addEventListener("click", () => map.camera.zoom(1 / 1.3));
  byId("zoom-fit").addEventListener("click", () => map.fit());
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    byId("map").scrollIntoView();
    byId("search").select();
  });
  document.addEventListener("click", (event) => {
    const box = map.boxes[event.target.closest("[data-box]")?.dataset.box];
    if (!box) return;
    event.preventDefault();
    // So that Back returns to the row that was clicked.
    history.pushState(null, "", "#map");
    byId("map").scrollIntoView();
    map.reveal(box);
    map.focus();
  });
}

function makeSortable(heading) {
  const numeric = heading.matches(".number");
  const keyOf = (row) => row.cells[heading.cellIndex][numeric ? "dataset" : "textContent"];
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = numeric ? (one, other) => one.value - other.value : collator.compare;
  const button = element("button", "", heading.textContent);
  heading.replaceChildren(button);
  button.addEventListener("click", () => {
    const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = descending ? "descending" : "ascending";
    const [body] = heading.closest("table").tBodies;
    const rows = [...body.rows].sort((one, other) => (descending ? -1 : 1) * compare(keyOf(one), keyOf(other)));
    for (const row of rows) body.append(row);
  });
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

document.documentElement.classList.add("scripted");
byId("theme").addEventListener("click", switchTheme);
// The focus stays where it is, so that the map's keys go on working.
byId("theme").addEventListener("mousedown", (event) => event.preventDefault());
document.querySelectorAll("table:has(tbody tr + tr) th").forEach(makeSortable);
startMap();
document.querySelector(".without-script").open = false;
