// Strings become text nodes here and nowhere else, so no text is ever read as markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

// Replaces only what changed, so that a selection or a scroll position survives a refresh.
export function show(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const before = old[index];
    if (!before) parent.append(child);
    else if (!before.cloneNode().isEqualNode(child.cloneNode())) before.replaceWith(child);
    else show(before, [...child.childNodes]);
  });
  old.slice(children.length).forEach((node) => node.remove());
}

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
export const number = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 100 ? 1 : 0 });
