// The list of states and streams.
import { useDocument } from "./api.js";
import { count } from "./format.js";
import { Narrow, Pager, useReturnPoint } from "./listing.js";
import { Badge, Empty, Notice, Pending, useTitle } from "./parts.js";
import { link } from "./route.js";
import { html } from "./ui.js";

const Row = ({ stream: { name, tenant, kind, revision, pruned_to } }) => html`
  <li>
    <a class="row" href=${link("stream", { name, tenant })}>
      <span><${Badge} state=${kind} tone=${kind === "state" ? "busy" : "plain"} /></span>
      <span class="name"><b><bdi>${name}</bdi></b><small><bdi>${tenant}</bdi></small></span>
      <span class="reason">${pruned_to && `pruned up to revision ${count(pruned_to)}`}</span>
      <time>revision ${count(revision)}</time>
    </a>
  </li>`;

export default function Streams({ parameters }) {
  const { search, tenant, page } = parameters;
  const { data, error, isCurrent } = useDocument("api/streams", { search, tenant, page }, { live: true });
  useTitle("State");
  useReturnPoint("streams", isCurrent);
  return html`
    <div class="stack">
      <div class="heading">
        <div><h1>State</h1><p class="hint">Each value is folded from a stream of changes. Open one to see it at any revision.</p></div>
        <${Narrow} view="streams" parameters=${parameters} tenants=${data?.tenants} placeholder="Search names" />
      </div>
      ${!data ? html`<${Pending} error=${error} />` : html`
        <${Notice}>${error}<//>
        <div class="panel flush">
          ${data.streams.length
            ? html`<ul class="rows" aria-label="Streams">${data.streams.map((stream) => html`<${Row} stream=${stream} />`)}</ul>`
            : html`<${Empty} title=${search ? "No stream matches" : "No state yet"}>What app.state and app.stream write appears here.<//>`}
        </div>
        <${Pager} view="streams" parameters=${parameters} next=${data.next} />`}
    </div>`;
}
