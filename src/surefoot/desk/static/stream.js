// One state or stream: its revisions, and its value and difference at any of them.
import { get, post, useDocument, usePast } from "./api.js";
import { Confirm } from "./dialog.js";
import { NONE, count, json, moment, plural } from "./format.js";
import { Badge, Facts, Notice, Panel, Pending, Sideways, Value, useTitle } from "./parts.js";
import { Playback } from "./playback.js";
import { usePlayer } from "./player.js";
import { link } from "./route.js";
import { About, html, useContext, useState } from "./ui.js";

const side = (change, name) => (name in change ? json(change[name]) : "absent");

const Difference = ({ changes, isUndone }) => html`
  <table class="compare difference">
    <tr><th scope="col">Key</th><th scope="col">Before</th><th scope="col">After</th></tr>
    ${changes.map((change) => html`
      <tr><th scope="row"><bdi>${change.key}</bdi>${change.from_item > 0 && `, past its first ${plural(change.from_item, "item")}`}</th>
        <td><del>${side(change, isUndone ? "after" : "before")}</del></td><td><ins>${side(change, isUndone ? "before" : "after")}</ins></td></tr>`)}
  </table>`;

const Revisions = ({ stream, onPick }) => html`
  <${Sideways} label="Revisions diagram">
    <ol class="chain latest-first">
      ${stream.revisions.toReversed().map((each) => html`
        <li key=${each.revision}>
          <button class="link ${each.revision === stream.at ? "current" : ""}" onClick=${() => onPick(each.revision)} title=${moment(each.time)}>
            <small>revision ${count(each.revision)}</small><b><bdi>${each.type}</bdi></b><small>${each.detail}</small>
          </button>
          ${each.checkpoint && html`<${Badge} state="checkpoint" tone="ask" />`}
        </li>`)}
    </ol>
  <//>`;

function Compensate({ stream, onClose }) {
  const { name, tenant, head } = stream;
  return html`
    <${Confirm} title="Compensate revision ${head}" verb="Compensate" onClose=${onClose}
      onConfirm=${() => post("api/stream/compensate", { name, tenant, expect: head })}>
      <p>This appends the inverse of the last change as revision ${head + 1}. History is kept, and no effect is undone.</p>
      <${Difference} changes=${stream.difference} isUndone />
    <//>`;
}

function Verification({ name, tenant }) {
  const { data, error } = useDocument("api/stream/verify", { name, tenant });
  if (!data) return html`<${Notice} tone=${error ? "bad" : "plain"}>${error ?? "Verifying the whole history…"}<//>`;
  const verdict = data.damage
    ? html`<b>Blocked:</b> ${data.damage}`
    : html`<b>Verified:</b> ${plural(data.events, "event")}, up to revision ${count(data.revision)}.`;
  const tone = data.damage ? "bad" : data.notes.length ? "warn" : "good";
  return html`<${Notice} tone=${tone}>${verdict}${data.notes.map((note) => html`<p>${note}</p>`)}<//>`;
}

function Contents({ stream }) {
  const { event, difference, projections } = stream;
  if (stream.kind === "state") {
    return html`
      <${Panel} title="Value" hint="at revision ${count(stream.at)}"><${Value} value=${stream.value} label="Value" /><//>
      <${Panel} title="Difference" hint="from the revision before">
        ${difference?.length ? html`<${Difference} changes=${difference} />` : html`<p class="hint">${difference ? "Nothing changed." : "The revision before cannot be read."}</p>`}
      <//>`;
  }
  return html`
    <${Panel} title="Event" hint=${event && moment(event.time)}>
      ${event && html`<${Facts} facts=${[["Type", event.type], event.id && ["Id", event.id], ["Data", html`<${Value} value=${event.data} />`]]} />`}
    <//>
    <${Panel} title="Projections" hint="as last checkpointed">
      ${projections.length
        ? html`<${Facts} facts=${projections.map((each) => [`${each.name} at ${each.revision}`, html`<${Value} value=${each.value} />`])} />`
        : html`<p class="hint">A stream's value comes from a projection in your code. None has a checkpoint by this revision.</p>`}
    <//>`;
}

export default function Stream({ parameters: { name, tenant } }) {
  const { read_only } = useContext(About);
  const [undoing, setUndoing] = useState(null);
  const [checks, setChecks] = useState(0);
  const { data: latest, error } = useDocument("api/stream", { name, tenant }, { live: true });
  const player = usePlayer({ first: latest?.first ?? 0, last: latest?.head ?? 0, pace: "transitions", canBeLive: true });
  const past = usePast("api/stream", { name, tenant }, player);
  useTitle(name);
  if (!latest) return html`<${Pending} error=${error} />`;

  const stream = past.data ?? latest;
  const { revisions } = stream;
  const whyNot = read_only ? "This desk is read-only" : latest.cannot_compensate;
  const snapshot = [
    ["Status", stream.blocked ? `blocked: ${stream.blocked}` : "readable"],
    ["Last change", revisions.at(-1)?.type ?? NONE],
    latest.kind === "state" && ["Value", json(stream.value).slice(0, 300)],
    ["Checkpoints drawn", revisions.filter((each) => each.checkpoint).map((each) => each.revision).join(", ") || "none"],
  ];
  const steps = revisions.map((each) => ({ when: `rev ${each.revision}`, title: each.type, detail: [each.detail, each.id].filter(Boolean).join(" · "), tone: each.checkpoint ? "ask" : "plain" }));
  return html`
    <div class="stack">
      <div class="heading">
        <div>
          <a class="back" href=${link("streams")}>State</a>
          <h1><bdi>${name}</bdi> ${latest.blocked && html`<${Badge} state="blocked" />`}</h1>
          <p class="hint">${latest.kind} · tenant <bdi>${latest.tenant}</bdi></p>
        </div>
        <div class="cluster">
          <button onClick=${() => setChecks(checks + 1)}>Verify again</button>
          ${latest.kind === "state" && player.isLive && html`
            <button disabled=${Boolean(whyNot)} title=${whyNot} onClick=${() => setUndoing(latest)}>Compensate…</button>`}
        </div>
      </div>
      <${Notice}>${error ?? past.error}<//>
      <${Verification} key=${checks} name=${name} tenant=${tenant} />
      <${Playback} player=${player} position="Revision ${count(player.at)}" topic="state" subject="${latest.tenant}/${name}"
        settings=${[["Stream", name]]} snapshot=${snapshot} steps=${steps} isBehind=${stream.at !== player.at}
        loadHistory=${async () => ({ settings: { name, tenant: latest.tenant }, ...(await get("view/stream/history", { name, tenant })) })}>
        <${Panel} title="Revisions" hint="pick one to inspect it">
          ${revisions.length ? html`<${Revisions} stream=${stream} onPick=${player.seek} />` : html`<p class="hint">No change to show here.</p>`}
        <//>
        ${stream.blocked
          ? html`<${Notice}>No value is shown at this revision. ${stream.blocked}<//>`
          : html`<div class="pair"><${Contents} stream=${stream} /></div>`}
      <//>
      ${undoing && html`<${Compensate} stream=${undoing} onClose=${() => setUndoing(null)} />`}
    </div>`;
}
