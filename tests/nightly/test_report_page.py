"""The report, with every section, in a real browser."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.support.commands import read_json, run_cli_successfully
from tests.support.logs import PERSIAN_CAPTION, XSS_CAPTION

pytestmark = pytest.mark.nightly

SECTIONS = "decision verdict data curves slices objectives trade-off importance drift exposure"
SECTIONS += " segments svm retrieval policy budgets"


@pytest.fixture(scope="module")
def artifact_directory(connect_run):
    return connect_run.after_all_commands


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [1280, 375])
def test_report_makes_no_external_requests_and_escapes_captions(artifact_directory, width):
    url, requests, errors = (artifact_directory / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(url)
        assert (requests, errors) == ([url], [])
        assert page.locator("script, img").count() == 0
        ids = page.eval_on_selector_all("section[id]", "all => all.map(it => it.id)")
        assert ids == SECTIONS.split()
        assert page.get_by_text("Experiment experiment").is_visible()
        for caption, direction in ((XSS_CAPTION, "ltr"), (PERSIAN_CAPTION, "rtl")):
            element = page.get_by_text(caption, exact=True).first
            assert element.evaluate("it => getComputedStyle(it).direction") == direction
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_recommend_allocate_and_experiment_are_consistent_with_rankings(artifact_directory):
    lists = pd.read_parquet(artifact_directory / "rankings/objective=multi")
    run_cli_successfully(
        "recommend",
        "--artifact-dir",
        artifact_directory,
        "--user-id",
        "u1",
        "--set",
        "rank.exploration.share=0.1",
    )
    recommended = pd.read_csv(artifact_directory / "one_click_recommendations_u1_multi.csv")
    ranked = lists[lists.user_id == "u1"].sort_values("rank")
    assert recommended.ad_id.tolist() == ranked.ad_id.tolist()
    assert recommended.propensity.tolist() == pytest.approx(ranked.propensity.tolist())

    allocated = pd.read_parquet(artifact_directory / "allocation/lists")
    overlap = allocated.merge(lists, on=["user_id", "ad_id"])
    assert len(overlap) > len(allocated) / 2
    assert overlap.score_x.tolist() == pytest.approx(overlap.score_y.tolist())
    ads = pd.read_parquet(artifact_directory / "allocation/ads.parquet").set_index("ad_id")
    spend = allocated.groupby("ad_id").expected_spend.sum()
    assert (spend <= ads.allowance[spend.index]).all()
    assert read_json(artifact_directory / "experiments/experiment/analysis.json")["guardrails"] == {
        "treatment": {"ctr": "pass"}
    }
