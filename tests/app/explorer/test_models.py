"""Uploading and selecting models, versions, new points, and the API key."""

import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap

from app.errors import InvalidRequestError
from app.storage.store import PublishTarget
from tests.app.explorer.page_actions import (
    HTML_INJECTION,
    PausedRoute,
    download_file,
    drop_files,
    get_button,
    get_center,
    measure_brightness,
    measure_markers,
    patch_responses,
    press_plot_keys,
)
from tests.app.servers import ADMIN_KEY, EMBED_KEY, dump_model
from tests.support import assert_within_bound


@pytest.fixture(scope="module")
def staged_model_name(server, roll_file, other_roll):
    """The name of a model whose version 1 is `roll`, and whose inactive 2 is `other_roll`."""
    server.upload_model(roll_file, "page-staged").raise_for_status()
    server.upload_model(other_roll, "page-staged", activate="false").raise_for_status()
    yield "page-staged"
    server.http.delete("/models/page-staged").raise_for_status()


def click_embedding(page, target):
    """Click the plot at the coordinates `target`. Two focused points give the plot's scale."""
    pixels, coordinates = [], []
    for keys in ["ArrowLeft"] * 4, ["ArrowRight"] * 8:
        press_plot_keys(page, *keys)
        pixels.append(get_center(page, "#plot .focus-ring"))
        text = page.inner_text("#plot .tooltip").rpartition("at ")[2]
        coordinates.append(np.array(text.replace("\N{MINUS SIGN}", "-").split(", "), float))
    scale = (pixels[1] - pixels[0])[0] / (coordinates[1] - coordinates[0])[0]
    page.mouse.click(*pixels[0] + (target - coordinates[0]) * [scale, -scale])


def run_copied_snippet(page, language, tmp_path, **env):
    """Copy the example request in `language` and run it. Return its text and its JSON output."""
    page.select_option("#language", language)
    page.click("#copy-snippet")
    (tmp_path / "snippet").write_text(text := page.evaluate("navigator.clipboard.readText()"))
    command = [{"curl": "sh", "Python": sys.executable}[language], tmp_path / "snippet"]
    output = subprocess.check_output(command, env=os.environ | env | {"no_proxy": "127.0.0.1"})
    return text, json.loads(output)


def test_form_uploads_several_files_as_one_pipeline(
    page, open_model, server, roll, roll_file, write_file
):
    labels = np.where(roll.embedding_[:, 0] > 0, "outer", "inner")
    classifier = LogisticRegression().fit(roll.embedding_, labels)
    open_model()
    drop_files(page, "#usage", write_file("notes.joblib", "not a model"))
    get_button(page, "Upload").click()
    expect(page.locator("#activity .error")).not_to_be_empty()
    get_button(page, "Dismiss").click()
    drop_files(
        page,
        "#usage",
        write_file("last.pkl", dump_model(classifier)),
        write_file("first.joblib", roll_file),
    )
    get_button(page, "Move up").click()
    page.get_by_label("Name", exact=True).fill("page classifier")
    get_button(page, "Upload").click()
    expect(page.locator("#model-summary")).to_contain_text("then LogisticRegression")
    expect(page.locator("#model")).to_have_value("page classifier")

    points = np.vstack([roll.nbrs_._fit_X[:8], [0, 40, 0]])
    drop_files(
        page,
        "#new-points",
        write_file("new.csv", pd.DataFrame(points, index=[*"abcdefghi"]).to_csv()),
    )
    expect(page.locator("#legend li")).to_have_text(
        ["prediction", "inner", "outer", "training", "new (8)", "novel (1)"]
    )
    assert measure_markers(page)["color_count"] == 5  # Two classes, two outlines, training points.
    page.emulate_media(color_scheme="dark")
    _, training_brightness, outline_brightness = measure_brightness(page, "#plot .markers")
    assert outline_brightness - training_brightness > 150
    result = pd.read_csv(download_file(page, "Download CSV"))
    assert result["index"].tolist() == [*"abcdefghi"]
    assert_within_bound(result[["isomap0", "isomap1"]], roll.transform(points), roll.embedding_)
    assert result["prediction"].tolist() == classifier.predict(roll.transform(points)).tolist()
    get_button(page, "Clear points").click()
    expect(page.locator("#legend")).to_contain_text("feature 0")
    server.http.delete("/models/page classifier").raise_for_status()


def test_radius_model_plots_reachable_points_and_their_neighbors(
    page, open_model, roll_points, model_name, write_file, tmp_path
):
    model = Isomap(n_neighbors=None, radius=15).fit(roll_points)
    ids = np.array([f"{HTML_INJECTION}{row}" for row in range(len(roll_points))])
    open_model()
    drop_files(
        page,
        "header",
        write_file(f"{model_name}.joblib", dump_model(model)),
        write_file("rows.csv", pd.DataFrame({"sample_id": ids, "kind": "a"}).to_csv(index=False)),
    )
    get_button(page, "Upload").click()
    expect(page.locator("#model-summary")).to_contain_text("radius 15")
    point = roll_points[7] + 0.5
    table = pd.DataFrame([[0, 900, 0], point], columns=[*"xyz"]).assign(id=["far", "near"])
    table.to_parquet(tmp_path / "new.parquet", index=False)
    drop_files(page, "#new-points", tmp_path / "new.parquet")
    expect(page.locator("#points-result")).to_contain_text("1 point, 0 novel, 1 not embedded")
    expect(page.locator("#failed-rows li")).to_have_text(["1st row of new.parquet, id: far"])
    expect(page.locator("#legend")).to_contain_text("new (1)")

    expect(page.locator("#embedding")).to_have_attribute("aria-busy", "false")
    click_embedding(page, model.transform([point])[0])
    expect(page.locator("#neighbors")).to_contain_text("2nd row of new.parquet, id: near")
    [distances], [rows] = model.nbrs_.radius_neighbors([point])
    geodesics = (distances[:, None] + model.dist_matrix_[rows]).min(axis=0)
    expected_ids = ids[geodesics.argsort()[:10]].tolist()
    expect(page.locator("#neighbors td:first-child")).to_have_text(expected_ids)
    get_button(page, "Clear points").click()
    expect(page.locator("#neighbors")).to_be_hidden()


def test_new_points_card_rejects_wrong_model_and_changed_file(
    page, open_model, roll, staged_model_name, write_file
):
    point = roll.nbrs_._fit_X[0].tolist()
    open_model()
    drop_files(
        page,
        "#new-points",
        write_file("body.json", json.dumps({"model": staged_model_name, "points": [point]})),
    )
    expect(page.locator("#new-points .error")).to_contain_text(staged_model_name)
    expect(page.locator("#legend")).not_to_contain_text("new")
    drop_files(page, "#new-points", write_file("new.csv", "1,2,3\n4,oops,6\n"))
    expect(page.locator("#new-points .error")).to_contain_text("line 2")
    with page.expect_request("**/embed"):
        page.select_option("#points-header", label="names")
    expect(page.locator("#new-points .error")).to_contain_text("column '2'")

    drop_files(page, "header", write_file("far.csv", "id,x,y,z\nP-7,0,900,0\n"))
    get_button(page, "Embed it with roll instead").click()
    expect(page.locator("#points-result")).to_contain_text("1 point, 1 novel")
    expect(page.locator("#novelty-hint")).to_be_visible()
    write_file("far.csv", "id,x,y,z\nP-7,0,9,0\n")
    get_button(page, "Download CSV").click()
    expect(page.locator("#new-points .error")).to_contain_text("far.csv has changed on disk")


def test_selection_discards_state_and_responses_of_previous_model(
    page, open_model, other_roll, staged_model_name, write_file
):
    open_model(staged_model_name)
    expect(page.locator("#snippet")).to_contain_text(staged_model_name)
    embed_route = PausedRoute(page, "**/embed")
    drop_files(page, "#new-points", write_file("new.csv", "1,2,3\n"))
    embed_route.wait_for_request()
    training_route = PausedRoute(page, "**/training?version=2")
    page.select_option("#version", "2")
    expect(page.locator("#model-summary")).to_contain_text("300 points")
    expect(page.locator("#snippet")).to_be_empty()
    assert measure_markers(page)["pixel_count"] == 0

    onnx_route = PausedRoute(page, "**/onnx?*")
    with page.expect_download() as download:
        get_button(page, "Download ONNX").click()
        embed_route.resume()
        training_route.resume()
        get_button(page, "Copy").click()
        expect(page.locator("#legend")).not_to_contain_text("new")
        page.select_option("#model", "roll")
        onnx_route.resume()
    assert download.value.suggested_filename == f"{staged_model_name}-v2.onnx"
    points = other_roll.nbrs_._fit_X[:20] + 0.01
    session = onnxruntime.InferenceSession(download.value.path().read_bytes())
    actual = session.run(None, {"points": points})[0]
    assert_within_bound(actual, other_roll.transform(points), other_roll.embedding_)
    expect(page.locator("#points-result")).to_be_hidden()


def test_versions_card_compares_activates_and_rolls_back(
    page, open_model, server, staged_model_name
):
    def get_active_version():
        return server.http.get(f"/models/{staged_model_name}").json()["version"]

    open_model(staged_model_name, version=2)
    changes = server.http.get(f"/models/{staged_model_name}?version=2").json()["changes"]
    expect(page.locator("#versions")).to_contain_text(changes["summary"])
    expect(page.locator("#snippet")).to_contain_text('"version": 2')
    get_button(page, "Show beside version 1").click()
    expect(page.locator("#panels figcaption")).to_have_text(["Version 2", "Version 1 (active)"])
    expect(page.locator("#embedding")).to_have_attribute("aria-busy", "false")
    page.press("#comparison-plot", "ArrowUp")
    expect(page.locator("#comparison-plot .tooltip")).to_contain_text("feature 0: ")
    get_button(page, "Activate version 2").click()
    expect(page.locator("#versions")).to_contain_text("Active:")
    assert get_active_version() == 2
    get_button(page, "Roll back to version 1").click()
    expect(page.locator("#model-summary")).to_contain_text("400 points")
    assert get_active_version() == 1


def test_versions_card_follows_other_client_and_rolls_back_to_previous_version(
    page, open_model, server, roll_file, staged_model_name, model_name
):
    def activate_version(version):
        path = f"/models/{model_name}/activate"
        server.http.post(path, json={"version": version}).raise_for_status()
        page.evaluate("dispatchEvent(new Event('focus'))")

    server.copy_model(staged_model_name, model_name)
    activate_version(1)
    response = server.upload_model(roll_file + b"\0", model_name, activate="false")
    assert response.json()["version"] == 3
    open_model(model_name)
    expect(page.locator("#versions")).to_contain_text("Active:")
    activate_version(2)
    expect(page.locator("#versions")).to_contain_text("Not active: version 2 serves")
    expect(page.locator("#version option")).to_have_text(["3", "2 (active)", "1"])
    expect(page.locator("#snippet")).to_contain_text('"version": 1')
    page.select_option("#version", "3")
    get_button(page, "Activate version 3").click()
    get_button(page, "Roll back to version 2").click()
    expect(page.locator("#model-summary")).to_contain_text("300 points")
    assert server.http.get(f"/models/{model_name}").json()["version"] == 2
    server.http.delete(f"/models/{model_name}").raise_for_status()
    expect(page.locator("#notice")).to_contain_text("There is no model named")  # Without focus.


def test_page_lists_failed_files(page, open_model):
    failed = [{"file": HTML_INJECTION, "name": "x", "error": "it is truncated"}]
    patch_responses(page, "**/models", lambda response: response.update(failed=failed))
    open_model()
    page.get_by_text("1 file in the models directory could not be served").click()
    expect(page.get_by_text(f"{HTML_INJECTION}: it is truncated")).to_be_visible()


def test_form_checks_name_as_server_does(page, open_model, write_file):
    open_model()
    drop_files(page, "header", write_file("model #1.joblib", "x"))
    expect(page.locator("#name-error")).to_contain_text("up to 63 letters")
    get_button(page, "Upload").click()
    expect(page.locator("#model-form input:invalid")).to_be_focused()
    expect(page.locator("#activity li")).to_have_count(0)
    names = ["a", "_a", "-a", "a.", "a/b", "a (2), b+c=d@e-f", "größe²", "e\u0301", "模型", "a😀"]
    for name in [*names, "\U00020000" * 63, "a" * 64]:
        page.get_by_label("Name", exact=True).fill(name)
        if page.locator("#name-error").is_visible():
            with pytest.raises(InvalidRequestError):
                PublishTarget(name)
        else:
            PublishTarget(name)


def test_page_reports_unknown_model_and_failed_color_request(page, server):
    page.goto(f"{server.url}/?model=nope")
    expect(page.locator("#notice")).to_contain_text("There is no model named “nope”")
    expect(page.locator("#plot")).to_be_hidden()
    page.select_option("#model", "roll")
    expect(page.locator("#legend")).to_contain_text("feature 0")
    page.route("**/features/*", lambda route: route.abort(), times=1)
    page.select_option("#color", label="feature 1")
    expect(page.locator("#embedding .error")).to_contain_text("did not respond")
    expect(page.locator("#color")).to_have_value("0")
    get_button(page, "Try again").click()
    expect(page.locator("#legend")).to_contain_text("feature 1")
    expect(page.locator("#color")).to_have_value("1")
    page.go_back()
    expect(page.locator("#notice")).to_contain_text("nope")


def test_cancel_button_aborts_upload(page, open_model, roll_file, write_file):
    open_model()
    upload_route = PausedRoute(page, "**/models", method="POST")
    drop_files(page, "header", write_file("page cancelled.joblib", roll_file))
    with page.expect_request(lambda request: request.method == "POST") as upload:
        get_button(page, "Upload").click()
    with page.expect_event("requestfailed", lambda request: request == upload.value):
        get_button(page, "Cancel").click()
    upload_route.resume()
    expect(page.locator("#activity")).to_contain_text("Cancelled. No version was made.")


def test_page_reports_late_cancellation_and_repeated_upload(
    page, open_model, server, roll_file, model_name, write_file
):
    path = write_file(f"{model_name}.joblib", roll_file)
    open_model()
    upload_route = PausedRoute(page, "**/models", method="POST")
    drop_files(page, "header", path)
    get_button(page, "Upload").click()
    upload_route.wait_for_request()
    server.copy_model("roll", model_name)  # The version is committed, and no response has arrived.
    get_button(page, "Cancel").click()
    expect(page.locator("#activity")).to_contain_text(
        f"Too late to cancel: version 1 of {model_name} is stored, and is active."
    )
    upload_route.resume()
    get_button(page, "Open").click()
    expect(page.locator("#model")).to_have_value(model_name)

    drop_files(page, "header", path)
    get_button(page, "Upload").click()
    expect(page.locator("#activity")).to_contain_text("identical to version 1, which is active")


def test_page_prompts_for_key_and_snippets_authenticate(page, keyed_server, roll, tmp_path):
    page.goto(keyed_server.url)
    page.get_by_label("API key", exact=True).press("Escape")
    expect(page.locator("#welcome")).to_be_hidden()
    get_button(page, "Enter the key").click()
    for key, expected_error in [
        ("wrong", "the key is wrong"),
        (EMBED_KEY, "only embeds"),
        (ADMIN_KEY, ""),
    ]:
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#key-dialog .error")).to_contain_text(expected_error)
    expect(page.locator("#snippet")).to_contain_text("curl")
    for language in "Python", "curl":
        text, response = run_copied_snippet(page, language, tmp_path, ISOMAP_API_KEY=ADMIN_KEY)
        assert ADMIN_KEY not in text
        assert "export ISOMAP_API_KEY" in text
        embeddings = response["embeddings"] if language == "curl" else response
        assert_within_bound(embeddings, roll.embedding_[:1], roll.embedding_)


def test_curl_snippet_sends_ten_thousand_features(page, open_model, tmp_path):
    values = np.random.default_rng(0).random(10_000).tolist()
    patch_responses(page, "**/points/0?*", lambda response: response.update(values=values))
    open_model()
    expect(page.locator("#snippet")).to_contain_text("curl")
    text, response = run_copied_snippet(page, "curl", tmp_path)
    assert len(text) > 2**17  # Linux's limit for one argument
    assert "10000 values" in response["detail"].replace(",", "")  # "roll" takes 3.
