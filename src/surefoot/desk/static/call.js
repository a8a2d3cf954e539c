// Everything that is recorded about one call.
import { moment, progress, span, withDigits, words } from "./format.js";
import { Badge, Facts, Value } from "./parts.js";
import { runLink } from "./route.js";
import { createContext, html, useContext } from "./ui.js";

// Gives the buttons for a call. The lab has none.
export const CallTools = createContext(() => null);

function attemptFact(attempt) {
  const remarks = [
    `${moment(attempt.began)}${attempt.ended == null ? "" : `, for ${span(attempt.ended - attempt.began)}`}`,
    attempt.deadline != null && `deadline ${span(attempt.deadline)}`,
    attempt.words !== attempt.state && attempt.words,
  ];
  const state = attempt.stale ? "stale" : attempt.state;
  return [`Attempt ${attempt.number}`, html`<${Badge} state=${state} /> ${remarks.filter(Boolean).join(" · ")}`];
}

export function CallDetails({ call }) {
  const shown = (name, value) => value != null && [name, html`<${Value} value=${value} label=${name} />`];
  const facts = [
    call.rewound && ["Rewound", "A rewind dropped it, and it has not been called again."],
    shown("Arguments", call.arguments) || (call.preview && ["Arguments", html`<pre class="value">${withDigits(call.preview)}</pre>`]),
    shown("Details", call.details),
    shown("Result", call.result),
    call.error && ["Error", call.error],
    call.key && ["Key", html`<code>${call.key}</code>`],
    call.dedupe_window && ["Dedupe window", span(call.dedupe_window)],
    call.lookup && ["Lookup", call.lookup],
    call.progress && progress(call.progress) && ["Progress", progress(call.progress)],
    call.waits && ["Waits", call.waits],
    call.until && ["Until", moment(call.until)],
    call.answer && ["Answered by", call.answer.by],
    call.child && ["Child run", html`<a href=${runLink(call.child)}>${call.child.id}</a>`],
    ...call.attempts.map(attemptFact),
    ...(call.settlements ?? []).map(({ outcome, by, note }) => ["Resolved", `${words(outcome)}, by ${by}${note && `: ${note}`}`]),
  ];
  return html`<div class="call-details"><${Facts} facts=${facts} />${useContext(CallTools)(call)}</div>`;
}
