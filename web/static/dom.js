// Hyperscript element builders. Strings always become text nodes, so data cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Flattens `children` to nodes, dropping falsy values other than 0. */
function toNodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

function populateElement(element, classNames, args) {
  const attributes = args[0]?.constructor === Object ? args.shift() : {};
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(attributes)) {
    // The content security policy blocks the style attribute, but allows `cssText`.
    if (name === "style") element.style.cssText = value;
    else if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...toNodes(args));
  return element;
}

/** Creates an HTML element: h("a.muted", { href }, "text", child). Attributes are optional. */
export function h(selector, ...args) {
  const [tag, ...classNames] = selector.split(".");
  return populateElement(document.createElement(tag), classNames, args);
}

/** Creates an SVG element. Takes the same arguments as `h`. */
export function s(selector, ...args) {
  const [tag, ...classNames] = selector.split(".");
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), classNames, args);
}

function patchElement(element, target) {
  for (const name of element.getAttributeNames()) {
    // `open` is the user's state of a <details> element.
    if (!target.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const { name, value } of target.attributes) {
    if (name === "style") element.style.cssText = value;
    else if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  element.onclick = target.onclick;
  patchNodes(element, [...target.childNodes]);
}

const getKey = (node) => node.dataset?.key;

function patchNodes(parent, targets) {
  const keyedNodes = [...parent.childNodes].filter(getKey);
  const nodesByKey = new Map(keyedNodes.map((node) => [getKey(node), node]));
  const unkeyedNodes = [...parent.childNodes].filter((node) => !getKey(node));
  const nodes = targets.map((target) => {
    const node = getKey(target) ? nodesByKey.get(getKey(target)) : unkeyedNodes.shift();
    nodesByKey.delete(getKey(target));
    if (node?.nodeName !== target.nodeName) return target;
    if (!(node instanceof Text)) patchElement(node, target);
    else if (node.data !== target.data) node.data = target.data;
    return node;
  });
  const keptNodes = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!keptNodes.has(node)) node.remove();
  nodes.forEach((node, i) => {
    if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
}

/**
 * Updates `parent` to match `children`, reusing nodes to preserve focus and pending clicks. An
 * element with a `data-key` is reused only for the same key, so the focus follows a reordered item.
 */
export function patchChildren(parent, ...children) {
  const focusedElement = document.activeElement;
  patchNodes(parent, toNodes(children));
  // Moving an element blurs it.
  if (document.activeElement !== focusedElement) focusedElement.focus({ preventScroll: true });
}
