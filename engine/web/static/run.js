// The page of one run.

import * as actions from "./actions.js";
import { get } from "./api.js";
import { conversation } from "./conversation.js";
import { h } from "./dom.js";
import { eventList, Feed } from "./events.js";
import { count, duration, moment, seconds } from "./format.js";
import { notices } from "./notices.js";
import { recordPanel, runPanel } from "./panel.js";
import { facts, pill, tabs } from "./parts.js";
import { href } from "./route.js";
import { timeline } from "./timeline.js";

const TALLIES = {
  llm_calls: "Model calls",
  input_tokens: "Tokens in",
  output_tokens: "Tokens out",
  total_tokens: "Tokens in all",
};

function crumbs({ id, parent, top }) {
  const links = [
    ["#", "Runs"],
    top !== id && top !== parent && [href({ run: top }), top],
    parent && [href({ run: parent }), parent],
  ].filter(Boolean);
  return h("nav.crumbs.inline", { "aria-label": "Above this run" }, links.map(([href, text], index) =>
    [h("a.clip", { href, "aria-keyshortcuts": index === links.length - 1 && "u" }, text), "/"]));
}

function heading(run) {
  const expected = run.waits.find((wait) => wait.kind === "receive" && wait.run_id === run.id)?.name;
  return h("div.title.inline", null,
    h("h1", null, run.agent),
    pill(run.status),
    h("span.mono.muted", null, run.id),
    !run.finished && h("div.inline.push", null,
      h("button", { onclick: () => actions.signal(run.id, expected), "aria-keyshortcuts": "s" }, "Signal"),
      h("button", { onclick: () => actions.cancel(run.id), "aria-keyshortcuts": "c" }, "Cancel")));
}

function summary(run) {
  // Tallies count the whole tree, so on a sub-agent's page they would mislead.
  const tallies = run.top === run.id ? run.tallies : {};
  const known = Object.keys(TALLIES).filter((name) => name in tallies);
  // A name with a colon is the agents' own bookkeeping.
  const others = Object.keys(tallies).filter((name) => !known.includes(name) && !name.includes(":"));
  return facts([
    ["Submitted", moment(run.created)],
    ["Duration", run.started && duration((seconds(run.finished) ?? run.now) - seconds(run.started))],
    ["Key", run.key && h("a", { href: href({ agent: run.agent, key: run.key }) }, run.key)],
    ["Priority", run.priority !== 0 && run.priority],
    ["Sub-agents", run.children > 0 && count(run.children)],
    ...known.map((name) => [TALLIES[name], count(tallies[name])]),
    ...others.map((name) => [name, count(tallies[name])]),
  ]);
}

/** The function that renders the page, which remembers what has been read and unfolded. */
export function runPage(id) {
  const choices = new Map();
  let feed;
  return async (params) => {
    const { tab, of, record } = params;
    const place = tab ? {} : { tree: JSON.stringify(Object.fromEntries(choices)), of, record };
    const run = await get("run", { run: id, ...place });
    // An id can be used again once its run has been pruned.
    if (feed?.created !== run.created) feed = new Feed(run);
    if (tab) await feed.read();
    const row = run.rows?.find((row) => row.run === of && String(row.index) === record);
    const talks = "llm_calls" in run.tallies || tab === "conversation";
    return h("div.stack", { key: id },
      crumbs(run),
      heading(run),
      summary(run),
      h("div.stack.notices", null, notices(run)),
      tabs(params, "tab", [["", "Timeline"], talks && ["conversation", "Conversation"], ["events", "Events"]].filter(Boolean)),
      h("div.split", null,
        !tab ? timeline(run, params, choices) : tab === "events" ? eventList(feed) : conversation(feed, run),
        run.record ? recordPanel(run.record, row, params) : runPanel(run)));
  };
}
