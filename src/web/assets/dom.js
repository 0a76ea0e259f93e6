// Builds and updates elements. Strings only ever become text nodes, so nothing that a user wrote is parsed.

const HANDLERS = /** @type {const} */ (["onclick", "oninput", "onsubmit"]);

/** @param {Child} child @returns {Node[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === null || child === undefined || child === false || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child} children @returns {E} */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Attributes} [attributes] @param {...Child} children
 * @returns {HTMLElementTagNameMap[T]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} [attributes] @param {...Child} children @returns {SVGElement} */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id @returns {HTMLElement} */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {Node} node @returns {string | null} */
function keyOf(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus, selection, scrolling and typing
 * outlast an update. An element with `data-key` is matched by it. One with `data-kept` is placed as it is.
 * @param {Element} parent @param {Child} children
 */
export function update(parent, children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.children]) if (keyOf(old) !== null && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.children].map((old) => [keyOf(old), old]));

  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const key = keyOf(fresh);
    const unkeyed = here && keyOf(here) === null && !isKept(here) ? here : undefined;
    const old = isKept(fresh) ? undefined : key === null ? unkeyed : keyed.get(key);
    const placed = old?.nodeName === fresh.nodeName ? morph(old, fresh) : fresh;
    if (placed !== here) parent.insertBefore(placed, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** @param {Node} node @returns {boolean} */
function isKept(node) {
  return node instanceof Element && node.hasAttribute("data-kept");
}

/** @param {Node} old @param {Node} fresh @returns {Node} */
function morph(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return old;
  }
  // `open` is the viewer's to set.
  for (const name of old.getAttributeNames())
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    for (const name of HANDLERS) Object.assign(old, { [name]: fresh[name] });
  }
  update(old, [...fresh.childNodes]);
  return old;
}
