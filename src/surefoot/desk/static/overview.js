// The first screen: what needs a person and why, the last day, and the workers. `surefoot status` prints the same.
import { useDocument } from "./api.js";
import { STATUSES, clock, count, moment, plural, reasonOf, recent, toneOf } from "./format.js";
import { Badge, Empty, Notice, Panel, Pending, TenantChoice, useTitle } from "./parts.js";
import { amend, link } from "./route.js";
import { html } from "./ui.js";

const Counts = ({ counts, tenant }) => html`
  <nav class="counts" aria-label="Runs by status">
    ${STATUSES.map((status) => html`
      <a class=${counts[status] ? toneOf(status) : "none"} href=${link("runs", { show: status, tenant })}>
        <small>${status}</small>${" "}<b class="tinted">${count(counts[status])}</b></a>`)}
  </nav>`;

const Cause = ({ cause: { status, workflow, cause, runs, since, due }, tenant, now }) => html`
  <li>
    <a class="row" href=${link("runs", { show: status, workflow, cause, tenant })}>
      <span><${Badge} state=${status} /></span>
      <span class="name"><b>${plural(runs, "run")} of <bdi>${workflow}</bdi></b>${due > now && html`<small>The first wakes at ${recent(due, now)}</small>`}</span>
      <span class="reason">${reasonOf({ status, reason: cause })}</span>
      <time title=${moment(since)}>since ${recent(since, now)}</time>
    </a>
  </li>`;

function Chart({ chart: { start, step, series } }) {
  const statuses = Object.keys(series);
  const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
  const totals = series[statuses[0]].map((_, hour) => sum(statuses.map((status) => series[status][hour])));
  const most = Math.max(...totals);
  if (!most) return html`<p class="hint">No run ended or parked in the last ${totals.length} hours.</p>`;
  const column = (total, hour) => {
    const present = statuses.filter((status) => series[status][hour]);
    const said = `From ${clock(start + hour * step)}: ${present.map((status) => `${count(series[status][hour])} ${status}`).join(", ") || "none"}`;
    return html`
      <li title=${said} aria-label=${said}>
        ${present.map((status) => html`<i class="share ${status}" style=${{ height: `${(100 * series[status][hour]) / most}%` }} />`)}
        ${hour % 6 === 0 && html`<span aria-hidden="true">${clock(start + hour * step)}</span>`}
      </li>`;
  };
  return html`
    <small>${count(most)} an hour</small>
    <ol class="chart">${totals.map(column)}</ol>
    <ul class="legend">${statuses.map((status) => html`<li><i class="share ${status}" />${count(sum(series[status]))} ${status}</li>`)}</ul>`;
}

const Lines = ({ lines }) => html`
  <ul class="steps">${lines.map((line) => html`<li class=${line.is_worrying ? "warn" : "good"}><i class="dot" /><span>${line.text}</span></li>`)}</ul>`;

const Spending = ({ spent }) => Object.keys(spent).length > 0 && html`
  <${Panel} title="Spent" hint="by the runs that were active in the last day">
    <${Lines} lines=${Object.entries(spent).map(([workflow, amounts]) => ({
      text: `${workflow}: ${Object.entries(amounts).map(([unit, amount]) => `${amount.toLocaleString("en", { maximumFractionDigits: 12 })} ${unit}`).join(", ")}`,
    }))} />
  <//>`;

export default function Overview({ parameters: { tenant } }) {
  const { data, error } = useDocument("view/overview", { tenant }, { live: true });
  useTitle("Overview");
  if (!data) return html`<${Pending} error=${error} />`;
  const workers = data.workers.length ? data.workers : [{ text: "No worker is running.", is_worrying: true }];
  return html`
    <div class="stack">
      <div class="heading">
        <h1>Overview</h1>
        <${TenantChoice} tenant=${tenant} tenants=${data.tenants} onChange=${(tenant) => amend("overview", { tenant })} />
      </div>
      <${Notice}>${error}<//>
      <${Counts} counts=${data.counts} tenant=${tenant} />
      <section class="panel flush" aria-label="Needs a person">
        ${data.causes.length
          ? html`<header><h2>Needs a person</h2><span class="hint">by cause; open one to act on its runs together</span></header>
              <ul class="rows">${data.causes.map((cause) => html`<${Cause} cause=${cause} tenant=${tenant} now=${data.now} />`)}</ul>`
          : html`<${Empty} title="Nothing needs a person"><a href=${link("runs", { show: "all", tenant })}>See all runs</a><//>`}
      </section>
      ${data.more_causes > 0 && html`<p class="hint">And ${plural(data.more_causes, "more cause")}. <a href=${link("runs", { tenant })}>See the runs</a></p>`}
      <div class="pair">
        <${Panel} title="Ended or parked" hint="by the hour of each run's last change"><${Chart} chart=${data.chart} /><//>
        <${Panel} title="Workers"><${Lines} lines=${[...workers, ...data.backlog]} /><//>
      </div>
      ${data.limits.length > 0 && html`<${Panel} title="Limits"><${Lines} lines=${data.limits} /><//>`}
      ${data.schedules.length > 0 && html`<${Panel} title="Schedules"><${Lines} lines=${data.schedules} /><//>`}
      ${data.alerts.length > 0 && html`<${Panel} title="Alerts"><${Lines} lines=${data.alerts} /><//>`}
      <${Spending} spent=${data.chart.spent} />
    </div>`;
}
