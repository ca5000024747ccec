// The panel beside the map, which tells all about the selected box.

const MOST_LISTED = 40;
const LONGEST_NAME = 72;

function describe(box, data) {
  const name = (text) => (text.length > LONGEST_NAME ? folded(text) : element("bdi", "name", text));
  const tensor = (number) => [name(data.tensors[number][0]), element("p", "quiet", data.tensors[number][1])];
  const reason = (number) => {
    const [cause, rule, found, remedy] = data.reasons[number];
    return [element("strong", "", cause), element("p", "", `${rule} ${found}`), element("p", "remedy", remedy)];
  };
  const rewrite = (number) => {
    const [description, exact] = data.rewrites[number];
    return [!exact && element("span", "tag inexact", "≈ Approximation"), ` ${description}`];
  };
  const owners = ancestors(box).filter((outer) => outer.kind === "subgraph" || outer.kind === "node");
  const place = owners.length ? [["Inside", owners.map((owner) => owner.label ?? owner.title).reverse().join(" › ")]] : [];
  const facts = [...place, ...(box.facts ?? [])].flatMap(([label, value]) => [element("dt", "", label), element("dd", "", label === "Node" ? name(value) : value)]);
  return [
    element("h3", "", !isPort(box) && deviceBadge(box.device), element("bdi", "", box.title?.length > LONGEST_NAME ? box.label : box.title)),
    element("dl", "facts", ...facts),
    ...listed("Why on the CPU", box.reasons, reason),
    ...listed("Your layers", box.layers, (layer) => [name(layer)]),
    ...listed(isPort(box) ? "Output" : "Inputs", box.reads, tensor),
    ...listed(isPort(box) ? "Input" : "Outputs", box.writes, tensor),
    ...listed("Constants", box.constants, tensor),
    ...listed("Rewrites of its layers", box.rewrites, rewrite),
  ];
}

// A long name takes one line, which opens to the whole name.
function folded(text) {
  const summary = element("summary", "", element("bdi", "name", `…${[...text].slice(-32).join("")}`));
  return element("details", "long-name", summary, element("bdi", "name", text));
}

function listed(title, things, contentsOf) {
  if (!things) return [];
  const items = things.slice(0, MOST_LISTED).map((thing) => element("li", "", ...contentsOf(thing)));
  const more = things.length > MOST_LISTED && element("li", "quiet", `and ${things.length - MOST_LISTED} more`);
  return [element("h4", "", title), element("ul", "", ...items, more)];
}
