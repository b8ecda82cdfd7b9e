"use strict";

// Model text enters the page through textContent alone.
function element(tag, className, text) {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text ?? "";
  return node;
}

function message([role, text]) {
  const body = element("pre", role === "model" ? "model" : "", text);
  const folded = role === "system";
  const box = element(folded ? "details" : "div", "");
  box.append(element(folded ? "summary" : "div", "role", role), body);
  return box;
}

const short = (number) => (number === null ? "none" : Number(number.toPrecision(4)));

function card(trace, title, style) {
  const box = element("div", `side ${style}`);
  box.append(element("h3", "", title));
  box.append(...[...(trace.prompt ?? []), ...trace.turns].map(message));
  box.append(element("p", "caption", trace.numbers));
  box.append(...trace.facts.map(([key, value]) => element("div", "caption", `${key}: ${value}`)));
  return box;
}

function side(data, question, name, won) {
  return card(question.traces[name], `${name}: ${data.metric} ${short(question.scores[name])}`, won ? "won" : "");
}

// Pages through a list, and returns the function that sets the list.
function pager(root, draw) {
  const form = root.querySelector("form");
  const { previous, next, position } = form.elements;
  let items = [];
  let index = 0;

  function show() {
    position.value = `${items.length ? index + 1 : 0} of ${items.length}`;
    previous.disabled = index === 0;
    next.disabled = index >= items.length - 1;
    root.querySelector(".question").replaceChildren(...(items.length ? draw(items[index]) : []));
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  previous.addEventListener("click", () => { index -= 1; show(); });
  next.addEventListener("click", () => { index += 1; show(); });
  return (matches) => { items = matches; index = 0; show(); };
}

function browse(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const form = root.querySelector("form");
  const { left, right, winner, search } = form.elements;
  const lead = (question) => Math.sign(data.sign * (question.scores[left.value] - question.scores[right.value]));
  const disagree = (question) =>
    [left, right].every(({ value }) => Object.hasOwn(question.traces, value)) &&
    Math.abs(question.scores[left.value] - question.scores[right.value]) > 1e-9;
  const text = (question) =>
    [question.id, question.prompt, question.traces[left.value].turns, question.traces[right.value].turns]
      .flat(2).join(" ").toLowerCase();
  const page = pager(root, (question) => {
    const sides = element("div", "sides");
    sides.append(side(data, question, left.value, lead(question) > 0), side(data, question, right.value, lead(question) < 0));
    const heading = element("h3", "", `${question.id} · ${question.dataset} · seed ${question.seed}`);
    return [heading, ...question.prompt.map(message), sides];
  });

  function filter() {
    const held = data.questions.filter(disagree);
    const pair = [left.value, right.value];
    const total = data.totals
      .filter(([a, b]) => pair[0] !== pair[1] && pair.includes(a) && pair.includes(b))
      .reduce((sum, [, , count]) => sum + count, 0);
    root.querySelector(".count").textContent =
      `Disagreements on ${data.metric}, over all seeds: ${total.toLocaleString("en")}.` +
      (held.length < total ? ` To stay small, this page holds a sample of ${held.length.toLocaleString("en")}.` : "");
    page(held.filter(
      (question) => [0, lead(question)].includes(Number(winner.value)) && text(question).includes(search.value.toLowerCase()),
    ));
  }

  for (const select of [left, right]) select.append(...data.policies.map((name) => new Option(name, name)));
  right.selectedIndex = 1;
  form.addEventListener("input", filter);
  filter();
}

function browseRollouts(root) {
  const groups = JSON.parse(root.querySelector("script").textContent);
  const form = root.querySelector("form");
  const { run, step, search } = form.elements;
  const options = (values) => [...new Set(values)].map((value) => new Option(value, value));
  const text = (group) => [group.id, group.prompt, ...group.episodes.map(({ turns }) => turns)].flat(2).join(" ").toLowerCase();
  const page = pager(root, (group) => {
    const sides = element("div", "sides");
    for (const episode of group.episodes) {
      const title = `reward ${short(episode.reward)} · advantage ${short(episode.advantage)}`;
      sides.append(card(episode, title, ["", "level", "won"][Math.sign(episode.advantage) + 1]));
    }
    return [element("h3", "", `${group.id} · step ${group.step}`), ...group.prompt.map(message), sides];
  });

  function filter() {
    const own = groups.filter((group) => group.run === run.value);
    const chosen = step.value;
    step.replaceChildren(...options(["any", ...own.map((group) => String(group.step))]));
    step.value = own.some((group) => String(group.step) === chosen) ? chosen : "any";
    page(own.filter((group) => ["any", String(group.step)].includes(step.value) && text(group).includes(search.value.toLowerCase())));
  }

  run.append(...options(groups.map((group) => group.run)));
  form.addEventListener("input", filter);
  filter();
}

document.querySelectorAll(".browser").forEach(browse);
document.querySelectorAll(".rollouts").forEach(browseRollouts);
