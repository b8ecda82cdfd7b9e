"""`report.html` in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ablate.report.publish import publish
from ablate.report.traces import sample_rollouts
from tests.report.studies import answers

ATTACK = "</script><img src=x onerror='document.title=1'><script>document.title=1</script>"


@pytest.fixture
def open_page(require):
    """Opens a study's page offline. The test fails on any error in it, or any request for another file."""
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not installed")
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.endswith("report.html") or faults.append(request.url))

        def visit(study):
            page.goto((study.path / "report.html").as_uri())
            return page

        yield visit
    assert faults == []


def test_the_browser_sets_two_arms_side_by_side_where_they_disagree(build, open_page):
    build.arm("a", [[1, 1, 0, 0, 1]], text="alpha").arm("b", [[1, 0, 1, 0, 0]], text="beta")
    build.arm(ATTACK, [[1, 1, 0, 1, 1]], text=ATTACK)
    publish(build.study)
    page = open_page(build.study)
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 0)") == [True]
    expect(page.locator(".main tbody tr").nth(2)).to_contain_text(ATTACK)
    expect(page.locator("output")).to_have_text("1 of 3")
    expect(page.locator(".count")).not_to_contain_text("sample")

    page.select_option("[name=winner]", "-1")
    expect(page.locator(".question > h3")).to_contain_text("q2")
    expect(page.locator(".side pre.model")).to_have_text(["alpha scoring 0", "beta scoring 1"])
    expect(page.locator(".side.won h3")).to_have_text("b: em 1")

    page.select_option("[name=winner]", "1")
    page.get_by_label("Next question").click()
    expect(page.locator("output")).to_have_text("2 of 2")
    page.fill("[name=search]", "Q4?")
    expect(page.locator("output")).to_have_text("1 of 1")

    page.fill("[name=search]", "")
    page.select_option("[name=winner]", "0")
    page.select_option("[name=right]", index=2)
    expect(page.locator(".side pre.model").last).to_have_text(f"{ATTACK} scoring 1")
    assert page.title() == "demo"


def keep_trajectories(build, steps, text):
    for run in build.study.plan.runs:
        for step in range(1, steps + 1):
            episodes = [
                {"id": f"q{group}", "group": group, "prompt": "Go.", "reward": reward, "advantage": gain}
                | {"turns": [{"text": f"{run.arm} {step} {text}"}], "components": {"em": reward}}
                for group, scored in enumerate([[(1, 0), (None, 0)], [(1, 0.5), (0, -0.5)]])
                for reward, gain in scored
            ]
            build.study.run_folder(run).trajectories.write(step, episodes)


def test_training_trajectories_are_browsed_by_run_and_step(build, open_page):
    keep_trajectories(build.arm("a", [0.5]).arm("b", [0.6]), 3, ATTACK)
    publish(build.study, figures=False)
    page = open_page(build.study)
    expect(page.locator("output")).to_have_text("1 of 6")
    expect(page.locator(".rollouts")).not_to_contain_text("holds a sample")
    page.select_option("[name=step]", "2")
    page.select_option("[name=run]", "b/seed42")
    expect(page.locator(".side pre.model")).to_have_text([f"b 2 {ATTACK}"] * 2)
    expect(page.locator(".side h3")).to_have_text(["reward 1 · advantage 0.5", "reward 0 · advantage -0.5"])
    page.get_by_label("Next group").click()
    expect(page.locator(".side.level h3").last).to_have_text("reward none · advantage 0")
    assert page.title() == "demo"


def test_a_sample_of_trajectories_fits_its_budget_and_spans_every_run(build):
    keep_trajectories(build.arm("a", [0.5]).arm("b", [0.6]), 40, "x" * 1000)
    found = sample_rollouts(build.report().tables[0].runs, budget=30_000)
    assert found.sampled and 20_000 < len(json.dumps(found.groups)) < 30_100
    for run in ("a/seed42", "b/seed42"):
        steps = [group["step"] for group in found.groups if group["run"] == run]
        assert (steps[0], steps[-1]) == (1, 40) and len(set(steps)) > 3


@pytest.mark.slow
def test_a_large_study_is_sampled_to_stay_under_ten_megabytes_and_says_so(build, open_page):
    for index, name in enumerate("abc"):
        build.arm(name, [answers(0.5, index, questions=600)], text="<答案> " * 1000)
    publish(build.study, figures=False)
    assert 4e6 < (build.study.path / "report.html").stat().st_size < 10e6
    page = open_page(build.study)
    for index in (1, 2):
        page.select_option("[name=right]", index=index)
        expect(page.locator(".count")).to_contain_text("holds a sample of")
        expect(page.locator(".side")).to_have_count(2)


def test_damaged_traces_are_named(build):
    run = build.arm("a", [[1, 0]]).run("b", 42, {100: [0, 1]})
    traces = build.study.cell_folder(run, run.cells[0]).traces_file
    traces.write_bytes(traces.read_bytes()[:-40])
    publish(build.study, figures=False)
    assert "Unreadable traces: b, seed 42, test" in (build.study.path / "report.html").read_text()
