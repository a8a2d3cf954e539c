// Everything that is recorded about one call.
import { json, moment, offset, progress, span, words } from "./format.js";
import { Badge, Facts, Value } from "./parts.js";
import { runLink } from "./route.js";
import { html } from "./ui.js";

const GAVE_UP = { lost: "its worker was lost", stall: "given up after a stall", timeout: "over its time cap" };

function attemptFact(attempt, run) {
  const remarks = [
    `from ${offset(attempt.began - run.created)}${attempt.ended == null ? "" : ` to ${offset(attempt.ended - run.created)}`}`,
    attempt.deadline != null && `deadline ${span(attempt.deadline)}`,
    attempt.gave_up && (GAVE_UP[attempt.gave_up] ?? `given up on ${attempt.gave_up}`),
    attempt.error,
    attempt.stale && `not accepted: ${json(attempt.result)}`,
  ];
  const state = attempt.stale ? "stale" : attempt.state;
  return [`Attempt ${attempt.number}`, html`<${Badge} state=${state} /> ${remarks.filter(Boolean).join(" · ")}`];
}

export function CallDetails({ call, run }) {
  const shown = (name, value) => value != null && [name, html`<${Value} value=${value} label=${name} />`];
  const facts = [
    shown("Arguments", call.arguments) || (call.preview && ["Arguments", html`<pre class="value">${call.preview}</pre>`]),
    shown("Details", call.details),
    shown("Result", call.result),
    call.error && ["Error", call.error],
    call.key && ["Key", html`<code>${call.key}</code>`],
    call.dedupe_window && ["Dedupe window", span(call.dedupe_window)],
    call.lookup && ["Lookup", call.lookup],
    call.progress && progress(call.progress) && ["Progress", progress(call.progress)],
    call.until && ["Until", moment(call.until)],
    call.answer && ["Answered by", call.answer.by],
    call.child && ["Child run", html`<a href=${runLink(call.child)}>${call.child.id}</a>`],
    ...call.attempts.map((attempt) => attemptFact(attempt, run)),
    ...(call.settlements ?? []).map(({ outcome, by, note }) => ["Resolved", `${words(outcome)}, by ${by}${note && `: ${note}`}`]),
  ];
  return html`<div class="call-details"><${Facts} facts=${facts} /></div>`;
}
