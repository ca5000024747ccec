// Text from the model only ever becomes text nodes and attribute values, never markup.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function placed(made, { x, y, width, height }) {
  const pixels = (value) => (value === undefined ? "" : `${value}px`);
  Object.assign(made.style, { left: pixels(x), top: pixels(y), width: pixels(width), height: pixels(height) });
  return made;
}

const deviceBadge = (device) => device && element("span", `device ${device.toLowerCase()}`, device);
