// What the browser keeps between visits. Storage may be forbidden or full, and the page must work regardless.
import { useLayoutEffect, useState } from "./ui.js";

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

// It follows what other tabs keep under the same key, so that a write from this one does not undo theirs.
export function useKept(storage, key) {
  const [state, setState] = useState({});
  useLayoutEffect(() => {
    const update = (event) => event.key === `surefoot.${key}` && setState({});
    addEventListener("storage", update);
    return () => removeEventListener("storage", update);
  }, [key]);
  const { value, isSaved } = state.key === key ? state : { value: recall(storage, key), isSaved: true };
  return [value, (value) => setState({ key, value, isSaved: keep(storage, key, value) }), isSaved];
}

export function download(name, type, text) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
