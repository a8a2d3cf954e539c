// Times, counts and values as words.
export const NONE = "–";
export const STATUSES = ["unknown", "blocked", "stalled", "waiting", "running", "queued", "succeeded", "failed", "cancelled"];

export function span(seconds) {
  if (seconds == null) return NONE;
  const amount = Math.max(seconds, 0);
  if (amount > 0 && amount < 0.9995) return `${Math.round(amount * 1000) || "<1"} ms`;
  if (amount < 100) return `${+amount.toFixed(amount < 10 ? 1 : 0)} s`;
  if (amount < 5400) return `${Math.round(amount / 60)} min`;
  return amount < 172800 ? `${+(amount / 3600).toFixed(1)} h` : `${Math.round(amount / 86400)} days`;
}

// A time since the start of a run. Unlike a span, it must still tell two seconds apart after a day.
export function offset(seconds, decimals = 0) {
  if (seconds < 100) return decimals ? `${+seconds.toFixed(decimals)} s` : span(seconds);
  const whole = Math.floor(+seconds.toFixed(decimals));
  const clock = [Math.floor(whole / 60) % 60, whole % 60].map((part) => `${part}`.padStart(2, "0")).join(":");
  return `${Math.floor(whole / 3600)}:${clock}${`${+(seconds % 1).toFixed(decimals)}`.slice(1)}`;
}

export const age = (seconds) => (seconds == null ? NONE : span(Math.floor(seconds)));
export const ago = (time, now) => (now - time < 5 ? "just now" : `${span(now - time)} ago`);
export const moment = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: "short" });
const day = (time) => new Date(time * 1000).toLocaleDateString([], { month: "short", day: "numeric" });
export const recent = (time, now) => (Math.abs(time - now) < 86400 && day(time) === day(now) ? clock(time) : `${day(time)}, ${clock(time)}`);
export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

// A waiting run's reason goes on from the word "waiting".
export const reasonOf = ({ status, reason }) => (status === "waiting" && /^(for|to) /.test(reason) ? `waiting ${reason}` : reason);

// An integer beyond 64 bits is stored as {"$int": hex}.
export const withDigits = (text) => text.replace(/\{\s*"\$int":\s*"(-?)(0x[0-9a-f]+)"\s*\}/g, (_, sign, hex) => sign + BigInt(hex));

export function json(value, indent) {
  if (value?.$preview !== undefined) return `${withDigits(value.$preview)} (${count(value.$size)} bytes in all)`;
  return withDigits(JSON.stringify(value, null, indent) ?? NONE);
}

export function progress({ message, done, total } = {}) {
  const amount = done == null ? "" : total == null ? `${done}` : `${done} of ${total}`;
  return [message, amount].filter(Boolean).join(" · ");
}

const TONES = {
  bad: ["unknown", "blocked", "failed", "needs_result"],
  warn: ["stalled", "stale", "behind", "conflict"],
  ask: ["waiting"],
  busy: ["running"],
  good: ["succeeded", "done", "returned", "receipt", "verified", "recovered"],
};
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";

export const labelsOf = (run) => Object.entries(run.labels).map(([key, value]) => `${key}=${value}`);
