// One state or stream: its revisions, and its value and difference at any of them.
import { get, post, useDocument, usePast } from "./api.js";
import { Confirm } from "./dialog.js";
import { NONE, count, json, moment, plural } from "./format.js";
import { BackLink } from "./listing.js";
import { Badge, Facts, Notice, Panel, Pending, Sideways, Value, useTitle } from "./parts.js";
import { Playback } from "./playback.js";
import { usePlayer } from "./player.js";
import { About, html, useContext, useEffect, useLayoutEffect, useState } from "./ui.js";

const MOST_AGE_MS = 30_000;

const Difference = ({ changes: { rows, more }, isUndone, titles = ["Before", "After"] }) => html`
  <div class="long" tabindex=${rows.length > 10 ? 0 : null}>
    <table class="compare difference">
      <tr><th scope="col">${rows.length + more > 10 ? plural(rows.length + more, "change") : "Key"}</th>${titles.map((title) => html`<th scope="col">${title}</th>`)}</tr>
      ${rows.map(([place, before, after]) => html`
        <tr><th scope="row"><bdi>${place}</bdi></th>
          <td><del>${(isUndone ? after : before) ?? "absent"}</del></td><td><ins>${(isUndone ? before : after) ?? "absent"}</ins></td></tr>`)}
    </table>
  </div>
  ${more > 0 && html`<p class="hint">And ${count(more)} more. <code>surefoot state --diff</code> lists them all.</p>`}`;

function SinceBaseline({ from, to }) {
  const { data, error, isCurrent } = useDocument("view/stream/changes", { ...to, base_name: from.name, base_tenant: from.tenant, base_at: from.at });
  if (!isCurrent) return html`<${Pending} error=${error} />`;
  return data.rows.length ? html`<${Difference} changes=${data} titles=${["Baseline", "Current"]} />` : html`<p class="hint">The values are equal.</p>`;
}

function Revisions({ stream, onPick }) {
  const unreadable = stream.unreadable.map((revision) => ({ revision, type: "unreadable", isDamaged: true }));
  return html`
    <${Sideways} label="Revisions diagram" follow=".current" moment=${stream.at}>
      <ol class="chain">
        ${[...stream.revisions, ...unreadable].sort((one, other) => one.revision - other.revision).map((each) => html`
          <li key=${each.revision}>
            <button class="link ${each.revision === stream.at ? "current" : ""} ${each.isDamaged ? "bad tinted" : ""}"
              onClick=${() => onPick(each.revision)} title=${each.time && moment(each.time)}>
              <small>revision ${count(each.revision)}</small><b><bdi>${each.type}</bdi></b><small>${each.detail ?? NONE}</small>
            </button>
            ${each.checkpoint && html`<${Badge} state="checkpoint" tone="ask" />`}
          </li>`)}
      </ol>
    <//>`;
}

function Compensate({ stream, onClose }) {
  const { name, tenant, head } = stream;
  return html`
    <${Confirm} title="Compensate revision ${head}" verb="Compensate" onClose=${onClose}
      onConfirm=${() => post("api/stream/compensate", { name, tenant, expect: head })}>
      <p>This appends the inverse of the last change as revision ${head + 1}. History is kept, and no effect is undone.</p>
      <${Difference} changes=${stream.difference} isUndone />
    <//>`;
}

// Verifies again after a write, when damage appears, and as the answer ages. One check runs at a time.
function useVerification(name, tenant, latest) {
  const [asked, setAsked] = useState(0);
  const [version, setVersion] = useState();
  const wanted = latest && JSON.stringify([latest.head, latest.first, latest.damage, latest.blocked, asked]);
  const found = useDocument("api/stream/verify", { name, tenant }, { version, skip: !version });
  useLayoutEffect(() => {
    if (!version || found.isCurrent || found.error) setVersion(wanted);
  });
  useEffect(() => {
    const timer = setTimeout(() => setAsked(asked + 1), MOST_AGE_MS);
    return () => clearTimeout(timer);
  }, [asked]);
  return { ...found, again: () => setAsked(asked + 1) };
}

function Verification({ found: { data, error }, latest }) {
  const damage = data?.damage ?? latest.damage;
  if (damage) {
    const cover = latest.kind === "state" && !latest.blocked && "A sound checkpoint lies past it, so the latest value can still be read. ";
    return html`<${Notice}><b>Damaged:</b> ${damage}<p>${cover}Restore a backup, or import an export.</p><//>`;
  }
  if (!data || error) return html`<${Notice} tone=${error ? "bad" : "plain"}>${error ?? "Verifying the whole history…"}<//>`;
  return html`
    <${Notice} tone=${data.notes.length ? "warn" : "good"}>
      <b>Verified:</b> ${plural(data.events, "event")}, up to revision ${count(data.revision)}.
      ${latest.head > data.revision && " Verifying the later ones…"}${data.notes.map((note) => html`<p>${note}</p>`)}
    <//>`;
}

function Contents({ stream }) {
  const { event, difference, projections } = stream;
  if (stream.kind === "state") {
    return html`
      <${Panel} title="Value" hint="at revision ${count(stream.at)}"><${Value} value=${stream.value} label="Value" /><//>
      <${Panel} title="Difference" hint="from the revision before">
        ${difference?.rows.length ? html`<${Difference} changes=${difference} />` : html`<p class="hint">${difference ? "Nothing changed." : "The revision before cannot be read."}</p>`}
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
  const { read_only, store_id } = useContext(About);
  const [undoing, setUndoing] = useState(null);
  const { data: latest, error } = useDocument("view/stream", { name, tenant }, { live: true });
  const player = usePlayer({ first: latest?.first ?? 0, last: latest?.head ?? 0, pace: "transitions", canBeLive: true });
  const past = usePast("view/stream", { name, tenant }, player);
  const verification = useVerification(name, tenant, latest);
  useTitle(name);
  if (!latest || !store_id) return html`<${Pending} error=${error} />`;

  const stream = past.data ?? latest;
  const { revisions } = stream;
  const whyNot = read_only ? "This desk is read-only." : latest.cannot_compensate;
  const isDamaged = Boolean(verification.data?.damage ?? latest.damage);
  const isState = latest.kind === "state";
  const point = { name, tenant: latest.tenant, at: stream.at };
  const value = json(stream.value);
  const snapshot = [
    ["Status", stream.blocked ? `blocked: ${stream.blocked}` : isDamaged ? "readable at this revision, in a damaged history" : "readable"],
    ["Last change", revisions.find((each) => each.revision === stream.at)?.type ?? NONE],
    isState && ["Value", value.length > 300 ? `${value.slice(0, 300)}…` : value],
    ["Checkpoints drawn", revisions.filter((each) => each.checkpoint).map((each) => each.revision).join(", ") || "none"],
  ];
  const steps = revisions.map((each) => ({ when: `rev ${each.revision}`, title: each.type, detail: [each.detail, each.id].filter(Boolean).join(" · "), tone: each.checkpoint ? "ask" : "plain" }));
  return html`
    <div class="stack">
      <div class="heading">
        <div>
          <${BackLink} view="streams">State<//>
          <h1><bdi>${name}</bdi> ${(latest.blocked || isDamaged) && html`<${Badge} state=${latest.blocked ? "blocked" : "damaged"} tone="bad" />`}</h1>
          <p class="hint">${latest.kind} · tenant <bdi>${latest.tenant}</bdi>${latest.pruned_to && ` · pruned up to revision ${count(latest.pruned_to)}`}</p>
        </div>
        <div class="cluster">
          <button onClick=${verification.again}>Verify again</button>
          ${isState && player.isLive && html`
            <button disabled=${Boolean(whyNot)} onClick=${() => setUndoing(latest)}>Compensate…</button>`}
        </div>
      </div>
      ${isState && player.isLive && whyNot && html`<p class="hint">It cannot be compensated now. ${whyNot}</p>`}
      ${error ? html`<${Notice}>${error}<//>` : html`<${Verification} found=${verification} latest=${latest} />`}
      <${Playback} player=${player} position="Revision ${count(player.at)}" topic="state" store=${store_id} subject="${latest.tenant}/${name}"
        settings=${[["Stream", name]]} snapshot=${snapshot} steps=${steps} isBehind=${stream.at !== player.at} fault=${past.error}
        comparison=${isState && !stream.blocked ? { point, replaces: "Value", Changes: SinceBaseline } : null}
        loadHistory=${async () => ({ settings: { name, tenant: latest.tenant }, ...(await get("view/stream/history", { name, tenant })) })}>
        <${Panel} title="Revisions" hint="pick one to inspect it">
          ${revisions.length + stream.unreadable.length ? html`<${Revisions} stream=${stream} onPick=${player.seek} />` : html`<p class="hint">No change to show here.</p>`}
        <//>
        ${stream.blocked
          ? html`<${Notice}>No value is shown at this revision. ${stream.blocked}<//>`
          : html`<div class="pair"><${Contents} stream=${stream} /></div>`}
      <//>
      ${undoing && html`<${Compensate} stream=${undoing} onClose=${() => setUndoing(null)} />`}
    </div>`;
}
