// The reader's place, which the address holds, and what builds the page. A model's or a user's text only ever becomes a text node.
"use strict";

let place = new URLSearchParams(location.hash.slice(1));

// Sets some parts of the place, and shows it. "" removes a part, and a list gives it several values.
function go(changes, isNewEntry = false) {
  for (const [name, value] of Object.entries(changes)) {
    place.delete(name);
    for (const one of [value].flat()) if (one !== "") place.append(name, one);
  }
  const hasAddress = location.protocol !== "about:";  // a notebook's frame has none
  if (hasAddress) history[isNewEntry ? "pushState" : "replaceState"](null, "", `#${place}`);
  showPlace();
}

function toggle(name, value, isOn) {
  const others = place.getAll(name).filter((other) => other !== value);
  go({[name]: isOn ? [...others, value] : others});
}

function $(selector) {
  return document.querySelector(selector);
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function note(...text) {
  return element("p", {className: "note"}, ...text);
}

function table(rows) {
  const rowOf = (cells, number) => element("tr", {}, ...cells.map((cell) => element(number ? "td" : "th", {}, cell)));
  return element("table", {}, ...rows.map(rowOf));
}
