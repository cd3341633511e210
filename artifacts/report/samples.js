"use strict";
const GROUPS_AT_ONCE = 20;
const samples = JSON.parse(document.getElementById("samples").textContent);
const form = document.querySelector("form");
const main = document.querySelector("main");
const more = document.getElementById("more");
let waiting = [];

// `append` makes a text node of a string, so nothing of the user's is ever parsed as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function responseCard(sample) {
  const facts = [sample.reward === null ? "No reward" : `Reward ${sample.reward}`];
  facts.push(...sample.parts.map(([name, score]) => `${name} ${score}`));
  if (sample.right) facts.push("right");
  if (sample.cut_off) facts.push("cut off");
  const card = element("article", sample.right ? "right" : "", element("div", "heading", facts.join(" · ")));
  if (sample.error) card.append(element("pre", "failure", sample.error));
  for (const [role, text] of sample.messages) card.append(element("div", "heading", role), element("pre", "", text));
  if (!sample.messages.length) card.append(element("pre", "", sample.response ?? ""));
  return card;
}

function groupSection(group) {
  const [first] = group;
  const follow = element("button", "", "This prompt through training");
  follow.onclick = () => {
    form.reset();
    form.elements.row.value = first.row;
    show();
    scrollTo(0, 0);
  };
  const title = [`Step ${first.step}`, `row ${first.row}`, first.source, first.kind].filter(Boolean).join(" · ");
  const best = group.toSorted((one, other) => (other.reward ?? -1e300) - (one.reward ?? -1e300));
  return element(
    "section",
    "",
    element("h2", "", `${title} `, follow),
    element("pre", "", first.prompt ?? ""),
    element("pre", "heading", `Gold answer: ${first.answer}`),
    element("div", "responses", ...best.map(responseCard)),
  );
}

function isWithin(value, low, high) {
  return (low === "" || (value !== null && value >= +low)) && (high === "" || (value !== null && value <= +high));
}

function show() {
  const wanted = Object.fromEntries(new FormData(form));
  const has = (text) => (text ?? "").toLowerCase().includes(wanted.text.toLowerCase());
  const found = samples.filter(
    (each) =>
      isWithin(each.step, wanted.fromStep, wanted.toStep) &&
      isWithin(each.reward, wanted.fromReward, wanted.toReward) &&
      isWithin(each.row, wanted.row, wanted.row) &&
      (!wanted.source || each.source === wanted.source) &&
      (!wanted.label || (each.answer ?? "").toLowerCase() === wanted.label.toLowerCase()) &&
      [each.prompt, each.response, ...each.messages.flat()].some(has),
  );
  waiting = [...Map.groupBy(found, (each) => `${each.step} ${each.group}`).values()];
  document.getElementById("count").textContent = `${found.length} responses in ${waiting.length} groups`;
  main.replaceChildren();
  showMore();
}

function showMore() {
  main.append(...waiting.splice(0, GROUPS_AT_ONCE).map(groupSection));
  more.hidden = !waiting.length;
}

for (const source of new Set(samples.map((each) => each.source).filter(Boolean))) {
  form.elements.source.add(new Option(source, source));
}
form.oninput = show;
form.onreset = () => setTimeout(show);
form.onsubmit = (event) => event.preventDefault();
more.onclick = showMore;
show();
