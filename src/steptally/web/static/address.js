// The page's state, all of which is in the address. So a reload, a link and the back button work.

/** @typedef {Record<string, string | number | boolean | string[] | null | undefined>} Changes */

let state = new URLSearchParams(location.hash.slice(1));
/** @type {Record<string, string[]>} What a report was made with, and so cannot be changed. */
export const fixed = {};

addEventListener("hashchange", () => {
  state = new URLSearchParams(location.hash.slice(1));
  dispatchEvent(new Event("outdated"));
});

/** @param {string} name */
export const getAll = (name) => fixed[name] ?? state.getAll(name);

/** @param {string} name */
export const get = (name) => getAll(name)[0] ?? "";

/** @param {string} name */
export function getNumber(name) {
  const number = Number.parseFloat(get(name));
  return Number.isFinite(number) ? number : undefined;
}

/**
 * Return the address that differs from this one by some changes. An empty value removes a name.
 * @param {Changes} changes
 */
export function link(changes) {
  const next = new URLSearchParams(state);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value].flat()) {
      if (each || each === 0) next.append(name, each === true ? "1" : String(each));
    }
  }
  return `#${next}`;
}

let lastMinor = "";

/**
 * Go to a changed address. A series of minor changes, such as typing, is one step of the history.
 * @param {Changes} changes
 */
export function go(changes, isMinor = false) {
  const names = isMinor ? Object.keys(changes).join() : "";
  if (isMinor && names === lastMinor) location.replace(link(changes));
  else location.hash = link(changes);
  lastMinor = names;
  state = new URLSearchParams(location.hash.slice(1));
}
