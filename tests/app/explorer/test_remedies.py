"""Each remedy, followed on a page that did not fit the model, improves what it warned of."""

import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.app.explorer.page_actions import (
    choose_file,
    download_file,
    get_button,
    patch_descriptions,
    patch_responses,
)
from tests.manifolds import make_cube, make_roll

FIT_AGAIN = re.compile("^Fit again")


def make_table(points, first_id=0):
    table = pd.DataFrame(points).add_prefix("x")
    return table.assign(sample_id=[f"S{first_id + row}" for row in range(len(table))])


@pytest.fixture
def fit_and_open(server, open_model, model_name):
    """A function that fits points through the API, and then opens the model."""

    def fit_and_open(points, **options):
        files = {"file": (f"{model_name}.csv", make_table(points).to_csv(index=False))}
        job = server.http.post("/fit", files=files, data=options).raise_for_status().json()
        assert server.wait_for_job(job["id"])["state"] == "done"
        open_model(model_name)

    return fit_and_open


@pytest.fixture
def get_resource(server, model_name):
    """A function that returns the JSON at a path below one version of the model."""

    def get_resource(version, path=""):
        response = server.http.get(f"/models/{model_name}{path}", params={"version": version})
        return response.raise_for_status().json()

    return get_resource


def get_warning(page, title):
    return page.locator("#diagnostics .warning", has=page.get_by_role("heading", name=title))


def assert_staged_without_warning(page, title):
    expect(page.locator("#versions h2")).to_have_text("Version 2")
    expect(page.locator("#versions")).to_contain_text("Not active: version 1 serves")
    expect(page.locator("#diagnostics-report")).to_contain_text("Intrinsic dimension")
    expect(get_warning(page, title)).to_have_count(0)


# "One feature dominates" is in test_tables.py, and the other remedies have their own tests below.
@pytest.mark.parametrize(
    ("title", "points", "n_neighbors"),
    [
        ("Disconnected graph", make_cube(200), 2),
        ("Short circuits", make_roll(600), 20),
        ("Outliers", np.vstack([make_cube(200), np.full(20, 3)]), 10),
    ],
    ids=["disconnected", "short_circuits", "outliers"],
)
def test_remedy_stages_version_without_warning(page, fit_and_open, title, points, n_neighbors):
    fit_and_open(points, n_neighbors=n_neighbors)
    get_warning(page, title).get_by_role("button", name=FIT_AGAIN).click()
    assert_staged_without_warning(page, title)


def test_components_remedy_keeps_scaling_and_ids(page, fit_and_open, get_resource):
    points = np.random.default_rng(0).random((600, 4)) * [1000, 1, 1, 1]
    fit_and_open(points, scale="standard")
    get_button(page, "Fit again with n_components=4").click()
    assert_staged_without_warning(page, "Too few components")
    assert get_resource(2)["fit_options"] == get_resource(1)["fit_options"] | {"n_components": 4}
    table = pd.read_csv(download_file(page, "Download embedding"))
    assert table["sample_id"].tolist() == make_table(points)["sample_id"].tolist()
    expected = get_resource(1, "/training")["components"]
    np.testing.assert_allclose(table[["isomap0", "isomap1"]].T, expected, atol=1e-3)


def test_components_remedy_refits_pipeline_with_text_column(
    page, open_model, server, model_name, get_resource
):
    table = pd.DataFrame(np.random.default_rng(0).random((600, 4)), columns=[*"abcd"])
    table["size"] = np.where(table["a"] > 0.5, "large", "small")
    encoder = make_column_transformer(
        (StandardScaler(), [*"abcd"]), (OneHotEncoder(drop="first"), ["size"])
    )
    pipeline = make_pipeline(encoder, Isomap(n_neighbors=10)).fit(table)
    server.upload_model(pipeline, model_name).raise_for_status()
    open_model(model_name)
    get_button(page, "Fit again with n_components=4").click()
    assert_staged_without_warning(page, "Too few components")
    assert get_resource(2)["text_features"] == get_resource(1)["text_features"] != []


@pytest.mark.parametrize("title", ["Too few points", "Holes"])
def test_more_rows_remedy_appends_table(page, fit_and_open, write_file, get_resource, title):
    points = np.random.default_rng(0).random((500, 2))
    is_initial = np.hypot(*(points - 0.5).T) > 0.3 if title == "Holes" else np.arange(500) < 60
    fit_and_open(points[is_initial])
    path = write_file("more.csv", make_table(points[~is_initial], 500).to_csv(index=False))
    choose_file(get_warning(page, title), "Fit again with more rows…", path)
    assert_staged_without_warning(page, title)
    assert get_resource(2)["n_samples"] == 500


def test_digits_remedy_reduces_short_circuits_until_no_k_helps(page, fit_and_open, get_resource):
    fit_and_open(load_digits().data, n_components=8)
    warning = get_warning(page, "Short circuits")
    warning.get_by_role("button", name=FIT_AGAIN).click()
    expect(page.locator("#versions")).to_contain_text("Not active: version 1 serves")
    before, after = (get_resource(version, "/diagnostics") for version in (1, 2))
    assert after["short_circuits"] < before["short_circuits"]
    get_button(warning, "Find k for me").click()
    recommended = warning.locator(".trials .recommended").first
    expect(recommended).to_have_text(str(get_resource(2)["n_neighbors"]))
    expect(warning.get_by_role("button", name=FIT_AGAIN)).to_have_count(0)


def test_model_that_cannot_be_refitted_shows_refusal(page, open_model):
    warning = {"code": "x", "message": "", "remedy": "", "rows": [], "options": {"n_components": 3}}
    patch_responses(page, "**/diagnostics?*", lambda report: report.update(warnings=[warning]))
    patch_descriptions(page, refit_refusal="it has a predictor")
    open_model()
    page.get_by_text("This model must be refitted in Python").click()
    expect(page.get_by_text("it has a predictor")).to_be_visible()
    expect(page.get_by_role("button", name=FIT_AGAIN)).to_have_count(0)
