// One run at one moment: the timeline, and under it what the operator and the end user each know.
import { NONE, age, count, json, offset, progress, span, words } from "./format.js";
import { Badge, Facts, Panel } from "./parts.js";
import { Timeline } from "./timeline.js";
import { html } from "./ui.js";

const UPDATES_SHOWN = 8;
const SAYINGS = {
  accepted: () => "Accepted",
  continued: () => "Continued as new",
  started: ({ name, attempt }) => `${name} started${attempt > 1 ? " again" : ""}`,
  result: ({ name }) => `${name}: result accepted`,
  stalled: ({ name }) => `Warning: ${name} is making no progress`,
  progress: (update) => `${update.name}: ${progress(update)}`,
  emit: ({ name, data }) => `${name}: ${json(data).slice(0, 200)}`,
  gave_up: ({ name }) => `Gave up on ${name}`,
  signal: ({ name, message }) => `${name}: answered ${message}`,
  woke: ({ name }) => `${name}: the wait ended`,
  waiting: ({ name }) => `Waiting: ${name}`,
  unknown: () => "On hold: an outcome is unknown",
  end: ({ status, message }) => `Ended: ${status}${message && `. ${message}`}`,
};
const saying = (update) =>
  SAYINGS[update.kind]?.(update) ?? [update.name, words(update.kind), update.message].filter(Boolean).join(": ");

const units = ({ units, units_total }) => (units_total ? `${units} of ${units_total}` : `${count(units)} done`);

function Inspector({ inspector }) {
  const reported = progress(inspector.progress ?? {});
  const facts = [
    ["State", html`<${Badge} state=${inspector.state} />`],
    ["Attempt", inspector.attempt ? html`${inspector.attempt} <small><bdi>${inspector.call}</bdi></small>` : NONE],
    ["Work units", units(inspector)],
    ["Heartbeat age", age(inspector.heartbeat_age)],
    ["Progress age", age(inspector.progress_age)],
    ["Last report", reported || NONE],
  ];
  return html`<${Panel} title="Worker inspector" hint="what the operator sees"><div class="gauges"><${Facts} facts=${facts} /></div><//>`;
}

const Product = ({ product, created, tools }) => html`
  <${Panel} title="Product panel" hint="what the end user was told" tools=${tools}>
    <p class="says">The product says <${Badge} state=${product.says} /></p>
    <ol class="told">
      ${product.updates.slice(-UPDATES_SHOWN).map((update) => html`
        <li><span class="when">${offset(update.time - created)}</span><span>${saying(update)}</span></li>`)}
    </ol>
    ${!product.updates.length && html`<p class="hint">Nothing has been published.</p>`}
  <//>`;

export const Scene = ({ run, length, timelineTools, productTools }) => html`
  <${Panel} title="Timeline" hint="open a call for its details" tools=${timelineTools}><${Timeline} run=${run} length=${length} /><//>
  <div class="pair">
    <${Inspector} inspector=${run.inspector} />
    <${Product} product=${run.product} created=${run.created} tools=${productTools} />
  </div>`;

export function snapshotOf(run) {
  const attempts = run.calls.flatMap((call) => call.attempts);
  const marks = run.calls.flatMap((call) => call.marks);
  const tally = (items, test) => count(items.filter(test).length);
  return [
    ["Status", [run.status, run.reason].filter(Boolean).join(": ")],
    ["Ended after", run.product.updates.filter((each) => each.kind === "end").map((end) => span(end.time - run.created)).at(-1) ?? NONE],
    ["Calls", run.calls.slice(-4).map((call) => `${call.name} ${words(call.state)}`).join(", ") || "none"],
    ["Work units", units(run.inspector)],
    ["Attempts drawn", count(attempts.length)],
    ["Heartbeats drawn", tally(marks, (mark) => mark.kind === "heartbeat")],
    ["Stalls", tally(attempts, (attempt) => attempt.stalled_at != null)],
    ["Stale results", tally(attempts, (attempt) => attempt.stale)],
    ["Crashes", count(run.crashes.length)],
    ["The product says", run.product.says],
  ];
}
