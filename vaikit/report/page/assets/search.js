// Finds nodes by the user's layer names, by node, operator or subgraph name, and by why they are on the CPU.

// Whole names come first. Among equals a loop leads, then the node that takes the most time, then the name's own node.
function matchesOf(boxes, reasons, query) {
  const wanted = query.trim().toLowerCase();
  if (!wanted) return [];
  const matches = [];
  for (const box of boxes) {
    const searched = box.kind === "node" || box.kind === "subgraph" || (isPort(box) && !box.parent.parent);
    if (!searched) continue;
    const causes = box.kind === "node" ? (box.reasons ?? []).map((number) => reasons[number][0]) : [];
    const names = [box.title, ...(box.layers ?? []), box.name, box.op, ...causes].filter(Boolean);
    const whole = names.find((name) => name.toLowerCase() === wanted);
    const found = whole ?? names.find((name) => name.toLowerCase().includes(wanted));
    if (!found) continue;
    const isName = found !== box.op && !causes.includes(found);
    const rank = [Boolean(whole), box.kind === "node" && box.children.length > 0, box.ms ?? 0, whole === box.name];
    const name = isName && found !== box.title ? found : (box.label ?? box.title);
    matches.push({ box, name, aside: isName ? box.op : found, rank });
  }
  const firstDifference = (one, other) => other.rank.map((key, index) => key - one.rank[index]).find(Boolean) ?? 0;
  return matches.sort(firstDifference);
}

function connectSearch(input, list, counter, map, reasons) {
  let matches = [];
  let active = 0;

  function showList(open) {
    list.hidden = !open || !matches.length;
    input.ariaExpanded = !list.hidden;
    if (list.hidden) return input.removeAttribute("aria-activedescendant");
    [...list.children].forEach((option, index) => (option.ariaSelected = index === active));
    input.setAttribute("aria-activedescendant", list.children[active].id);
    list.scrollTop = list.children[active].offsetTop - list.clientHeight / 2;
  }

  function choose(index) {
    active = index;
    showList(false);
    input.closest(".map").scrollIntoView({ block: "nearest" });
    map.reveal(matches[index].box);
  }

  function optionOf({ box, name, aside }, index) {
    const option = element("li", "", deviceBadge(box.device), element("bdi", "name", name), element("span", "quiet", aside));
    // Before the input's blur would hide the list.
    option.addEventListener("mousedown", () => choose(index));
    return Object.assign(option, { id: `match-${index}`, role: "option" });
  }

  input.addEventListener("input", () => {
    [matches, active] = [matchesOf(map.boxes, reasons, input.value), 0];
    counter.textContent = input.value.trim() && `${matches.length} ${matches.length === 1 ? "match" : "matches"}`;
    list.replaceChildren(...matches.map(optionOf));
    map.highlight(matches.map((match) => match.box));
    showList(true);
  });
  input.addEventListener("focus", () => showList(true));
  input.addEventListener("blur", () => showList(false));
  input.addEventListener("keydown", (event) => {
    if (!matches.length || event.isComposing) return;
    const after = (offset) => (active + offset + matches.length) % matches.length;
    if (event.key === "Enter") {
      choose(list.hidden ? after(event.shiftKey ? -1 : 1) : active);
    } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      event.preventDefault();
      active = after(event.key === "ArrowDown" ? 1 : -1);
      showList(true);
    }
  });
}
