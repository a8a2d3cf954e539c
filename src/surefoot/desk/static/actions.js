// The dialogs for acting on a run. Each holds the item as it was when opened, so it acts on what the person saw.
import { post, useDocument } from "./api.js";
import { Confirm } from "./dialog.js";
import { json } from "./format.js";
import { Notice, Pending, Value } from "./parts.js";
import { html, useState } from "./ui.js";

const OUTCOMES = [
  ["applied", "It was applied", "The run goes on, and nothing is sent again."],
  ["not_applied", "It was not applied", "It may be sent again."],
  ["fail", "Treat it as failed", "The workflow gets an error. It may still have been applied."],
];

const target = ({ id, tenant }) => ({ id, tenant });

const Effect = ({ effect }) => html`<p><b><bdi>${effect.name}</bdi></b>, call ${effect.call} of run <bdi>${effect.id}</bdi></p>`;

const Resends = ({ effects }) => html`
  <${Notice} tone="warn">
    <b>This can send again:</b>
    ${effects.map((effect) => html`
      <${Effect} effect=${effect} />
      <pre class="value">${effect.arguments}</pre>
      ${effect.unknown && html`<p>An earlier attempt may have been applied.</p>`}`)}
  <//>`;

function JsonField({ label, expects, value, onInput, required }) {
  const hint = expects.length ? `JSON ${expects.join(" or ")}` : "JSON";
  return html`
    <label class="field"><span>${label} (${hint})</span>
      <textarea class="code" rows="2" spellcheck=${false} required=${required} value=${value} onInput=${(event) => onInput(event.target.value)} />
    </label>`;
}

export function Resolve({ run, item, onClose }) {
  const [outcome, setOutcome] = useState(item.problem ? "applied" : null);
  const [result, setResult] = useState("");
  const [note, setNote] = useState("");
  const isResent = outcome === "not_applied" && !run.cancel;
  const needsResult = item.expects.length > 0 && !item.expects.includes("null");
  const send = () => post(
    "api/run/resolve",
    { ...target(run), outcome, call: item.call, attempt: item.attempt, note },
    outcome === "applied" && result.trim() ? { result } : {},
  );
  return html`
    <${Confirm} title="Resolve ${item.name}" verb=${isResent ? "Resolve and allow a resend" : "Resolve"} isRisky=${isResent}
      isReady=${outcome !== null} onConfirm=${send} onClose=${onClose}>
      <fieldset class="choices">
        <legend>What does the provider say?</legend>
        ${OUTCOMES.filter(([value]) => !item.problem || value !== "not_applied").map(([value, label, consequence]) => html`
          <label><input type="radio" name="outcome" checked=${outcome === value} onChange=${() => setOutcome(value)} />
            <span><b>${label}</b><small>${run.cancel ? "The run stays cancelled." : consequence}</small></span></label>`)}
      </fieldset>
      ${outcome === "applied" && html`
        <${JsonField} label="Result" expects=${item.expects} required=${needsResult && !run.cancel} value=${result} onInput=${setResult} />`}
      ${isResent && html`<${Resends} effects=${[{ ...item, id: run.id, arguments: json(item.details) }]} />`}
      <label class="field"><span>Note</span>
        <input maxlength="4000" placeholder="How you know" value=${note} onInput=${(event) => setNote(event.target.value)} /></label>
    <//>`;
}

export function Answer({ run, item, verb, value, onClose }) {
  const [typed, setTyped] = useState("");
  const send = () => post("api/run/signal", { ...target(run), name: item.id }, { value: value ?? typed });
  return html`
    <${Confirm} title="${verb}: ${item.name}" verb=${verb} onConfirm=${send} onClose=${onClose}>
      ${item.details != null && html`<${Value} value=${item.details} label="Details" />`}
      ${!value && html`<${JsonField} label="Answer" expects=${item.expects} required value=${typed} onInput=${setTyped} />`}
      <p class="hint">The run goes on with this answer. It cannot be taken back.</p>
    <//>`;
}

export const Cancel = ({ run, onClose }) => html`
  <${Confirm} title="Cancel this run" verb="Cancel the run" isRisky onConfirm=${() => post("api/run/cancel", target(run))} onClose=${onClose}>
    <p><b><bdi>${run.id}</bdi></b> and the runs that it started stop for good. Nothing is undone, and an effect in flight may still finish.</p>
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
        : html`<${Notice} tone=${leftApplied.length ? "plain" : "good"}>No effect will be sent again.<//>`}
      ${leftApplied.length > 0 && html`
        <${Notice} tone="warn">
          <b>Applied after the failed call, and not undone:</b>
          ${leftApplied.map((effect) => html`<${Effect} effect=${effect} />`)}
          <p>The run goes on as if that call had never failed.</p>
        <//>`}
    <//>`;
}
