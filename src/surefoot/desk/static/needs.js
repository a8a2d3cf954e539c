// What a run needs from a person. The words are those that `surefoot show` prints; the commands become buttons.
import { Answer, Details, LeaveApplied, Recheck, Resolve, Retry, SentFacts } from "./actions.js";
import { moment, plural, reasonOf } from "./format.js";
import { Rewind } from "./going-back.js";
import { Badge, Notice } from "./parts.js";
import { runLink } from "./route.js";
import { html } from "./ui.js";

const TONES = { wait: "ask", cancelled: "plain" };

function buttons(need, run, act) {
  if (need.kind === "effect") {
    const recheck = need.options.find(({ verb }) => verb === "recheck");
    return [act("Resolve…", Resolve, { run, need }, "primary"), recheck && act("Recheck…", Recheck, { run, says: recheck.label })];
  }
  return need.options.map(({ verb, outcome, takes_value }, index) => {
    const [label, Dialog, given] = {
      approve: ["Approve", Answer, { verb: "Approve", value: "true" }],
      reject: ["Reject", Answer, { verb: "Reject", value: "false" }],
      signal: ["Answer…", Answer, { verb: "Answer" }],
      retry: ["Retry…", Retry],
      rewind: ["Rewind…", Rewind],
      resolve: takes_value ? ["Supply a result…", Resolve]
        : outcome === "fail" ? ["Resolve as failed…", LeaveApplied]
        : ["Resolve as applied…", Resolve, { says: "It counts as reversed, and nothing is sent. The undo goes on with the rest." }],
    }[verb];
    return act(label, Dialog, { run, need, ...given }, index ? null : "primary");
  });
}

function Need({ need, run, act }) {
  const controls = buttons(need, run, act);
  const hasSteps = ["failed", "blocked"].includes(need.kind); // each option is given in words
  return html`
    <section class="need ${TONES[need.kind] ?? "bad"}" aria-label=${need.kind === "cancelled" ? "After the cancel" : "Needs a person"}>
      <div class="stack tight">
        <h2>${need.title || (need.kind === "failed" ? "It has failed." : "It is blocked.")}</h2>
        ${!need.title && html`<p>${run.error ?? run.reason}</p>`}
        ${need.kind === "effect" && html`<p>Its intent was recorded, and no receipt. Ask the provider, then say what happened.</p>`}
        ${need.key ? html`<${SentFacts} need=${need} />` : html`<${Details} need=${need} />`}
        ${need.until && need.options.length > 0 && html`<p class="hint">Times out ${moment(need.until)}</p>`}
        ${need.warnings.map((warning) => html`<${Notice} tone="warn">${warning}<//>`)}
        ${need.notes.map((note) => html`<p>${note}</p>`)}
        ${hasSteps && need.options.map((option, index) => html`<p class="cluster option"><span>${option.label}</span>${controls[index]}</p>`)}
      </div>
      ${!hasSteps && need.options.length > 0 && html`<div class="cluster">${controls}</div>`}
    </section>`;
}

const needsOf = (run, act) => run.needs.map((need) => html`<${Need} key="${need.kind} ${need.call}" need=${need} run=${run} act=${act} />`);

export function Needs({ run, act }) {
  const hasFindings = run.findings?.length > 0;
  const isToldElsewhere = run.needs.length + run.awaited.length > 0 || (run.undo && run.status === "succeeded");
  const isExplained = isToldElsewhere && run.status !== "queued" && !hasFindings;
  const tone = ["blocked", "failed", "unknown"].includes(run.status) || hasFindings ? "bad" : run.attention ? "warn" : "plain";
  return html`
    ${needsOf(run, act)}
    <${Notice} tone=${tone}>${!isExplained && reasonOf(run)}<//>
    ${run.awaited.map((other) => html`
      <p>It waits on another run: <a href=${runLink(other)}><bdi>${other.id}</bdi></a> <${Badge} state=${other.status} />
        ${!other.needs.length && html` <span class="hint">${reasonOf(other)}</span>`}</p>
      ${needsOf(other, act)}`)}
    ${run.more_awaited > 0 && html`<p class="hint">It waits on ${plural(run.more_awaited, "more run")}.</p>`}`;
}
