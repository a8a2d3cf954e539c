// The place in the desk is kept in the URL's fragment, so that every view can be linked to.
import { useLayoutEffect, useState } from "./ui.js";

export function query(parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (view, parameters) => `#/${view}${query(parameters)}`;
export const runLink = ({ id, tenant }) => link("run", { id, tenant });

export function amend(view, parameters) {
  history.replaceState(null, "", link(view, parameters));
  dispatchEvent(new Event("hashchange"));
}

export function current() {
  const [, view, search] = location.hash.match(/^#\/([^?]*)\??(.*)$/s) ?? [];
  return { view: view || "overview", parameters: Object.fromEntries([...new URLSearchParams(search)].filter(([, value]) => value)) };
}

export function useRoute() {
  const [route, setRoute] = useState(current);
  useLayoutEffect(() => {
    const update = () => setRoute(current());
    addEventListener("hashchange", update);
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}
