// What the browser keeps between visits. Storage may be forbidden or full, and the page must work regardless.
import { useState } from "./ui.js";

export function recall(storage, key) {
  try {
    return JSON.parse(window[storage].getItem(`surefoot.${key}`));
  } catch {
    return null;
  }
}

export function keep(storage, key, value) {
  try {
    if (value === null) window[storage].removeItem(`surefoot.${key}`);
    else window[storage].setItem(`surefoot.${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function useKept(storage, key) {
  const [state, setState] = useState(() => ({ value: recall(storage, key), isSaved: true }));
  return [state.value, (value) => setState({ value, isSaved: keep(storage, key, value) }), state.isSaved];
}

export function download(name, type, text) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
