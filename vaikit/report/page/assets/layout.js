// Lays out the children of one box. Dagre ranks them downwards, and a tall result is wrapped into columns like text.

const LABEL_HEIGHT = 18;
const ARROW = 6;
const LANE = 7;
const GUTTER = 18;

// sizes: [{id, width, height}], links: [{from, to, labelWidth}], room: the {width, height} to suit.
// Returns {width, height, places: Map of id to rectangle, routes: [{path, end, label}] in the order of the links}.
function layOut(sizes, links, room) {
  const { places, routes, rows } = ranked(sizes, links);
  const columns = bestColumns(rows, room);
  const columnOf = (row) => columns.find((column) => row.index <= column.last);
  for (const place of places.values()) {
    place.x += columnOf(place.row).dx;
    place.y += columnOf(place.row).dy;
  }
  // From right to left, the wires that leave a column take its lanes from the inside out, so that they do not cross.
  for (const column of columns) {
    const leaving = routes.flatMap(({ stops }) => stops.slice(0, -1).filter(({ row }) => row.index === column.last));
    leaving.sort((one, other) => other.x - one.x).forEach((stop, lane) => (stop.lane = lane));
  }
  return { ...extentOf(columns), places, routes: routes.map((route) => drawn(route, columnOf)) };
}

// A row is a rank of boxes, or the rank of labels between two such. A route has one stop in each row that it meets.
function ranked(sizes, links) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 22, edgesep: 14, ranksep: 34 });
  for (const { id, width, height } of sizes) graph.setNode(id, { width, height });
  for (const { from, to, labelWidth } of links) {
    graph.setEdge(from, to, labelWidth ? { width: labelWidth, height: LABEL_HEIGHT, labelpos: "c" } : {});
  }
  dagre.layout(graph);

  const rowAt = new Map();
  function occupy({ x, y }, width, height) {
    const key = Math.round(y);
    if (!rowAt.has(key)) rowAt.set(key, { top: y, bottom: y, left: x, right: x, entering: 0, hasBoxes: false });
    const row = rowAt.get(key);
    row.top = Math.min(row.top, y - height / 2);
    row.bottom = Math.max(row.bottom, y + height / 2);
    row.left = Math.min(row.left, x - width / 2);
    row.right = Math.max(row.right, x + width / 2);
    return row;
  }
  const places = new Map();
  for (const { id, width, height } of sizes) {
    const centre = graph.node(id);
    const row = Object.assign(occupy(centre, width, height), { hasBoxes: true });
    places.set(id, { x: centre.x - width / 2, y: centre.y - height / 2, width, height, row });
  }
  const routes = links.map(({ from, to, labelWidth }) => {
    const edge = graph.edge(from, to);
    const stops = edge.points.slice(1, -1).map((point) => ({ x: point.x, row: occupy(point, 0, 0) }));
    const label = labelWidth && { x: edge.x, y: edge.y, row: occupy(edge, labelWidth, LABEL_HEIGHT) };
    const [source, target] = [places.get(from), places.get(to)];
    const first = { x: portOf(source, stops[0].x), top: source.y + source.height, row: source.row };
    const last = { x: portOf(target, stops.at(-1).x), top: target.row.top - ARROW, bottom: target.y, row: target.row };
    for (const { row } of [...stops, last]) row.entering += 1;
    return { stops: [first, ...stops, last], label };
  });
  const rows = [...rowAt.values()].sort((one, other) => one.top - other.top);
  rows.forEach((row, index) => (row.index = index));
  return { places, routes, rows };
}

const portOf = (place, towards) => clamp(towards, place.x + 18, place.x + place.width - 18);

// More columns show the boxes larger, but each column, and each wire that climbs a gutter, is harder to follow.
function bestColumns(rows, room) {
  const height = rows.at(-1).bottom - rows[0].top;
  const options = [];
  for (let count = 1; count <= Math.min(rows.length / 2 + 1, 16); count++) {
    for (const slack of [0.9, 1, 1.1, 1.2, 1.35]) {
      const columns = wrapped(rows, (slack * height) / count);
      const extent = extentOf(columns);
      options.push({ columns, scale: Math.min(1, room.width / extent.width, room.height / extent.height) });
    }
  }
  const worth = ({ columns, scale }) => columns.reduce((rest, { leaving }) => rest * 0.97 ** (1 + leaving), scale);
  return options.reduce((best, option) => (worth(option) > worth(best) ? option : best)).columns;
}

// Each column holds the rows `first` to `last`, moved by dx and dy. The wires that leave it climb a gutter at its right.
function wrapped(rows, tallest) {
  const starts = [0];
  for (const row of rows.slice(1)) {
    if (row.hasBoxes && row.bottom - rows[starts.at(-1)].top > tallest + 1) starts.push(row.index);
  }
  const headroom = Math.max(...starts.map((start) => (start ? GUTTER + LANE * rows[start].entering : 0)));
  let x = 0;
  return starts.map((first, index) => {
    const own = rows.slice(first, starts[index + 1]);
    const [left, right] = [Math.min(...own.map((row) => row.left)), Math.max(...own.map((row) => row.right))];
    const leaving = rows[starts[index + 1]]?.entering ?? 0;
    const dy = headroom - own[0].top;
    const bottom = own.at(-1).bottom + dy;
    const column = { last: own.at(-1).index, dx: x - left, dy, right: x + right - left, bottom, leaving };
    x = column.right + 2 * GUTTER + LANE * leaving;
    return { ...column, floor: bottom + (leaving && LANE * (leaving + 1)) };
  });
}

const extentOf = (columns) => ({
  width: columns.at(-1).right,
  height: Math.max(...columns.map((column) => column.floor)),
});

// A wire runs straight through each row and bends only between rows, so it never passes under a box.
function drawn({ stops, label }, columnOf) {
  let path = "";
  let at = null;
  for (const { x: stopX, row, lane, top = row.top, bottom = row.bottom } of stops) {
    const column = columnOf(row);
    const [x, y] = [stopX + column.dx, top + column.dy];
    if (!at) path = `M${x} ${y}`;
    else if (at.column === column) path += `C${at.x} ${(at.y + y) / 2} ${x} ${(at.y + y) / 2} ${x} ${y}`;
    else path += throughGutter(at, x, y);
    at = { x, y: bottom + column.dy, column, lane };
    path += `V${at.y}`;
  }
  return { path, end: at, label: label && { x: label.x + columnOf(label.row).dx, y: label.y + columnOf(label.row).dy } };
}

function throughGutter({ x, column, lane = 0 }, nextX, nextY) {
  const low = column.bottom + LANE * (lane + 2);
  const side = column.right + GUTTER + LANE * lane;
  const high = LANE * (lane + 1);
  const bend = 8;
  return (
    `V${low - bend}q0 ${bend} ${bend} ${bend}H${Math.max(side - bend, x + bend)}q${bend} 0 ${bend} ${-bend}` +
    `V${high + bend}q0 ${-bend} ${bend} ${-bend}H${nextX - bend}q${bend} 0 ${bend} ${bend}V${nextY}`
  );
}
