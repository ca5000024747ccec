// The partition map: nested boxes that open and close. To the keyboard and to screen readers it is a tree.

const OPEN_HEADER = 40;
const OPEN_PADDING = 16;
const NARROW = 500;
// The least scales at which the map shows what was asked for by name, what was opened, and the whole model.
const READABLE = 0.9;
const LEGIBLE = 0.85;
const OVERVIEW = 0.6;

const PRESSING = new Set(["Enter", " "]);

const isPort = (box) => box.kind === "input" || box.kind === "output";

class PartitionMap {
  constructor(boxes, viewport, world, onSelect) {
    boxes.forEach((box, id) => Object.assign(box, { id, children: (box.children ?? []).map((child) => boxes[child]) }));
    for (const box of boxes) for (const child of box.children) child.parent = box;
    Object.assign(this, { boxes, root: boxes[0], world, onSelect, selected: null, matched: new Set() });
    this.camera = new Camera(viewport, world);
    this.root.open = true;
    viewport.addEventListener("click", (event) => this.#click(event));
    // A drag or a button takes the focus off the boxes, so the keys are heard on the whole card.
    viewport.closest(".map").addEventListener("keydown", (event) => this.#key(event));
    world.addEventListener("focusin", (event) => {
      if (event.target.matches(":focus-visible")) this.#choose(this.#boxAt(event));
    });
  }

  // Lays everything out anew, to suit the viewport.
  reset() {
    for (const box of this.boxes) box.layout = null;
    this.#draw();
    this.#frame(this.root, OVERVIEW, false);
    this.room = this.camera.room;
    this.camera.moved = false;
  }

  // Once the reader has chosen a view, its middle, its scale and the selected box stay as they were.
  resize() {
    const [before, { room }] = [this.room, this.camera];
    if (!this.camera.moved && !this.selected) return before.width === room.width || this.reset();
    const wasInSight = this.visible.includes(this.selected) && this.camera.sees(this.#head(this.selected), before);
    this.camera.pan((room.width - before.width) / 2, (room.height - before.height) / 2, false);
    if (wasInSight) this.camera.show(this.#head(this.selected), 0);
    this.room = room;
  }

  fit() {
    this.camera.frame(this.#area(this.root));
  }

  expandLevel() {
    this.#setOpen(this.visible.filter((box) => box.children.length), true);
    this.#frame(this.root, LEGIBLE);
  }

  collapseAll() {
    this.select(null);
    this.#setOpen(this.boxes.slice(1), false);
    this.#frame(this.root, OVERVIEW);
  }

  toggle(box) {
    if (!box.children.length) return;
    this.#setOpen([box], !box.open);
    this.select(box);
    const shown = box.open ? box : box.parent;
    this.#frame(shown, shown === this.root ? OVERVIEW : LEGIBLE);
    if (!box.open) this.camera.show(this.#area(box), 0);
  }

  // Opens whatever hides a box, and selects it.
  reveal(box) {
    this.#setOpen(ancestors(box), true);
    this.#choose(box, READABLE);
  }

  select(box) {
    this.selected = box;
    this.#mark();
    this.onSelect(box);
  }

  focus() {
    this.#tabStop().element.focus({ preventScroll: true });
  }

  highlight(boxes) {
    this.matched = new Set(boxes.flatMap((box) => [box, ...ancestors(box)]));
    this.#mark();
  }

  #frame(box, leastScale, glide = true) {
    const [area, { room }] = [this.#area(box), this.camera];
    const least = room.width < NARROW ? clamp(room.width / area.width, leastScale, READABLE) : leastScale;
    this.camera.frame(area, { least, glide });
  }

  #choose(box, leastScale = OVERVIEW) {
    this.select(box);
    this.camera.show(this.#head(box), leastScale);
  }

  // An open box may be larger than the viewport, so its title stands for it.
  #head(box) {
    const area = this.#area(box);
    return box.open ? { ...area, width: 220, height: OPEN_HEADER } : area;
  }

  #setOpen(boxes, open) {
    const changed = boxes.filter((box) => Boolean(box.open) !== open);
    for (const box of changed) {
      box.open = open;
      for (const outer of ancestors(box)) outer.layout = null;
    }
    if (changed.length) this.#draw();
  }

  // On a phone, one column that is panned downwards reads better than several tiny ones.
  #layout(box) {
    const { room } = this.camera;
    box.layout ??= layOut(
      box.children.map((child) => ({ id: child.id, ...this.#size(child) })),
      (box.links ?? []).map((link) => ({ ...link, labelWidth: link.label && 16 + 6.3 * link.label.length })),
      room.width < NARROW ? { ...room, height: Infinity } : room,
    );
    return box.layout;
  }

  #size(box) {
    const closed = closedSize(box);
    if (!box.open) return closed;
    const { width, height } = this.#layout(box);
    return { width: Math.max(width + 2 * OPEN_PADDING, closed.width), height: height + OPEN_HEADER + OPEN_PADDING };
  }

  // Where a box is in the world.
  #area(box) {
    if (box === this.root) return { x: 0, y: 0, width: box.layout.width, height: box.layout.height };
    const place = box.parent.layout.places.get(box.id);
    const [outer, inset] = [this.#area(box.parent), this.#inset(box.parent)];
    return { ...place, x: outer.x + inset.x + place.x, y: outer.y + inset.y + place.y };
  }

  #inset(box) {
    return box === this.root ? { x: 0, y: 0 } : { x: (this.#size(box).width - box.layout.width) / 2, y: OPEN_HEADER };
  }

  #draw() {
    const hadFocus = this.world.contains(document.activeElement);
    this.visible = [];
    this.wires = [];
    this.world.replaceChildren(this.#inside(this.root));
    this.#mark();
    if (hadFocus) this.focus();
  }

  #inside(box) {
    const { places, routes } = this.#layout(box);
    const wires = shape("svg", { class: "wires", "aria-hidden": true });
    const inside = placed(element("div", "inside", wires), this.#inset(box));
    inside.role = box === this.root ? "none" : "group";
    routes.forEach(({ path, end, label }, index) => {
      const link = box.links[index];
      const arrow = shape("path", { class: "arrow", d: `M${end.x} ${end.y}l-4 -7h8z` });
      const wire = wires.appendChild(shape("g", {}, shape("path", { class: "wire", d: path }), arrow));
      this.wires.push({ link, wire });
      if (!label) return;
      const text = placed(element("span", "wire-label", link.label), label);
      inside.append(Object.assign(text, { title: link.names, ariaHidden: true }));
    });
    for (const child of box.children) {
      this.visible.push(child);
      child.element = inside.appendChild(placed(boxElement(child), places.get(child.id)));
      if (child.open) child.element.append(this.#inside(child));
    }
    return inside;
  }

  #tabStop() {
    return this.visible.includes(this.selected) ? this.selected : this.visible[0];
  }

  #mark() {
    const tabStop = this.#tabStop();
    for (const box of this.visible) {
      box.element.ariaSelected = box === this.selected;
      box.element.tabIndex = box === tabStop ? 0 : -1;
      box.element.classList.toggle("matched", this.matched.has(box));
    }
    const id = this.selected?.id;
    for (const { link, wire } of this.wires) wire.classList.toggle("lit", link.from === id || link.to === id);
  }

  #boxAt(event) {
    return this.boxes[event.target.closest(".box")?.dataset.id];
  }

  #click(event) {
    const [box, onToggle] = [this.#boxAt(event), event.target.matches(".toggle")];
    if (event.detail > 1 && this.justToggled) return;
    this.justToggled = Boolean(box) && (onToggle || event.detail === 2);
    this.select(box ?? null);
    if (this.justToggled) this.toggle(box);
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    // The search box, the panel and a button's own two keys keep their meanings.
    if (event.target.closest("input, #details") || (event.target.matches("button") && PRESSING.has(event.key))) return;
    const current = this.#boxAt(event) ?? (this.visible.includes(this.selected) ? this.selected : null);
    const box = current ?? this.visible[0];
    const go = (target) => {
      if (!target || target === this.root) return;
      this.#choose(target);
      this.focus();
    };
    const step = (offset) => go(current ? this.visible[this.visible.indexOf(box) + offset] : box);
    const panning = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] }[event.key];
    const action = {
      ArrowDown: () => step(1),
      ArrowUp: () => step(-1),
      ArrowRight: () => (box.open ? step(1) : this.toggle(box)),
      ArrowLeft: () => (box.open ? this.toggle(box) : go(box.parent)),
      Home: () => go(this.visible[0]),
      End: () => go(this.visible.at(-1)),
      Enter: () => this.toggle(box),
      " ": () => this.toggle(box),
      Escape: () => this.select(null),
      "+": () => this.camera.zoom(1.3),
      "=": () => this.camera.zoom(1.3),
      "-": () => this.camera.zoom(1 / 1.3),
      0: () => this.fit(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    if (event.shiftKey && panning) this.camera.pan(...panning);
    else action();
  }
}

const ancestors = (box) => (box.parent ? [box.parent, ...ancestors(box.parent)] : []);

function closedSize(box) {
  const lines = box.lines ?? [];
  if (box.kind === "subgraph" || box.kind === "fold") return { width: 252, height: box.devices ? 84 : 72 };
  const title = 7.4 * (box.label ?? box.title ?? "").length + (box.children.length ? 24 : 0);
  const width = clamp(Math.max(title, ...lines.map((line) => 6.5 * line.length)) + 28, 96, 320);
  return isPort(box) ? { width, height: 36 } : { width: Math.max(width, 140), height: 46 };
}

function boxElement(box) {
  const expands = box.children.length > 0;
  const large = box.kind === "subgraph" || box.kind === "fold";
  const head = element(
    "div",
    "head",
    large && deviceBadge(box.device),
    element("bdi", "title", box.label ?? box.title),
    box.aside && element("span", "aside", box.aside),
    expands && element("span", "toggle"),
  );
  const lines = (box.lines ?? []).map((line) => element("div", "line", line));
  const beads = box.devices && element("div", "beads", ...box.devices.map((device) => element("span", device.toLowerCase())));
  const face = Object.assign(element("div", "face", head, ...lines, beads), { title: box.title ?? "" });
  const kind = isPort(box) ? "port" : `${box.kind === "fold" ? "folded" : box.kind} ${box.device?.toLowerCase() ?? ""}`;
  const made = element("div", `box ${kind}`, face);
  made.dataset.id = box.id;
  made.role = "treeitem";
  made.ariaLabel = [isPort(box) ? box.kind : box.device, box.title, ...(box.lines ?? [])].filter(Boolean).join(", ");
  if (expands) made.ariaExpanded = Boolean(box.open);
  return made;
}
