// The JSON API and its feeds. Paths are relative, so the desk works under any prefix.
import { keep, recall } from "./kept.js";
import { query } from "./route.js";
import { useLayoutEffect, useState } from "./ui.js";

const RECONNECT_MS = 1500;
let token = recall("sessionStorage", "token");

// For the frame to hear: "unauthorized", and "reconnected", after which the desk may be serving another store.
export const connection = new EventTarget();
const announce = (what) => connection.dispatchEvent(new Event(what));

export function setToken(value) {
  token = value;
  keep("sessionStorage", "token", value);
}

// An integer past 2^53, such as an account number, would otherwise be shown rounded.
function parse(text) {
  if (!JSON.rawJSON || !/\d{16}[,\]}]/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? JSON.rawJSON(source) : value,
  );
}

async function request(path, { headers, ...options } = {}) {
  const authorization = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers: { ...authorization, ...headers }, ...options });
  if (response.ok) return response;
  if (response.status === 401) announce("unauthorized");
  const { message } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(message ?? `The desk answered ${response.status}.`), { status: response.status });
}

export async function get(path, parameters, signal) {
  return parse(await (await request(path + query(parameters), { signal })).text());
}

// `texts` are fields that are JSON text already. They are sent as they are, so that no number is rounded on the way.
export async function post(path, fields, texts = {}) {
  const typed = Object.entries(texts).map(([name, text]) => `,"${name}":${text}`);
  const body = `${JSON.stringify(fields).slice(0, -1)}${typed.join("")}}`;
  try {
    return parse(await (await request(path, { method: "POST", headers: { "content-type": "application/json" }, body })).text());
  } catch (error) {
    throw error.status ? error : new Error("No answer came, so this may or may not be recorded. Look before repeating it.");
  }
}

// EventSource cannot send the token in a header, so the feed is read by hand.
async function follow(path, signal, onSnapshot) {
  const response = await request(path, { signal, headers: { accept: "text/event-stream" } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    for (const [first, second] of events.map((event) => event.split("\n"))) {
      if (first === "event: snapshot") onSnapshot(parse(second.slice("data: ".length)));
    }
  }
}

export function useVisible() {
  const [isVisible, setVisible] = useState(!document.hidden);
  useLayoutEffect(() => {
    const update = () => setVisible(!document.hidden);
    document.addEventListener("visibilitychange", update);
    return () => document.removeEventListener("visibilitychange", update);
  }, []);
  return isVisible;
}

// A document, fetched once or followed live. The last one stays while the next is on its way, and an outage is waited out.
export function useDocument(path, parameters, { live = false, skip = false, version } = {}) {
  const [state, setState] = useState({});
  const address = path + query(parameters);
  const isFollowed = useVisible() && live; // a browser allows few connections, so a hidden tab gives its own up
  useLayoutEffect(() => {
    if (skip) return setState({});
    const abort = new AbortController();
    let isOutage = false;
    const show = (data) => {
      if (abort.signal.aborted) return;
      if (isOutage) announce("reconnected");
      isOutage = false;
      setState({ data, address, version });
    };
    (async () => {
      do {
        try {
          await (isFollowed ? follow(address, abort.signal, show) : get(address, {}, abort.signal).then(show));
        } catch (error) {
          if (abort.signal.aborted) return;
          isOutage = !error.status || error.status >= 500;
          const message = error.status ? error.message : "The desk cannot be reached. What is shown may be out of date.";
          setState((old) => ({ ...(old.address === address && isOutage && old), error: message }));
          await new Promise((resume) => setTimeout(resume, RECONNECT_MS));
        }
      } while ((isFollowed || isOutage) && !abort.signal.aborted);
    })();
    return () => abort.abort();
  }, [address, isFollowed, skip, version]);
  return { ...state, isCurrent: state.address === address && state.version === version };
}

// The document at the player's revision. One request is in flight at a time, however fast the scrubber moves.
export function usePast(path, parameters, player) {
  const [at, setAt] = useState(null);
  const past = useDocument(path, { ...parameters, at }, { skip: at === null });
  useLayoutEffect(() => {
    if (player.isLive) setAt(null);
    else if (at === null || past.isCurrent || past.error) setAt(player.at);
  });
  return past;
}
