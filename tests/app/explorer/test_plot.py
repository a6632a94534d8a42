"""The plot and the cards around it. Some tests patch responses to avoid fitting a model."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app.explorer.page_actions import (
    PHONE_VIEWPORT,
    capture_overlay,
    download_file,
    drop_files,
    get_button,
    get_center,
    measure_brightness,
    measure_markers,
    patch_descriptions,
    patch_responses,
    press_plot_keys,
    select_two_points,
)

DIRECTIONS = {"ArrowLeft": (-1, 0), "ArrowUp": (0, -1), "ArrowRight": (1, 0), "ArrowDown": (0, 1)}


def test_plot_focuses_same_point_by_pointer_and_keyboard(page, open_model, roll):
    open_model()
    assert measure_markers(page)["color_count"] > 50
    page.select_option("#x-axis", label="isomap1")
    page.select_option("#y-axis", label="isomap0")
    press_plot_keys(page, "ArrowUp")
    for key, direction in DIRECTIONS.items():
        previous_center = get_center(page, "#plot .focus-ring")
        press_plot_keys(page, key)
        assert (get_center(page, "#plot .focus-ring") - previous_center) @ direction > 0.9
    tooltip, ring_center = page.inner_text("#plot .tooltip"), get_center(page, "#plot .focus-ring")
    row, x, y = re.fullmatch(r"(?s)row (\d+) \(counting from 0\).*at (.+), (.+)", tooltip).groups()
    coordinates = [float(value.replace("\N{MINUS SIGN}", "-")) for value in (y, x)]
    np.testing.assert_allclose(coordinates, roll.embedding_[int(row)], rtol=1e-3)
    press_plot_keys(page, "+", "+")
    np.testing.assert_allclose(
        get_center(page, "#plot .focus-ring"), get_center(page, "#plot"), atol=1
    )

    get_button(page, "Reset view").click()
    expect(page.locator("#plot .tooltip")).to_be_empty()
    page.mouse.click(*ring_center)
    expect(page.locator("#plot .tooltip")).to_have_text(tooltip)
    expect(page.locator("#interpolation")).to_contain_text(f"From row {row} ")
    press_plot_keys(page, "Escape")
    expect(page.locator("#interpolation")).to_contain_text("Select two training points")

    image = download_file(page, "Download image").read_bytes()
    assert image.startswith(b"\x89PNG")
    assert int.from_bytes(image[16:20]) > 2 * page.locator("#plot").bounding_box()["width"]


def test_double_click_zooms_without_selecting(page, open_model):
    open_model()
    page.wait_for_selector(".selectable")
    press_plot_keys(page, "ArrowUp")
    initial_overlay = capture_overlay(page)
    page.mouse.dblclick(*get_center(page, "#plot .focus-ring"))
    page.wait_for_timeout(700)  # Longer than the delay of a single click's selection.
    assert capture_overlay(page) != initial_overlay
    expect(page.locator("#neighbors")).to_be_hidden()
    expect(page.locator("#interpolation")).to_contain_text("Select two training points")
    press_plot_keys(page, "Enter", "Enter")
    expect(page.locator("#interpolation")).to_contain_text("Now select the end point")


def test_plot_redraws_new_points_and_axes_on_theme_change(page, open_model, roll, write_file):
    open_model()
    table = "\n".join(",".join(map(str, point)) for point in roll.nbrs_._fit_X[:3])
    drop_files(page, "#new-points", write_file("new.csv", table))
    expect(page.locator("#legend")).to_contain_text("new (3)")
    assert measure_brightness(page, "#plot .overlay")[1] < 60
    outline = page.locator("#legend li", has_text="new (3)").locator(".swatch")
    expect(outline).to_have_css("box-shadow", re.compile(r"rgb\(26, 32, 51\)"))
    page.emulate_media(color_scheme="dark")
    expect(outline).to_have_css("box-shadow", re.compile(r"rgb\(255, 255, 255\)"))
    assert measure_brightness(page, "#plot .overlay")[1] > 200


def test_legend_counts_and_clears_circled_rows_on_phone(page, open_model):
    rows = [*range(99), 0]  # Short circuits can share an endpoint.
    warning = {"code": "short_circuits", "message": "", "remedy": "", "rows": rows, "options": {}}
    patch_responses(page, "**/diagnostics?*", lambda report: report.update(warnings=[warning]))
    page.set_viewport_size(PHONE_VIEWPORT)
    open_model()
    initial_overlay = capture_overlay(page)
    get_button(page, "Show these rows").click()
    expect(page.locator("#legend")).to_contain_text("99 circled rows; only the worst are shown")
    expect(get_button(page, "Clear")).to_be_in_viewport()
    assert capture_overlay(page) != initial_overlay
    get_button(page, "Clear").click()
    expect(page.locator("#legend")).not_to_contain_text("circled")
    assert capture_overlay(page) == initial_overlay


def test_axes_name_most_correlated_features(page, open_model, roll):
    correlations = np.corrcoef(roll.embedding_.T, roll.nbrs_._fit_X.T)[1, 2:]
    index = np.abs(correlations).argmax()
    direction = "higher" if correlations[index] > 0 else "lower"
    expected = f"{direction} feature {index} (r={correlations[index]:.2f})"
    expected = expected.replace("-", "\N{MINUS SIGN}")
    open_model()
    expect(page.locator(".y-features").first).to_contain_text(f"↑ {expected}")
    page.select_option("#x-axis", label="isomap1")
    expect(page.locator(".x-features").first).to_contain_text(expected)


def test_selected_training_point_lists_and_links_neighbors(page, open_model, roll):
    open_model()
    page.wait_for_selector(".selectable")
    press_plot_keys(page, "Enter")
    row = int(re.match(r"row (\d+)", page.inner_text("#plot .tooltip"))[1])
    expected_rows = roll.dist_matrix_[row].argsort()[1:11]
    expect(page.locator("#neighbors td:first-child")).to_have_text(list(map(str, expected_rows)))
    distances = list(map(float, page.locator("#neighbors td:last-child").all_inner_texts()))
    np.testing.assert_allclose(distances, roll.dist_matrix_[row, expected_rows], rtol=1e-3)
    linked_overlay = capture_overlay(page)
    page.click("#clear-neighbors")
    expect(page.locator("#neighbors")).to_be_hidden()
    assert capture_overlay(page) != linked_overlay


def test_plot_excludes_outliers_from_axes_and_color_scale(page, open_model):
    def add_outliers(plot):
        plot["components"][0][7] = 1e6
        values = [None, 9e9, *(1_234_567 + i / 100 for i in range(398))]
        labels = ["NA" if value is None else str(value).replace(".", ",") for value in values]
        plot.update(labels=labels, label_values=values, label_name="price")

    patch_responses(page, "**/training?*", add_outliers)
    warning = {"code": "outliers", "message": "", "remedy": "", "rows": [7], "options": {}}
    patch_responses(page, "**/diagnostics?*", lambda report: report.update(warnings=[warning]))
    open_model()
    expect(page.locator("#legend li")).to_have_text(["price", "1,234,567≥ 1,234,570.97", "missing"])
    initial_markers = measure_markers(page)
    assert initial_markers["color_count"] > 50
    expect(get_button(page, "Show 1 far point")).to_be_visible()
    get_button(page, "Show these rows").click()
    expect(get_button(page, "Hide 1 far point")).to_be_visible()
    assert measure_markers(page)["pixel_count"] < initial_markers["pixel_count"] / 100


def test_mlp_model_hides_novelty_and_interpolation(page, open_model, write_file):
    patch_descriptions(page, approximation={"method": "mlp"}, spacing=None)
    open_model()
    expect(page.locator("#interpolation")).to_contain_text("cannot interpolate")
    drop_files(page, "#new-points", write_file("new.csv", "id,x,y,z\nP-7,1,2,3\n"))
    expect(page.locator("#legend li").first).to_have_text("new (1)")
    assert "novel" not in page.inner_text("main")
    press_plot_keys(page, "Enter")
    expect(page.locator("#plot .tooltip")).to_contain_text("1st row of new.csv\nid: P-7")
    expect(page.locator(".error:visible")).to_have_count(0)


@pytest.mark.parametrize("has_names", [True, False])
def test_interpolation_shows_square_feature_count_as_lines_or_images(page, open_model, has_names):
    names = [f"f{i}" for i in range(64)]
    patch_descriptions(page, n_features=64, feature_names=names if has_names else None)
    path = np.outer(range(12), range(64)).tolist()
    patch_responses(page, "**/interpolate", lambda response: response.update(points=path))
    patch_responses(page, "**/training?*", lambda plot: plot.update(labels=["a"] * 400))
    open_model()
    select_two_points(page)
    expect(page.get_by_label("Show as")).to_be_visible()
    expect(page.get_by_label("Show as")).to_have_value("lines" if has_names else "images")
    page.get_by_label("Show as").select_option("images")
    expect(page.locator("#interpolation-path canvas")).to_have_count(12)
    if has_names:
        page.get_by_label("Show as").select_option("lines")
        expect(page.locator("#interpolation-path figcaption")).to_have_text(names[:-13:-1])
        expect(page.locator("#interpolation-path")).to_contain_text("do not change: f0.")
        expect(page.locator("#interpolation-path")).to_contain_text("change less: f51, f50")
