// One stored run: what it needs from a person, then its history.
import { Answer, Cancel, Resolve, Retry } from "./actions.js";
import { get, useDocument, usePast } from "./api.js";
import { count, json, moment, offset, reasonOf } from "./format.js";
import { Badge, Facts, Notice, Panel, Pending, Select, Value, useTitle } from "./parts.js";
import { Playback } from "./playback.js";
import { usePlayer } from "./player.js";
import { link, runLink } from "./route.js";
import { Scene, snapshotOf } from "./scene.js";
import { About, html, useContext, useState } from "./ui.js";

const POLICIES = [["milestones", "Milestones"], ["final", "Final only"]];

function Need({ item, act }) {
  const isEffect = item.kind === "effect";
  const takesBoolean = !item.expects.length || item.expects.includes("boolean");
  const title = !isEffect ? "is waiting for an answer" : item.problem ? "was applied, and needs its result" : "may or may not have happened";
  return html`
    <section class="need ${isEffect ? "bad" : "ask"}" aria-label="Needs a person">
      <div class="stack tight">
        <h2><bdi>${item.name}</bdi> ${title}</h2>
        ${isEffect && html`<p>${item.problem || "Its intent was recorded, and no receipt. Check with the provider, then say what happened."}</p>`}
        ${item.details != null && html`<${Value} value=${item.details} label="Details" />`}
        ${isEffect && html`<p class="hint">Call ${item.call} · attempt ${item.attempt} · ${moment(item.since)} · key <code>${item.key}</code></p>`}
        ${item.until && html`<p class="hint">Times out ${moment(item.until)}</p>`}
      </div>
      <div class="cluster">
        ${isEffect && act("Resolve…", Resolve, { item }, "primary")}
        ${!isEffect && takesBoolean && [
          act("Approve", Answer, { item, verb: "Approve", value: "true" }, "primary"),
          act("Reject", Answer, { item, verb: "Reject", value: "false" }),
        ]}
        ${!isEffect && item.expects.join() !== "boolean" && act("Answer…", Answer, { item, verb: "Answer" })}
      </div>
    </section>`;
}

function Record({ run }) {
  const signals = (name, items) => items.length > 0 && [name, items.map((each) => html`<p>${each.name}: ${json(each.value)}, by ${each.by}. ${each.reason}</p>`)];
  const facts = [
    ["Arguments", html`<${Value} value=${run.arguments} label="Arguments" />`],
    run.status === "succeeded" && ["Result", html`<${Value} value=${run.result} label="Result" />`],
    run.error && ["Error", run.error],
    run.traceback && ["Traceback", html`<details><summary>Show</summary><pre class="value" tabindex="0">${run.traceback}</pre></details>`],
    run.cancel && ["Cancel", `Requested by ${run.cancel.by}. ${run.cancel.stopped ? "Its work has stopped." : "Its work has not been seen to stop."}`],
    run.parent && ["Parent run", html`<a href=${runLink(run.parent)}>${run.parent.id}</a>`],
    run.owner && ["Owner", `${run.owner.split("/").slice(0, 2).join(", process ")}, fence ${run.fence}`],
    signals("Signals kept", run.signals_kept),
    signals("Signals set aside", run.signals_set_aside),
  ];
  return html`<${Panel} title="Record"><${Facts} facts=${facts} /><//>`;
}

function CallPages({ paging: { first, last, total, size }, onPage }) {
  return total > size && html`
    <span class="hint">Calls ${count(first)} to ${count(last)} of ${count(total)}</span>
    <button disabled=${first === 1} onClick=${() => onPage(first - 1)}>Earlier</button>
    <button disabled=${last === total} onClick=${() => onPage(last + size < total ? last + size : null)}>Later</button>`;
}

export default function Run({ parameters: { id, tenant } }) {
  const { read_only } = useContext(About);
  const [updates, setUpdates] = useState("milestones");
  const [lastCall, setLastCall] = useState(null);
  const [dialog, setDialog] = useState(null);
  const ask = { id, tenant, updates, last_call: lastCall };
  const { data: latest, error } = useDocument("view/run", ask, { live: true });
  const last = Math.max(latest?.verified ?? 1, 1);
  const player = usePlayer({ first: 1, last, pace: "transitions", settings: updates, canBeLive: true });
  const past = usePast("view/run", ask, player);
  useTitle(id);
  if (!latest) return html`<${Pending} error=${error} />`;

  const run = past.data ?? latest;
  const canAct = player.isLive && !latest.damaged;
  const act = (label, Dialog, given, style) => html`
    <button class=${style} disabled=${read_only} title=${read_only ? "This desk is read-only" : null}
      onClick=${() => setDialog({ Dialog, run: latest, ...given })}>${label}</button>`;
  const isDrawn = !run.damaged;
  const steps = run.transitions.map((step) => ({ ...step, when: offset(step.time - latest.created) }));
  return html`
    <div class="stack">
      <div class="heading">
        <div>
          <a class="back" href=${link("runs")}>Runs</a>
          <h1><bdi>${latest.id}</bdi> <${Badge} state=${run.status} /></h1>
          <p class="hint">
            <bdi>${latest.workflow}</bdi> · tenant <bdi>${latest.tenant}</bdi> · started ${moment(latest.created)}
          </p>
        </div>
        <div class="cluster">
          ${canAct && ["failed", "blocked"].includes(latest.status) && act("Retry…", Retry, {}, "primary")}
          ${canAct && !latest.cancel && !["succeeded", "failed"].includes(latest.status) && act("Cancel run…", Cancel)}
        </div>
      </div>
      <${Notice}>${error ?? past.error}<//>
      ${player.isLive && html`
        ${latest.pending.map((item) => html`<${Need} key=${item.id} item=${item} act=${act} />`)}
        <${Notice} tone=${["blocked", "failed", "unknown"].includes(latest.status) || latest.findings?.length ? "bad" : latest.attention ? "warn" : "plain"}>
          ${(!latest.pending.length || latest.findings?.length > 0) && latest.reason && html`
            <span>${reasonOf(latest)}</span>
            ${latest.stuck_on?.map((child) => html`${" "}<a href=${runLink(child)}>Open ${child.id}</a>`)}`}
        <//>`}
      <${Playback} player=${player} position="Revision ${count(player.at)}" topic="run" subject="${latest.tenant}/${latest.id}"
        settings=${[["Run", latest.id], ["Update policy", updates]]} steps=${steps} isBehind=${!player.isLive && run.revision !== player.at}
        snapshot=${isDrawn ? snapshotOf(run) : [["Status", run.status]]}
        loadHistory=${async () => ({ settings: { id, tenant: latest.tenant, updates }, ...(await get("view/run/history", { id, tenant })) })}>
        ${isDrawn && html`
          <${Scene} run=${run} timelineTools=${html`<${CallPages} paging=${run.paging} onPage=${setLastCall} />`}
            productTools=${html`<${Select} bare label="Update policy" value=${updates} choices=${POLICIES} onChange=${setUpdates} />`} />
          <${Record} run=${run} />`}
        ${run.damaged && run.verified > 0 && html`<p class="hint">The history is sound up to revision ${run.verified}, and can be played that far.</p>`}
      <//>
      ${dialog && html`<${dialog.Dialog} ...${dialog} onClose=${() => setDialog(null)} />`}
    </div>`;
}
