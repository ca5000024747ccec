// Pans and zooms the world inside the viewport, by mouse, touch and call.

class Camera {
  static MARGIN = 20;
  static DRAG_PIXELS = 4;

  constructor(viewport, world) {
    Object.assign(this, { viewport, world, x: 0, y: 0, scale: 1, pointers: new Map(), travel: 0 });
    viewport.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    viewport.addEventListener("pointerdown", (event) => this.#press(event));
    addEventListener("pointermove", (event) => this.#drag(event));
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => this.#release(event));
    // The click that ends a drag selects nothing.
    viewport.addEventListener("click", (event) => this.travel > Camera.DRAG_PIXELS && event.stopPropagation(), true);
  }

  get room() {
    const margins = 2 * Camera.MARGIN;
    return { width: this.viewport.clientWidth - margins, height: this.viewport.clientHeight - margins };
  }

  // Centres an area of the world. If it would be smaller than `least`, its start is shown at that scale.
  frame(area, { least = 0, glide = true } = {}) {
    const { room } = this;
    const scale = clamp(Math.min(room.width / area.width, room.height / area.height), least, 1.1);
    const start = (space, size) => Camera.MARGIN + Math.max(0, (space - size * scale) / 2);
    const [x, y] = [start(room.width, area.width), start(room.height, area.height)];
    this.#move(x - area.x * scale, y - area.y * scale, scale, glide);
  }

  sees(area, room = this.room) {
    const [left, top] = [this.x + area.x * this.scale, this.y + area.y * this.scale];
    const fits = (start, size, space) => start >= 0 && start + size * this.scale <= space + 2 * Camera.MARGIN;
    return fits(left, area.width, room.width) && fits(top, area.height, room.height);
  }

  // Centres an area, unless it is already in sight at a scale of `least` or more.
  show(area, least) {
    const { room } = this;
    if (this.scale >= least && this.sees(area)) return;
    const scale = Math.max(this.scale, least);
    const centred = (start, size, space) => Camera.MARGIN + space / 2 - (start + size / 2) * scale;
    this.#move(centred(area.x, area.width, room.width), centred(area.y, area.height, room.height), scale, true);
  }

  pan(dx, dy, glide = true) {
    this.#move(this.x + dx, this.y + dy, this.scale, glide);
  }

  // Keeps the point under `pointer`, or else the middle, where it is.
  zoom(factor, pointer) {
    const frame = this.viewport.getBoundingClientRect();
    const x = pointer ? pointer.clientX - frame.left : frame.width / 2;
    const y = pointer ? pointer.clientY - frame.top : frame.height / 2;
    const scale = clamp(this.scale * factor, Math.min(this.scale, 0.05), 3);
    const ratio = scale / this.scale;
    this.#move(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale, !pointer);
  }

  #move(x, y, scale, glide) {
    Object.assign(this, { x, y, scale, moved: true });
    this.world.classList.toggle("gliding", glide);
    this.world.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  // A plain wheel goes on scrolling the page. A touchpad's pinch arrives with ctrlKey.
  #wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoom(Math.exp(-clamp(event.deltaY, -25, 25) / 100), event);
  }

  #press(event) {
    if (event.button) return;
    if (!this.pointers.size) this.travel = 0;
    this.pointers.set(event.pointerId, event);
  }

  #drag(event) {
    const before = this.pointers.get(event.pointerId);
    if (!before) return;
    const other = [...this.pointers.values()].find((pointer) => pointer !== before);
    const distance = (from, to) => Math.hypot(to.clientX - from.clientX, to.clientY - from.clientY);
    this.pointers.set(event.pointerId, event);
    this.travel += distance(before, event);
    if (this.travel <= Camera.DRAG_PIXELS) return;
    this.viewport.classList.add("dragging");
    if (other) this.zoom(distance(other, event) / distance(other, before) || 1, other);
    else this.pan(event.clientX - before.clientX, event.clientY - before.clientY, false);
  }

  #release(event) {
    this.pointers.delete(event.pointerId);
    if (!this.pointers.size) this.viewport.classList.remove("dragging");
  }
}
