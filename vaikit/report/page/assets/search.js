// Finds nodes by the user's layer names, and also by node, operator or subgraph name.

const MOST_MATCHES = 50;

// Each with the name that matched. Whole names come first, led by the node that bears the name itself.
function matchesOf(boxes, query) {
  const wanted = query.trim().toLowerCase();
  if (!wanted) return [];
  const matches = [];
  for (const box of boxes) {
    const searched = box.kind === "node" || box.kind === "subgraph" || (isPort(box) && !box.parent.parent);
    const names = searched ? [...(box.layers ?? []), box.title, box.name, box.op].filter(Boolean) : [];
    const whole = names.find((name) => name.toLowerCase() === wanted);
    const name = whole ?? names.find((name) => name.toLowerCase().includes(wanted));
    const rank = whole ? 1 + (whole === box.name) : 0;
    if (name) matches.push({ box, name: name === box.op ? box.title : name, rank });
  }
  return matches.sort((one, other) => other.rank - one.rank);
}

function connectSearch(input, list, counter, map) {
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

  function optionOf({ box, name }, index) {
    const option = element("li", "", deviceBadge(box.device), element("bdi", "name", name), element("span", "quiet", box.op));
    // Before the input's blur would hide the list.
    option.addEventListener("mousedown", () => choose(index));
    return Object.assign(option, { id: `match-${index}`, role: "option" });
  }

  input.addEventListener("input", () => {
    const all = matchesOf(map.boxes, input.value);
    [matches, active] = [all.slice(0, MOST_MATCHES), 0];
    counter.textContent = input.value.trim() && `${all.length} ${all.length === 1 ? "match" : "matches"}`;
    list.replaceChildren(...matches.map(optionOf));
    map.highlight(all.map((match) => match.box));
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
