// A captured result with its settings, shown beside the current one.
import { NONE } from "./format.js";
import { useKept } from "./kept.js";
import { Panel } from "./parts.js";
import { html } from "./ui.js";

function Rows({ title, baseline, current }) {
  const [then, now] = [baseline, current].map((facts) => new Map(facts.filter(Boolean)));
  return html`
    <tbody>
      <tr><th scope="col">${title}</th><th scope="col">Baseline</th><th scope="col">Current</th></tr>
      ${[...new Set([...then.keys(), ...now.keys()])].map((name) => html`
        <tr class=${then.get(name) === now.get(name) ? null : "differs"}>
          <th scope="row">${name}</th><td>${then.get(name) ?? NONE}</td><td>${now.get(name) ?? NONE}</td>
        </tr>`)}
    </tbody>`;
}

// With `comparison`, its `point` is captured too, and its `Changes` takes the place of the row named `replaces`.
export function Baseline({ topic, store = "", current, comparison }) {
  const [baseline, setBaseline] = useKept("sessionStorage", `baseline.${store}.${topic}`);
  const isCompared = baseline?.point && comparison;
  const rows = (facts) => facts.filter((fact) => !(isCompared && fact?.[0] === comparison.replaces));
  const tools = html`
    <button onClick=${() => setBaseline({ ...current, point: comparison?.point })}>${baseline ? "Replace baseline" : "Capture baseline"}</button>
    ${baseline && html`<button class="quiet" onClick=${() => setBaseline(null)}>Clear baseline</button>`}`;
  return html`
    <${Panel} title="Baseline" tools=${tools}>
      ${baseline
        ? html`<table class="compare">
            <${Rows} title="Settings" baseline=${baseline.settings} current=${current.settings} />
            <${Rows} title="Result" baseline=${rows(baseline.result)} current=${rows(current.result)} />
          </table>
          ${isCompared && html`<${comparison.Changes} from=${baseline.point} to=${comparison.point} />`}`
        : html`<p class="hint">Capture what is on screen. Then change a setting or the time, and compare the two here.</p>`}
    <//>`;
}
