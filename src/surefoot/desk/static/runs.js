// The list of runs. It opens on what needs a person.
import { useDocument } from "./api.js";
import { STATUSES, ago, count, labelsOf, moment, plural, reasonOf, toneOf } from "./format.js";
import { FIRST_PAGE, Narrow, Pager, useReturnPoint } from "./listing.js";
import { Many } from "./many.js";
import { Badge, Empty, Notice, Pending, useTitle } from "./parts.js";
import { link, query, runLink } from "./route.js";
import { About, html, useContext, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

// The feed is silent while nothing changes, but "2 min ago" must still move.
function useNow(data) {
  const [since, setSince] = useState(0);
  useEffect(() => {
    const arrived = performance.now();
    const timer = setInterval(() => setSince((performance.now() - arrived) / 1000), 5000);
    setSince(0);
    return () => clearInterval(timer);
  }, [data]);
  return data?.now + since;
}

function Filters({ parameters, show, counts = {} }) {
  const filter = (name, label, number) => html`
    <a class="filter ${number ? toneOf(name) : ""}" aria-current=${show === name ? "true" : null}
      href=${link("runs", { ...parameters, ...FIRST_PAGE, cause: null, show: name })}>
      ${STATUSES.includes(name) && html`<i class="dot" />`}${label}${number != null && html`${" "}<b>${count(number)}</b>`}
    </a>`;
  const strip = useRef();
  useLayoutEffect(() => void (strip.current.scrollLeft = strip.current.querySelector("[aria-current]")?.offsetLeft - 100), [show]); // on a phone
  const total = Object.values(counts).reduce((sum, each) => sum + each, 0);
  return html`
    <nav ref=${strip} class="filters" aria-label="Filter by status">
      ${filter("attention", "Needs a person")}${filter("all", "All runs", total)}<hr />
      ${STATUSES.map((status) => filter(status, status, counts[status] ?? 0))}
    </nav>`;
}

const Row = ({ run, now, showsTenant }) => html`
  <li>
    <a class="row" href=${runLink(run)}>
      <span><${Badge} state=${run.status} /></span>
      <span class="name"><b><bdi>${run.id}</bdi></b>
        <small><bdi>${run.workflow}</bdi>${showsTenant && html` · <bdi>${run.tenant}</bdi>`}${run.generation > 1 && ` · generation ${count(run.generation)}`}${labelsOf(run).map((label) => html` · <bdi>${label}</bdi>`)}</small></span>
      <span class="reason">${reasonOf(run)}</span>
      <time title=${moment(run.changed)}>${ago(run.changed, now)}</time>
    </a>
  </li>`;

function Nothing({ show, parameters }) {
  const everything = html`<a href=${link("runs", { ...parameters, ...FIRST_PAGE, cause: null, show: "all" })}>See all runs</a>`;
  if (parameters.search || parameters.workflow || parameters.label) return html`<${Empty} title="No run matches here">${show !== "all" && everything}<//>`;
  if (show === "attention") return html`<${Empty} title="Nothing needs a person">${everything}<//>`;
  return html`<${Empty} title=${show === "all" ? "No runs yet" : `No run is ${show}`}>Runs appear here as they happen.<//>`;
}

export default function Runs({ parameters }) {
  const { read_only } = useContext(About);
  const { search, workflow, label, cause, tenant, page } = parameters;
  const show = parameters.show ?? (search?.trim() || workflow || label ? "all" : "attention"); // a search looks everywhere unless told not to
  const chosen = show === "attention" ? { attention: 1 } : show === "all" ? {} : { status: show };
  const filters = { ...chosen, search, workflow, label, cause, tenant };
  const { data, error, isCurrent } = useDocument("api/runs", { ...filters, page }, { live: true });
  const now = useNow(data);
  const title = { attention: "Needs a person", all: "All runs" }[show] ?? `${show[0].toUpperCase()}${show.slice(1)} runs`;
  useTitle(title);
  useReturnPoint("runs", isCurrent);
  return html`
    <div class="with-side">
      <${Filters} parameters=${parameters} show=${show} counts=${data?.counts} />
      <div class="stack">
        <div class="heading">
          <div>
            <h1>${title}</h1>
            <p class="hint">${data && (data.workers ? `${plural(data.workers, "worker")} running` : "No worker is running")}</p>
          </div>
          <${Narrow} view="runs" parameters=${parameters} tenants=${data?.tenants} placeholder="Id, workflow, label=value or key" />
        </div>
        ${(workflow || cause) && html`
          <p class="hint">Only runs of <b><bdi>${workflow}</bdi></b>${cause && html`, with the cause <b>${reasonOf({ status: show, reason: cause })}</b>`}.
            ${" "}<a href=${link("runs", { ...parameters, ...FIRST_PAGE, workflow: null, cause: null })}>Show the others too</a></p>`}
        ${label && html`
          <p class="hint">Only runs with the label <b><bdi>${label}</bdi></b>.
            ${" "}<a href=${link("runs", { ...parameters, ...FIRST_PAGE, label: null })}>Show those without it too</a></p>`}
        ${!read_only && html`<${Many} key=${query(filters)} filters=${filters} hasRuns=${isCurrent && data.runs.length > 0} />`}
        ${!read_only && !chosen.status && isCurrent && data.runs.length > 1 && html`<p class="hint">To act on many at once, choose a status.</p>`}
        ${!data ? html`<${Pending} error=${error} />` : html`
          <${Notice}>${error}<//>
          <div class="panel flush">
            ${data.runs.length
              ? html`<ul class="rows" aria-label="Runs">${data.runs.map((run) => html`
                  <${Row} key=${runLink(run)} run=${run} now=${now} showsTenant=${data.tenants.length > 1} />`)}</ul>`
              : html`<${Nothing} show=${show} parameters=${parameters} />`}
          </div>
          <${Pager} view="runs" parameters=${parameters} next=${data.next} />`}
      </div>
    </div>`;
}
