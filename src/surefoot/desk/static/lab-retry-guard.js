// The retry-guard experiment's diagram: caller, guard and provider.
import { Box, Lines, Stage } from "./lab-parts.js";
import { Badge } from "./parts.js";
import { html } from "./ui.js";

export function Diagram({ frame, step }) {
  const { effects, answers, records, active } = frame;
  const scores = [["Intended", 1], ["Effects", effects.length, ["", "good"][effects.length] ?? "bad"], ["Provider calls", frame.calls]];
  return html`
    <${Stage} step=${step} scores=${scores}>
      <div class="flow">
        <${Box} title="Caller" remark="process ${frame.process}${frame.alive ? "" : ", killed"}" isActive=${active === "caller"} isDown=${!frame.alive}>
          <${Lines} empty="No answer yet" lines=${answers.map((each) => [`${each.id}, ${each.cents}`, html`<${Badge} state=${each.answer} tone=${each.tone} />`])} />
        <//>
        <${Box} title="Guard" remark="what it has recorded" isActive=${active === "guard"}>
          <${Lines} empty="Nothing recorded" lines=${records.map((each) => [each.id, html`<${Badge} state=${each.state} />`])} />
        <//>
        <${Box} title="Provider" remark="what really happened" isActive=${active === "provider"}>
          <${Lines} empty="Nothing paid" lines=${effects.map((each, index) => [each.receipt, html`<${Badge} state="${each.cents} cents" tone=${index ? "bad" : "good"} />`])} />
        <//>
      </div>
    <//>`;
}

export const snapshotOf = (frame) => [
  ["Effects", frame.effects.length],
  ["Provider calls", frame.calls],
  ["Lookups", frame.lookups],
  ["Process", `${frame.process}, ${frame.alive ? "alive" : "killed"}`],
  ["The guard holds", frame.records.map((each) => `${each.id}: ${each.state}`).join(", ") || "nothing"],
  ["The caller got", frame.answers.map((each) => each.answer).join(", ") || "nothing yet"],
];
