// An action on every run of a list. It shows what it will act on, sends back exactly that, and reports what was skipped.
import { Note, Outcomes } from "./actions.js";
import { post, useDocument } from "./api.js";
import { Confirm } from "./dialog.js";
import { count, moment, plural } from "./format.js";
import { Check, Notice, Pending } from "./parts.js";
import { html, useState } from "./ui.js";

const VERBS = {
  resolve: { label: "Resolve", past: "Resolved", noun: "effect", statuses: ["unknown"] },
  recheck: { label: "Recheck", past: "Asked to recheck", noun: "run", statuses: ["unknown"], says: "Each is tried once more, within its provider's contract." },
  retry: { label: "Retry", past: "Retried", noun: "run", statuses: ["failed", "blocked"], says: "Each goes on from where it stopped. Finished calls are answered from its history." },
  cancel: {
    label: "Cancel", past: "Cancelled", noun: "run", statuses: ["unknown", "blocked", "stalled", "waiting", "running", "queued"],
    says: "These and the runs that they started stop for good. Nothing is undone, and an effect in flight may still finish.",
  },
};

const Item = ({ item }) => html`
  <li><b><bdi>${item.id}</bdi></b> <small>${item.status}${item.tenant !== "default" && html` · <bdi>${item.tenant}</bdi>`}</small>
    <p><bdi>${item.about}</bdi></p>
    ${item.key && html`<small><code>${item.key}</code>, attempt ${item.attempt} sent ${moment(item.sent)}</small>`}
    ${item.warnings?.map((warning) => html`<p class="warn tinted">${warning}</p>`)}
  </li>`;

const Skipped = ({ skipped }) => skipped.length > 0 && html`
  <ul class="long" aria-label="Skipped" tabindex="0">${skipped.map((each) => html`<li>Skipped <b><bdi>${each.subject}</bdi></b>: ${each.reason}</li>`)}</ul>`;

function Dialog({ verb, filters, onDone, onClose }) {
  const { data, error } = useDocument("view/runs/plan", { ...filters, verb });
  const [outcome, setOutcome] = useState(null);
  const [givesNone, setGivesNone] = useState(false);
  const [note, setNote] = useState("");
  const { label, noun, says } = VERBS[verb];
  const items = data?.items.filter((item) => !item.has_receipt) ?? [];
  const own = data?.items.filter((item) => item.has_receipt).map((item) => ({ subject: item.id, reason: "It was applied, and needs a result of its own." }));
  const lacking = outcome === "applied" ? items.filter((item) => item.needs_result).length : 0;
  const isResent = outcome === "not_applied" || items.some((item) => item.resend);
  const send = async () => onDone({ verb, of: items.length, ...(await post("view/runs/act", { verb, note, items: items.map((item) => ({ ...item, outcome })) })) });
  return html`
    <${Confirm} title=${data ? `${label} ${plural(items.length, noun)}` : `${label}…`} verb="${label} ${count(items.length)}${isResent ? " and allow resends" : ""}"
      isRisky=${isResent || verb === "cancel"} isWide onConfirm=${send} onClose=${onClose}
      isReady=${items.length > 0 && (verb !== "resolve" || (outcome !== null && (!lacking || givesNone)))}>
      ${!data ? html`<${Pending} error=${error} />` : html`
        ${says && html`<p>${says}</p>`}
        <ol class="long listed" aria-label="Listed" tabindex="0">${items.map((item) => html`<${Item} item=${item} />`)}</ol>
        <${Notice} tone="plain">${data.is_cut && "More runs match than fit one action. Repeat it for the rest."}<//>
        <${Skipped} skipped=${[...data.skipped, ...own]} />
        ${verb === "resolve" && html`
          <${Outcomes} outcome=${outcome} onChange=${setOutcome} />
          ${lacking > 0 && html`
            <${Notice} tone="warn">
              ${count(lacking)} of these should return a result. To give each its own, use <code>surefoot resolve --from FILE</code>.
              <${Check} isChecked=${givesNone} onChange=${setGivesNone}>Give their workflows None. They may fail for good.<//>
            <//>`}
          <${Note} note=${note} onInput=${setNote} />`}`}
    <//>`;
}

export function Many({ filters, hasRuns }) {
  const [verb, setVerb] = useState(null);
  const [report, setReport] = useState(null);
  const offered = Object.entries(VERBS).filter(([, { statuses }]) => hasRuns && statuses.includes(filters.status));
  return html`
    ${offered.length > 0 && html`
      <div class="cluster">${offered.map(([name, { label }]) => html`<button onClick=${() => setVerb(name)}>${label} all…</button>`)}</div>`}
    ${report && html`
      <${Notice} tone=${report.fault ? "bad" : report.skipped.length ? "warn" : "good"}>
        ${VERBS[report.verb].past} ${count(report.done)} of ${plural(report.of, VERBS[report.verb].noun)}. ${report.fault}
        <${Skipped} skipped=${report.skipped} />
      <//>`}
    ${verb && html`<${Dialog} verb=${verb} filters=${filters} onDone=${setReport} onClose=${() => setVerb(null)} />`}`;
}
