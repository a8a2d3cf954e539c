// One stored run: what it needs from a person, then its history.
import { Cancel, Retry } from "./actions.js";
import { get, useDocument, usePast } from "./api.js";
import { CallTools } from "./call.js";
import { count, json, labelsOf, moment, offset } from "./format.js";
import { Aftermath, Rewind, Undo } from "./going-back.js";
import { BackLink } from "./listing.js";
import { Needs } from "./needs.js";
import { Badge, Facts, Notice, Panel, Pending, Select, Value, useTitle } from "./parts.js";
import { Playback } from "./playback.js";
import { usePlayer } from "./player.js";
import { link, runLink } from "./route.js";
import { Scene, snapshotOf } from "./scene.js";
import { About, html, useContext, useState } from "./ui.js";

const POLICIES = [["milestones", "Milestones"], ["final", "Final only"]];

const Family = ({ run }) => html`
  <${Panel} title="Parent and children">
    <ol class="tree">
      ${run.tree.map((node) => {
        const isThis = node.id === run.id && node.tenant === run.tenant;
        const name = isThis ? html`<b><bdi>${node.id}</bdi></b>` : node.status ? html`<a href=${runLink(node)}><bdi>${node.id}</bdi></a>` : html`<bdi>${node.id ?? "…"}</bdi>`;
        return html`
          <li style=${{ "--depth": Math.min(node.depth, 12) }} aria-level=${node.depth + 1} aria-current=${isThis ? "true" : null}>
            <span>${name} <small><bdi>${node.workflow}</bdi>${node.workflow && node.remark && " · "}${node.remark}</small></span>${node.status && html`<${Badge} state=${node.status} />`}</li>`;
      })}
    </ol>
  <//>`;

const Decisions = ({ run }) => html`
  <${Panel} title="Decisions" hint="what people and other programs did, newest first">
    <ol class="steps decisions" tabindex="0">
      ${run.decisions.toReversed().map((each) => html`
        <li class=${each.tone}><i class="dot" /><span><b>${each.title}</b><small>${[moment(each.time), each.detail].filter(Boolean).join(" · ")}</small></span></li>`)}
    </ol>
    ${run.earlier_decisions > 0 && html`<p class="hint">The export has ${count(run.earlier_decisions)} earlier ones.</p>`}
  <//>`;

function Record({ run }) {
  const signals = (name, items) => items.length > 0 && [name, items.map((each) => html`<p>${each.name}: ${json(each.value)}, by ${each.by}. ${each.reason}</p>`)];
  const facts = [
    ["Arguments", html`<${Value} value=${run.arguments} label="Arguments" />`],
    run.status === "succeeded" && ["Result", html`<${Value} value=${run.result} label="Result" />`],
    run.error && ["Error", run.error],
    run.traceback && ["Traceback", html`<details><summary>Show</summary><pre class="value" tabindex="0">${run.traceback}</pre></details>`],
    run.cancel && ["Cancel", `Requested by ${run.cancel.by}.`],
    run.times_out && ["Times out", moment(run.times_out)],
    run.generation > 1 && ["Generation", String(run.generation)],
    run.spending?.length > 0 && ["Spending", run.spending.join(" ")],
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
  const { read_only, store_id } = useContext(About);
  const [updates, setUpdates] = useState("milestones");
  const [lastCall, setLastCall] = useState(null);
  const [dialog, setDialog] = useState(null);
  const ask = { id, tenant, updates, last_call: lastCall };
  const { data: latest, error } = useDocument("view/run", ask, { live: true });
  const last = Math.max(latest?.verified ?? 1, 1);
  const player = usePlayer({ first: 1, last, pace: "transitions", settings: updates, canBeLive: true });
  const past = usePast("view/run", ask, player);
  useTitle(id);
  if (!latest || !store_id) return html`<${Pending} error=${error} />`;

  const run = past.data ?? latest;
  const canAct = player.isLive && Boolean(latest.paging); // without it, the run is damaged or a newer release wrote it
  const act = (label, Dialog, given, style) => html`
    <button class=${style} disabled=${read_only} title=${read_only ? "This desk is read-only" : null}
      onClick=${() => setDialog({ Dialog, run: latest, ...given })}>${label}</button>`;
  const canRewind = canAct && latest.offers_rewind;
  const isRewindAdvised = latest.needs.some((need) => need.options.some(({ verb }) => verb === "rewind"));
  const callTools = (call) => canRewind && !call.rewound && act("Rewind to before this…", Rewind, { call: call.call });
  const isDrawn = Boolean(run.paging);
  const steps = run.transitions.map((step) => ({ ...step, when: offset(step.time - latest.created) }));
  return html`
    <div class="stack">
      <div class="heading">
        <div>
          <${BackLink} view="runs">Runs<//>
          <h1><bdi>${latest.id}</bdi> <${Badge} state=${run.status} /></h1>
          <p class="hint">
            <bdi>${latest.workflow}</bdi> · tenant <bdi>${latest.tenant}</bdi> · started ${moment(latest.created)}
            ${latest.priority !== 0 && ` · priority ${latest.priority}`}
            ${labelsOf(latest).map((label) => html` · <a href=${link("runs", { label, tenant: latest.tenant })}><bdi>${label}</bdi></a>`)}
            ${latest.limits?.map(({ name, key, held }) => html` · ${held ? "holds" : "under"} the limit <bdi>${name}${key !== null && ` (${key})`}</bdi>`)}
          </p>
        </div>
        <div class="cluster">
          ${canAct && latest.status === "blocked" && !latest.needs.length && !latest.awaited.length && act("Retry…", Retry, {}, "primary")}
          ${canRewind && !isRewindAdvised && act("Rewind…", Rewind)}
          ${canAct && latest.offers_undo && act("Undo…", Undo)}
          ${canAct && !latest.cancel && !["succeeded", "failed"].includes(latest.status) && act("Cancel run…", Cancel)}
        </div>
      </div>
      <${Notice}>${error}<//>
      ${player.isLive && html`
        <${Needs} run=${latest} act=${act} />
        <${Aftermath} run=${latest} />
        ${(latest.tree.length > 0 || latest.decisions?.length > 0) && html`
          <div class="pair fills">
            ${latest.tree.length > 0 && html`<${Family} run=${latest} />`}${latest.decisions.length > 0 && html`<${Decisions} run=${latest} />`}
          </div>`}`}
      <${Playback} player=${player} position="Revision ${count(player.at)}" topic="run" store=${store_id} subject="${latest.tenant}/${latest.id}"
        settings=${[["Run", latest.id], ["Update policy", updates]]} steps=${steps} isBehind=${!player.isLive && run.revision !== player.at} fault=${past.error}
        snapshot=${isDrawn ? snapshotOf(run) : [["Status", run.status]]}
        loadHistory=${async () => ({ settings: { id, tenant: latest.tenant, updates }, ...(await get("view/run/history", { id, tenant })) })}>
        ${isDrawn && html`
          <${CallTools.Provider} value=${callTools}>
            <${Scene} run=${run} timelineTools=${html`<${CallPages} paging=${run.paging} onPage=${setLastCall} />`}
              productTools=${html`<${Select} bare label="Update policy" value=${updates} choices=${POLICIES} onChange=${setUpdates} />`} />
          <//>
          <${Record} run=${run} />`}
        ${run.damaged && run.verified > 0 && html`<p class="hint">The history is sound up to revision ${run.verified}, and can be played that far.</p>`}
      <//>
      ${dialog && html`<${dialog.Dialog} ...${dialog} onClose=${() => setDialog(null)} />`}
    </div>`;
}
