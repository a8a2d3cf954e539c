// Rewind and undo. Each dialog shows the preview that the command prints, and acts only on the revision that it showed.
import { post, useDocument } from "./api.js";
import { Confirm } from "./dialog.js";
import { plural, reasonOf, toneOf, withDigits } from "./format.js";
import { Badge, Notice, Panel, Pending, Select } from "./parts.js";
import { runLink } from "./route.js";
import { html, useState } from "./ui.js";

const Lines = ({ label, lines }) => html`
  <ul class="long lines" aria-label=${label} tabindex=${lines.length > 6 ? 0 : null}>${lines.map((line) => html`<li><bdi>${withDigits(line)}</bdi></li>`)}</ul>`;

// Gives the preview, if it is the one for `ask`; its drawing; and the action. A refused action loads it again.
function usePreview(path, ask, skip) {
  const [version, setVersion] = useState(0);
  const { data, error, isCurrent } = useDocument(`${path}/preview`, ask, { skip, version });
  const preview = isCurrent && !error ? data : null;
  const drawn = skip ? null : !preview ? html`<${Pending} error=${error} />` : preview.sections.map(({ title, lines, sends }) => html`
    <${Notice} tone=${sends ? "warn" : "plain"}><b>${title}</b><${Lines} label=${title} lines=${lines} /><//>`);
  const send = () => post(path, { ...ask, revision: preview.revision }).catch((refusal) => {
    setVersion(version + 1);
    throw refusal;
  });
  return [preview, drawn, send];
}

const sendsAny = (preview) => preview?.sections.some((each) => each.sends);

export function Rewind({ run: { id, tenant }, call: given = "", onClose }) {
  const [call, setCall] = useState(given);
  const { data, error } = useDocument("view/run/calls", { id, tenant }, { skip: given !== "" });
  const [preview, drawn, send] = usePreview("view/run/rewind", { id, tenant, call }, call === "");
  return html`
    <${Confirm} title=${given ? `Rewind to before call ${given}` : "Rewind this run"} verb="Rewind" dismiss="Close" isWide isReady=${Boolean(preview)} onConfirm=${send} onClose=${onClose}>
      <p>Run <b><bdi>${id}</bdi></b> goes back to just before the call, and goes on from there. Nothing is undone. An effect that is not named here is sent as usual, if the run calls it.</p>
      ${!given && (!data ? html`<${Pending} error=${error} />` : html`
        <${Select} label="Rewind to before" value=${call} choices=${[["", "Choose a call"], ...data.calls]} onChange=${(number) => setCall(number && Number(number))} />
        ${data.earlier > 0 && html`<p class="hint">For one of the ${plural(data.earlier, "earlier call")}, open it in the timeline.</p>`}`)}
      ${drawn}
    <//>`;
}

export function Undo({ run: { id, tenant }, onClose }) {
  const [preview, drawn, send] = usePreview("view/run/undo", { id, tenant });
  const follow = async () => void (location.hash = runLink(await send()));
  return html`
    <${Confirm} title="Undo this run" verb="Undo the run" dismiss="Close" isRisky isWide isReady=${Boolean(preview) && !preview.is_idle} onConfirm=${follow} onClose=${onClose}>
      <p>A linked run reverses the effects of <b><bdi>${id}</bdi></b>. This run then cannot be retried or rewound, and its id cannot be used again.</p>
      ${drawn}
      ${preview && !preview.is_idle && html`
        <p class="hint">${!sendsAny(preview) && html`<b>Nothing will be reversed as it stands. </b>`}An undo that has been declared since an effect was sent counts as well.</p>`}
    <//>`;
}

export const isRewoundApproval = (need) => need.name === "rewound" && need.call === 0; // Surefoot's own has no call

const Side = ({ title, children }) => html`<div class="stack tight" role="group" aria-label=${title}><h3>${title}</h3>${children}</div>`;

export function OldAndNew({ details: { effect, applied, new: asked } }) {
  const call = (text, run) => html`<pre class="value">${effect}(${withDigits(text)})</pre><small>in run <bdi>${run}</bdi></small>`;
  return html`
    <div class="pair">
      <${Side} title="Already applied">
        ${applied.map((each) => html`${call(each.arguments, each.run)}${each.result && html`<small>returned <code>${withDigits(each.result)}</code></small>`}`)}
      <//>
      <${Side} title="New, and not sent yet">${call(JSON.stringify(asked.arguments), asked.run)}<//>
    </div>`;
}

// What a rewind or an undo has left, and the link between a run and its undo.
export function Aftermath({ run }) {
  const linked = (other) => html`<a href=${runLink(other)}><bdi>${other.id}</bdi></a>`;
  const list = (title, hint, lines) => lines?.length > 0 && html`<${Panel} title=${title} hint=${hint}><${Lines} label=${title} lines=${lines} /><//>`;
  return html`
    ${run.undo && html`
      <${Notice} tone=${toneOf(run.undo.status) === "bad" ? "bad" : "plain"}>
        Its undo is run ${linked(run.undo)} ${run.undo.status && html`<${Badge} state=${run.undo.status} />`}
        ${run.undo.reason && html`<p>${withDigits(reasonOf(run.undo))}</p>`}
      <//>`}
    ${run.undoes && html`<${Notice} tone="plain">This is the undo of run ${linked(run.undoes)}.<//>`}
    ${list("Still applied", "not reversed by this undo", run.still_applied)}
    ${list("Unclaimed receipts", "applied before a rewind; the same call gets its receipt, and sends nothing", run.unclaimed_lines)}`;
}
