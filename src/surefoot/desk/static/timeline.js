// A run's calls and attempts against time.
import { CallDetails } from "./call.js";
import { offset, progress, span, toneOf, words } from "./format.js";
import { Sideways } from "./parts.js";
import { makeScale } from "./scale.js";
import { html, useState } from "./ui.js";

const LEGEND = ["heartbeat", "progress", "deadline", "stall", "crash", "stale result"];
const ENDED = ["succeeded", "failed", "cancelled"];

// When the attempt will count as stalled, or did.
function deadlineOf(call, attempt, now) {
  if (attempt.stalled_at != null) return attempt.stalled_at;
  const isLive = attempt.state === "running" && attempt.deadline != null;
  return isLive ? now - (call.progress_age ?? now - attempt.began) + attempt.deadline : null;
}

function Lane({ call, attempt, scale, run }) {
  const { now, created } = run;
  const across = (from, to) => ({ left: `${scale.place(from)}%`, width: `${scale.place(to) - scale.place(from)}%` });
  const mark = (kind, time, remark = "") => html`
    <i class="mark ${kind.split(" ")[0]}" style=${{ left: `${scale.place(time)}%` }} title="${kind} at ${offset(time - created)} ${remark}" />`;
  if (!attempt) {
    const end = call.ended ?? (call.state === "waiting" ? now : call.began);
    return html`<div class="lane"><i class="bar hollow ${toneOf(call.state)}" style=${across(call.began, end)} /></div>`;
  }
  const end = attempt.ended ?? now;
  const deadline = deadlineOf(call, attempt, now);
  const tone = attempt.stale ? "plain" : attempt.state === "not_applied" ? "warn" : toneOf(attempt.state);
  const title = `Attempt ${attempt.number}: ${attempt.stale ? "stale" : words(attempt.state)}, ${span(end - attempt.began)}`;
  return html`
    <div class="lane">
      <i class="bar ${tone}" style=${across(attempt.began, end)} title=${title} />
      ${deadline != null && deadline <= end && html`<i class="bar stall" style=${across(deadline, end)} title="No progress" />`}
      ${deadline != null && deadline <= scale.end && mark("deadline", deadline)}
      ${call.marks.filter((each) => each.attempt === attempt.number).map((each) => mark(each.kind, each.time, progress(each)))}
      ${attempt.stale && mark("stale result", end)}
      ${attempt.gave_up === "lost" && run.crashes.includes(end) && mark("crash", end)}
    </div>`;
}

function Call({ call, scale, run }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    <div class=${call.rewound ? "call rewound" : "call"}>
      <button class="label" aria-expanded=${isOpen} onClick=${() => setOpen(!isOpen)}>
        <b><bdi>${call.name}</bdi></b>
        <small>${call.kind} ${call.call} · ${call.rewound && "rewound · "}<span class="tinted ${toneOf(call.state)}">${words(call.state)}</span></small>
      </button>
      <div class="lanes">
        ${(call.attempts.length ? call.attempts.slice(-12) : [null]).map((attempt) => html`
          <${Lane} call=${call} attempt=${attempt} scale=${scale} run=${run} />`)}
      </div>
      ${isOpen && html`<${CallDetails} call=${call} />`}
    </div>`;
}

function scaleFor(run, length) {
  const times = run.calls.flatMap((call) => [
    call.began,
    call.ended,
    ...call.attempts.flatMap((attempt) => [attempt.began, attempt.ended, attempt.stalled_at]),
    ...call.marks.filter((mark) => mark.kind === "progress").map((mark) => mark.time),
  ]);
  const { first, last, total } = run.paging;
  if (first === 1) times.push(run.created);
  const isMoving = !ENDED.includes(run.status) && run.calls.some((call) => ["running", "stalled", "waiting"].includes(call.state));
  if (last === total) times.push(isMoving ? run.now : run.latest, ...run.crashes.filter((time) => time >= Math.min(...times)));
  const known = times.filter((time) => time != null);
  const [start, latest] = [Math.min(...known), Math.max(...known)];
  const deadlines = run.calls.flatMap((call) => call.attempts.map((attempt) => deadlineOf(call, attempt, run.now)));
  const near = deadlines.filter((time) => time > latest && time - latest < 2 * (latest - start));
  const end = length ? run.created + length : Math.max(latest, ...near);
  return { ...makeScale([...known, end], run.created, !length), start, end };
}

// With `length` the axis is fixed, so that its extent says nothing of how a modelled run will end.
export function Timeline({ run, length }) {
  const scale = scaleFor(run, length);
  const at = (time) => ({ left: `${scale.place(time)}%` });
  const crashes = run.crashes.filter((time) => time >= scale.start && time <= scale.end);
  return html`
    <${Sideways} label="Timeline diagram" follow=".now" moment=${run.now}>
      <div class="timeline">
        <div class="backdrop" aria-hidden="true">
          ${scale.ticks.map((time) => html`<i class="tick" style=${at(time)}><span>${offset(time - run.created, 3)}</span></i>`)}
          ${scale.folds.map(({ from, to }) => html`
            <i class="fold" style=${{ ...at(from), width: `${scale.place(to) - scale.place(from)}%` }}><span>${span(to - from)} folded</span></i>`)}
          ${crashes.map((time) => html`<i class="lost" style=${at(time)} />`)}
          ${length && html`<i class="now" style=${at(run.now)} />`}
        </div>
        ${run.calls.map((call) => html`<${Call} key=${call.call} call=${call} scale=${scale} run=${run} />`)}
        ${!run.calls.length && html`<div class="call"><span class="label hint">No call yet</span></div>`}
      </div>
    <//>
    <ul class="legend" aria-label="Legend">${LEGEND.map((kind) => html`<li><i class="mark ${kind.split(" ")[0]}" />${kind}</li>`)}</ul>`;
}
