// The state-replay experiment's diagram: two workers, the state in memory, and the log.
import { NONE } from "./format.js";
import { Box, Lines, Stage } from "./lab-parts.js";
import { Badge } from "./parts.js";
import { html } from "./ui.js";

const at = (point) => (point ? `${point.value} at revision ${point.revision}` : NONE);
const signed = (delta) => (delta > 0 ? `+${delta}` : `${delta}`);

const Worker = ({ worker, active }) => html`
  <${Box} title="Worker ${worker.name}" remark="adds ${worker.increment}" isActive=${active === worker.name}>
    <${Lines} lines=${[["Read", at(worker.read)], ["Draft", worker.draft ?? NONE], ["State", html`<${Badge} state=${worker.state} />`]]} />
  <//>`;

const Chain = ({ entries, empty, badge }) => entries.length ? html`
  <ol class="chain">
    ${entries.map((entry) => html`
      <li><span class="link"><small>revision ${entry.revision}</small><b>${entry.value}</b><small>${entry.by} ${signed(entry.delta)}</small></span>${badge(entry)}</li>`)}
  </ol>` : html`<p class="hint">${empty}</p>`;

export function Diagram({ frame, step }) {
  const { workers, memory, active, checkpoint } = frame;
  const tone = memory?.value === frame.intended ? "good" : frame.is_settled ? "bad" : "";
  const scores = [["Intended", frame.intended], ["Actual", memory?.value ?? NONE, tone], ["Conflicts", frame.conflicts]];
  return html`
    <${Stage} step=${step} scores=${scores}>
      <div class="flow both-ways">
        <${Worker} worker=${workers[0]} active=${active} />
        <${Box} title="State in memory" isActive=${active === "memory"} isDown=${!memory}>
          <${Lines} lines=${[["Value", at(memory)], ["Checkpoint", at(checkpoint)], ["Status", html`<${Badge} state=${frame.status} />`]]} />
        <//>
        <${Worker} worker=${workers[1]} active=${active} />
      </div>
      <${Box} title="Committed log" remark=${frame.keeps_history ? "" : "not kept past a crash"} isActive=${active === "log"}>
        <${Chain} entries=${frame.log} empty="Nothing committed"
          badge=${(entry) => entry.revision === checkpoint?.revision && html`<${Badge} state="checkpoint" tone="ask" />`} />
      <//>
      ${frame.delivered.length > 0 && html`
        <${Box} title="Delivered copy" remark="as recovery received it" isActive=${active === "delivery"}>
          <${Chain} entries=${frame.delivered} badge=${(entry) => html`<${Badge} state=${entry.fate} tone=${{ applied: "good", refused: "bad" }[entry.fate] ?? "warn"} />`} />
        <//>`}
    <//>`;
}

export const snapshotOf = (frame) => [
  ["Intended", frame.intended],
  ["Actual", at(frame.memory)],
  ["Status", frame.status],
  ["Committed values", frame.log.map((entry) => entry.value).join(", ") || "none"],
  ["Conflicts", frame.conflicts],
  ["Checkpoint", at(frame.checkpoint)],
  ["Drafts", frame.workers.map((worker) => `${worker.name}: ${worker.draft ?? "none"}`).join(", ")],
  ["Delivered", frame.delivered.map((entry) => `revision ${entry.revision} ${entry.fate}`).join(", ") || NONE],
  ["Recovery error", frame.error ?? NONE],
];
