"""Previewing and fitting a dropped table."""

import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.datasets import load_iris

from converter.tables import FORMATS
from tests.app.explorer.page_actions import (
    HTML_INJECTION,
    PHONE_VIEWPORT,
    PausedRoute,
    choose_file,
    download_file,
    drop_files,
    get_button,
    get_role_radio,
    measure_markers,
    press_plot_keys,
    select_two_points,
)
from tests.app.servers import wait_until


@pytest.fixture
def iris():
    """Iris with ids, two possible labels, a missing value, and one column in other units."""
    data = load_iris()
    table = pd.DataFrame(data.data * [1000, 1, 1, 1], columns=["mass", "b", "c", "d"])
    table += np.random.default_rng(0).normal(0, 0.01, table.shape)
    table.loc[0, "b"] = np.nan
    table.insert(0, "Sample ID", range(1001, 1151))
    table["species"] = [HTML_INJECTION + name for name in data.target_names[data.target]]
    table[HTML_INJECTION] = data.target
    return table


def test_form_fits_raw_table_and_applies_remedy_on_phone(
    page, open_model, server, iris, write_file
):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_model()
    drop_files(
        page, "#plot", write_file("page iris.csv", iris.to_csv(index=False, sep="|", na_rep="N/A"))
    )
    for column, name in ("Sample ID", "Id"), ("b", "Feature"), ("species", "Label"):
        expect(get_role_radio(page, column, name)).to_be_checked()
    get_role_radio(page, HTML_INJECTION, "Skip").click()
    get_button(page, "Impute with the median").click()
    get_button(page, "Find k for me").click()
    expect(page.locator("#sweep .recommended").first).to_be_visible()
    k = page.inner_text("#sweep .recommended")
    expect(page.get_by_label("Neighbours (k)")).to_have_value(k)
    expect(page.locator("#preview .warning")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    get_button(page, "Fit").click()

    expect(page.locator("#model-summary")).to_contain_text(
        f"4 features to 2 components · {k} neighbours"
    )
    expect(page.locator("#legend li").nth(1)).to_have_text(HTML_INJECTION + "setosa")
    expect(page.locator("#plot")).to_be_in_viewport()
    page.reload()
    get_button(page, 'Fit again with scale="standard"').click()

    expect(get_button(page, "Activate version 2")).to_be_in_viewport()
    expect(page.locator("#versions")).to_contain_text("Against version 1")
    expect(page.locator("#diagnostics-report")).to_contain_text("The model keeps 2 components")
    expect(page.locator("#diagnostics-report")).not_to_contain_text("One feature dominates")
    assert measure_markers(page)["color_count"] == 3
    table = pd.read_csv(download_file(page, "Download embedding"))
    assert table["Sample ID"].tolist() == iris["Sample ID"].tolist()
    press_plot_keys(page, "ArrowUp")
    tooltip_match = re.match(r"Sample ID (\d+)\nspecies: (.*)", page.inner_text("#plot .tooltip"))
    assert tooltip_match[2] == iris["species"][int(tooltip_match[1]) - 1001]
    select_two_points(page)
    expect(page.locator("#interpolation-path figcaption")).to_have_text(["mass", "b", "c", "d"])
    expect(page.locator("#interpolation-path")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    server.http.delete("/models/page iris").raise_for_status()


def test_finished_jobs_leave_edited_form_unchanged(page, open_model, iris, model_name, write_file):
    path = write_file(f"{model_name}.csv", iris.dropna().to_csv(index=False))
    k_field = page.get_by_label("Neighbours (k)")
    page.set_viewport_size(PHONE_VIEWPORT)
    open_model()
    drop_files(page, "header", path)
    page.wait_for_selector(".columns")
    jobs_route = PausedRoute(page, "**/jobs")
    get_button(page, "Fit").click()
    jobs_route.wait_for_request()
    drop_files(page, "header", path)
    page.wait_for_selector(".columns")
    get_button(page, "Find k for me").click()
    k_field.fill("77")
    initial_top = k_field.bounding_box()["y"]
    jobs_route.resume()
    expect(page.locator("#activity")).to_contain_text("Version 1 is ready.")
    k = page.inner_text("#sweep .recommended")
    expect(k_field).to_have_value("77")
    expect(k_field).to_be_focused()
    assert k_field.bounding_box()["y"] == pytest.approx(initial_top, abs=1)
    expect(page.locator("#model")).to_have_value("roll")
    get_button(page, f"Use n_neighbors={k}").click()
    expect(k_field).to_have_value(k)


def test_form_resets_roles_and_settings_for_new_file(page, open_model, iris, tmp_path, write_file):
    iris.dropna().to_parquet(tmp_path / "first.parquet", index=False)
    open_model()
    drop_files(page, "header", tmp_path / "first.parquet")
    expect(get_role_radio(page, "species", "Label")).to_be_checked()
    page.get_by_label("Scale").select_option("robust")
    get_role_radio(page, HTML_INJECTION, "Label").click()
    expect(page.locator("#preview")).to_contain_text("149 rows, 7 columns, 4 features")
    expect(get_role_radio(page, "species", "Skip")).to_be_checked()

    drop_files(page, "header", write_file("second.csv", "A title\n\n" + iris.dropna().to_csv()))
    expect(page.locator("#preview")).to_contain_text("8 columns, 5 features")
    expect(get_role_radio(page, "species", "Label")).to_be_checked()
    expect(page.get_by_label("Scale")).to_have_value("none")
    expect(page.get_by_label("Name", exact=True)).to_have_value("second")


def test_form_asks_to_reselect_changed_file(page, open_model, write_file):
    open_model()
    drop_files(
        page, "header", write_file("typo.csv", "a,b\n1,2\n3,4\n5,6\n7,8\n9,x\n" + "1,2\n" * 20)
    )
    expect(page.locator("#preview .warning")).to_contain_text("line 6")
    page.get_by_label("Neighbours (k)").fill("500")
    get_button(page, "Fit").click()
    expect(page.locator("#model-form > .error")).to_contain_text("Fix the problem")
    corrected_path = write_file("typo.csv", "a,b\n1,2\n3,4\n5,6\n")
    get_button(page, "Fit").click()
    expect(page.locator("#model-form > .error")).to_contain_text("typo.csv has changed on disk")
    choose_file(page, "Choose it again", corrected_path)
    expect(page.locator("#preview")).to_contain_text("3 rows")

    get_button(page, "Fit").click()
    expect(page.locator("#activity .error")).to_contain_text("500")
    get_button(page, "Back to the form").click()
    expect(page.get_by_label("Neighbours (k)")).to_have_value("500")


def test_fit_job_survives_file_drop_reload_and_network_outage(page, open_model, server, write_file):
    points = np.random.default_rng(0).random((12_000, 3))  # Fitting them takes seconds.
    table = write_file("page slow.csv", pd.DataFrame(points, columns=[*"xyz"]).to_csv(index=False))
    open_model()
    page.wait_for_selector("#diagnostics-report .chart")
    drop_files(page, "header", table)
    page.wait_for_selector(".columns")
    page.get_by_label("Neighbours (k)").fill("30")
    get_button(page, "Fit").click()
    job = page.locator("#activity li", has_text="Fitting page slow")
    expect(job).to_be_visible()
    wait_until(lambda: server.http.get("/jobs").json()["jobs"][0]["stage"])
    # The fit is a child of the fork server. Suspend it, so that it cannot finish early.
    server_process, *descendants = server.list_processes()
    [fit_process] = [process for process in descendants if process.ppid() != server_process.pid]
    fit_process.suspend()
    drop_files(page, "header", write_file("other.joblib", "x"))
    expect(get_button(page, "Upload")).to_be_visible()
    expect(job).to_be_visible()
    page.reload()
    expect(job).to_be_visible()
    page.context.set_offline(True)
    expect(job).to_contain_text("did not respond")
    page.context.set_offline(False)
    get_button(page, "Cancel").click()
    expect(job).to_contain_text("Cancelled.")
    assert server.http.get("/jobs").json()["jobs"][0]["state"] == "cancelled"
    assert server.http.get("/models/page slow").status_code == 404


def test_is_table_matches_suffixes_of_server_formats(page, open_model):
    table_names = [f"x{suffix.upper()}" for format in FORMATS for suffix in format.suffixes]
    other_names = ["x.joblib", "x.joblib.gz", "x.pkl", "x.skops", "x.isomap", "csv"]
    script = """async (names) => {
      const { isTable } = await import("./static/common/files.js");
      return names.filter((name) => isTable({ name }));
    }"""
    open_model()
    assert page.evaluate(script, table_names + other_names) == table_names
