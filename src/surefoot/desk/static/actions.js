// The dialogs for acting on a run. Each holds the item as it was when opened, so it acts on what the person saw.
import { post, useDocument } from "./api.js";
import { Confirm } from "./dialog.js";
import { useForm } from "./form.js";
import { moment } from "./format.js";
import { OldAndNew, isRewoundApproval } from "./going-back.js";
import { Check, Facts, Notice, Pending, Value } from "./parts.js";
import { html, useState } from "./ui.js";

const OUTCOMES = [
  ["applied", "It was applied", "The run goes on, and nothing is sent again."],
  ["not_applied", "It was not applied", "It may be sent again."],
  ["fail", "Treat it as failed", "The workflow gets an error. It may still have been applied."],
];

const target = ({ id, tenant }) => ({ id, tenant });

const Effect = ({ effect }) => effect.id === null ? html`<p>An effect in another tenant</p>` : html`<p><b><bdi>${effect.name}</bdi></b>, call ${effect.call} of run <bdi>${effect.id}</bdi></p>`;

const Resends = ({ effects }) => html`
  <${Notice} tone="warn">
    <b>This can send again:</b>
    ${effects.map((effect) => html`
      <${Effect} effect=${effect} />
      ${effect.arguments && html`<pre class="value">${effect.arguments}</pre>`}
      ${effect.unknown && html`<p>An earlier attempt may have been applied.</p>`}`)}
  <//>`;

// What to look for in the provider's records.
export function SentFacts({ need }) {
  const facts = [
    ["Arguments", html`<${Value} value=${need.details} label="Arguments" />`],
    ["Key", html`<code>${need.key}</code>`],
    ["Sent", need.sent.toReversed().map(([attempt, time]) => html`<p>${moment(time)} <small>attempt ${attempt}</small></p>`)],
    need.error && ["Error", need.error],
    need.next_try && ["Next try", moment(need.next_try)],
    need.lookup && ["Lookup", need.lookup],
  ];
  return html`<${Facts} facts=${facts} />`;
}

export const Details = ({ need }) =>
  isRewoundApproval(need) ? html`<${OldAndNew} details=${need.details} />` : need.details != null && html`<${Value} value=${need.details} label="Details" />`;

export const Outcomes = ({ outcome, onChange, isCancelled }) => html`
  <fieldset class="choices">
    <legend>What does the provider say?</legend>
    ${OUTCOMES.map(([value, label, consequence]) => html`
      <label><input type="radio" name="outcome" checked=${outcome === value} onChange=${() => onChange(value)} />
        <span><b>${label}</b><small>${isCancelled ? "The run stays cancelled." : consequence}</small></span></label>`)}
  </fieldset>`;

export const Note = ({ note, onInput }) => html`
  <label class="field"><span>Note</span>
    <input maxlength="4000" placeholder="How you know" value=${note} onInput=${(event) => onInput(event.target.value)} /></label>`;

export function Resolve({ run, need, says, onClose }) {
  const isUnknown = need.kind === "effect";
  const [outcome, setOutcome] = useState(isUnknown ? null : "applied");
  const [form, readResult] = useForm(need.schema, "Result");
  const [givesNone, setGivesNone] = useState(false);
  const [note, setNote] = useState("");
  const isResent = outcome === "not_applied" && !run.cancel;
  function send() {
    const result = outcome !== "applied" ? undefined : givesNone ? "null" : readResult();
    if (outcome === "applied" && result === undefined && need.needs_result) throw new Error("The result is required: the workflow goes on with it.");
    const fields = { ...target(run), outcome, call: need.call, attempt: need.attempt, note };
    return post("api/run/resolve", fields, outcome === "applied" && (result || !isUnknown) ? { result: result ?? "null" } : {});
  }
  return html`
    <${Confirm} title="Resolve ${need.name} (call ${need.call})" verb=${isResent ? "Resolve and allow a resend" : "Resolve"} isRisky=${isResent}
      isReady=${outcome !== null} onConfirm=${send} onClose=${onClose}>
      ${says && html`<p>${says}</p>`}
      <${SentFacts} need=${need} />
      ${isUnknown && html`<${Outcomes} outcome=${outcome} onChange=${setOutcome} isCancelled=${Boolean(run.cancel)} />`}
      ${outcome === "applied" && html`
        ${!givesNone && form}
        ${need.needs_result
          ? html`<${Check} isChecked=${givesNone} onChange=${setGivesNone}>I have none. The workflow gets None, and may fail for good.<//>`
          : html`<p class="hint">If this is left empty, the workflow gets None.</p>`}`}
      ${isResent && html`<${Notice} tone="warn"><b>This can send again:</b> <bdi>${need.name}</bdi>, with the arguments above.<//>`}
      <${Note} note=${note} onInput=${setNote} />
    <//>`;
}

// For a reversal that was refused, or an effect whose undo lacks its result.
export function LeaveApplied({ run, need, onClose }) {
  const [note, setNote] = useState("");
  const send = () => post("api/run/resolve", { ...target(run), outcome: "fail", call: need.call, attempt: need.attempt, note });
  return html`
    <${Confirm} title="Leave it applied" verb="Leave it applied" isRisky onConfirm=${send} onClose=${onClose}>
      <p><b><bdi>${need.name}</bdi></b> ${need.kind === "result" ? "is not reversed, and" : "is not sent again, so what it reverses"} stays applied. The undo goes on with the rest.</p>
      <${SentFacts} need=${need} />
      <${Note} note=${note} onInput=${setNote} />
    <//>`;
}

export function Answer({ run, need, verb, value, onClose }) {
  const [form, read] = useForm(need.schema, "Answer");
  const sends = isRewoundApproval(need) && value === "true";
  function send() {
    const answer = value ?? read();
    if (answer === undefined) throw new Error("The answer is empty. To send nothing, enter the JSON null.");
    return post("api/run/signal", { ...target(run), name: need.wait }, { value: answer });
  }
  return html`
    <${Confirm} title="${verb}: ${need.name}" verb=${sends ? "Approve and send" : verb} isRisky=${sends} isWide=${isRewoundApproval(need)} onConfirm=${send} onClose=${onClose}>
      <${Details} need=${need} />
      ${need.notes.map((note) => html`<p>${note}</p>`)}
      ${!value && form}
      <p class="hint">Run <bdi>${run.id}</bdi> goes on with this answer. It cannot be taken back.</p>
    <//>`;
}

export const Cancel = ({ run, onClose }) => html`
  <${Confirm} title="Cancel this run" verb="Cancel the run" isRisky onConfirm=${() => post("api/run/cancel", target(run))} onClose=${onClose}>
    <p><b><bdi>${run.id}</bdi></b> and the runs that it started stop for good. Nothing is undone, and an effect in flight may still finish.</p>
  <//>`;

export const Recheck = ({ run, says, onClose }) => html`
  <${Confirm} title="Check again now" verb="Recheck" onConfirm=${() => post("view/run/recheck", target(run))} onClose=${onClose}>
    <p>${says}</p>
  <//>`;

export function Retry({ run, onClose }) {
  const { data, error } = useDocument("api/run/resends", target(run));
  const effects = data?.effects ?? [];
  const leftApplied = data?.left_applied ?? [];
  const send = () => post("api/run/retry", { ...target(run), resend: effects.map((effect) => effect.key) });
  return html`
    <${Confirm} title="Retry this run" verb=${effects.length ? "Retry and allow a resend" : "Retry"} isRisky=${effects.length + leftApplied.length > 0}
      isReady=${Boolean(data)} onConfirm=${send} onClose=${onClose}>
      <p>The run goes on from where it stopped. Finished calls are answered from its history.</p>
      ${!data ? html`<${Pending} error=${error} />`
        : effects.length ? html`<${Resends} effects=${effects} />`
        : run.undoes ? html`<${Notice} tone="warn">The undo sends each reversal that has not been made.<//>`
        : html`<${Notice} tone=${leftApplied.length ? "plain" : "good"}>No effect will be sent again.<//>`}
      ${leftApplied.length > 0 && html`
        <${Notice} tone="warn">
          <b>Applied after the failed call, and not undone:</b>
          ${leftApplied.map((effect) => html`<${Effect} effect=${effect} />`)}
          <p>The run goes on as if that call had never failed.</p>
        <//>`}
    <//>`;
}
