// The lab. The server computes each experiment with the production rules; this only plays the frames back.
import { useDocument } from "./api.js";
import * as retryGuard from "./lab-retry-guard.js";
import * as stateReplay from "./lab-state-replay.js";
import { Pending, Select, useTitle } from "./parts.js";
import { Playback } from "./playback.js";
import { usePlayer } from "./player.js";
import { amend, link } from "./route.js";
import { Scene, snapshotOf } from "./scene.js";
import { html } from "./ui.js";

const DRAWINGS = {
  "retry-guard": retryGuard,
  "state-replay": stateReplay,
  "stalled-tool": { Diagram: ({ frame, length }) => html`<${Scene} run=${frame} length=${length} />`, snapshotOf },
};

function Experiment({ about, given }) {
  const chosen = Object.fromEntries(about.settings.map(({ name, choices, default: usual }) =>
    [name, Object.hasOwn(choices, given[name]) ? given[name] : usual]));
  const applies = (setting) => Object.entries(setting.needs).every(([name, value]) => chosen[name] === value);
  const { data, error, isCurrent } = useDocument(`view/lab/${about.name}`, chosen);
  const last = isCurrent ? data.final.at : 0;
  const player = usePlayer({ first: 0, last, pace: about.pace, stops: data?.steps.map((step) => step.at), settings: chosen });
  const { Diagram, snapshotOf } = DRAWINGS[about.name];
  const isTimed = about.pace === "seconds";
  const frame = data?.frames.findLast((each) => each.at <= player.at);
  const steps = data?.steps.filter((step) => step.at <= player.at).map((step) => ({ ...step, when: isTimed ? `${step.at} s` : step.at }));
  return html`
    <section class="panel settings" aria-label="Settings">
      ${about.settings.map((setting) => html`
        <${Select} label=${setting.label} value=${chosen[setting.name]} choices=${Object.entries(setting.choices)} disabled=${!applies(setting)}
          onChange=${(value) => amend("lab", { ...given, experiment: about.name, [setting.name]: value })} />`)}
    </section>
    ${!data || error ? html`<${Pending} error=${error} />` : html`
      <${Playback} player=${player} position=${isTimed ? `${player.at} s` : `Transition ${player.at}`} topic=${about.name} subject=${about.title}
        settings=${about.settings.filter(applies).map(({ name, label, choices }) => [label, choices[chosen[name]]])}
        snapshot=${snapshotOf(frame)} steps=${steps} loadHistory=${() => data}>
        <${Diagram} frame=${frame} step=${steps.at(-1)} length=${data.final.at} />
      <//>`}
    <div class="pair small-print">
      <p><b>What it models.</b> ${about.models}</p>
      <p><b>What it does not prove.</b> ${about.does_not_prove}</p>
    </div>`;
}

export default function Lab({ parameters }) {
  const { data, error } = useDocument("view/lab");
  const about = data?.experiments.find((each) => each.name === parameters.experiment) ?? data?.experiments[0];
  useTitle(about?.title ?? "Lab");
  if (!data) return html`<${Pending} error=${error} />`;
  return html`
    <div class="stack">
      <div class="heading"><div><h1>Lab</h1><p class="hint">Failures to try out, decided by the same rules as your runs. Nothing here touches your store.</p></div></div>
      <nav class="experiments" aria-label="Experiments">
        ${data.experiments.map((each) => html`
          <a href=${link("lab", { experiment: each.name })} aria-current=${each === about ? "true" : null}>
            <b>${each.title}</b><small>${each.question}</small></a>`)}
      </nav>
      <${Experiment} key=${about.name} about=${about} given=${parameters} />
    </div>`;
}
