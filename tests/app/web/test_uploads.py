"""Multipart forms."""

import pytest


def encode_part(name, content):
    return b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % (name, content)


FILE, END = encode_part(b'file"; filename="a', b"x"), b"--b--"
INVALID_FORMS = {
    "no file": (encode_part(b"label", b"x") + END, 422, "no field 'file'"),
    "text for a file": (encode_part(b"file", b"model.pkl") + END, 422, "holds text"),
    "file in another field": (
        encode_part(b'model"; filename="a', b"x") + END,
        422,
        "'model' holds a",
    ),
    "too many files": (FILE * 17 + END, 422, "send at most"),
    "truncated": (FILE, 400, "last boundary"),
    "huge field": (encode_part(b"name", bytes(2**20)) + END, 413, "limit"),
    "many fields": (encode_part(b"name", bytes(2**16)) * 17 + END, 413, "limit"),
    "nameless": (b"--b\r\nX: y\r\n\r\n\r\n--b--", 400, "has no name"),
    "noise": (b"--b\r\nno header\r\n", 400, "malformed"),
    "unknown field": (FILE + encode_part(b"nam", b"x") + END, 422, "'nam' is not a field"),
    "unknown and empty": (FILE + encode_part(b"nam", b"") + END, 422, "'nam' is not a field"),
}


@pytest.mark.parametrize("path", ["/models", "/fit", "/sweep"])
@pytest.mark.parametrize(("body", "status", "cause"), INVALID_FORMS.values(), ids=INVALID_FORMS)
def test_upload_rejects_invalid_form(server, path, body, status, cause):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post(path, content=body, headers=headers)
    assert response.status_code == status
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("encoding", "content"), [(b"base64", b"MSwyLDM="), (b"quoted-printable", b"1=2C2=2C3")]
)
def test_form_decodes_content_transfer_encoding(server, encoding, content):
    part = encode_part(b'file"; filename="a.csv', content)
    body = part.replace(b"\r\n\r\n", b"\r\nContent-Transfer-Encoding: %s\r\n\r\n" % encoding) + END
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post("/embed?model=roll", content=body, headers=headers)
    assert response.json() == server.embed_points("roll", [[1, 2, 3]]).json()


def test_upload_rejects_non_multipart_body(server):
    response = server.http.post("/models", content=b"model")
    assert response.status_code == 415
    assert "curl -F" in response.json()["detail"]


@pytest.mark.parametrize(
    ("path", "name"), [("/models", "name"), ("/fit", "n_neighbors"), ("/sweep", "metric")]
)
def test_upload_rejects_repeated_field(server, path, name):
    response = server.http.post(path, files={"file": ("a", b"x")}, data={name: ["5", "6"]})
    assert response.status_code == 422
    assert f"{name!r} is given more than once" in response.json()["detail"]


@pytest.mark.parametrize("filename", ["../../up.pkl", "..", ".staged", "\u4e2d" * 300, "a\\b"])
def test_upload_sanitizes_filename(server, filename):
    response = server.upload_model(b"x,y\n1,2\n", "refused", filename)
    assert response.status_code == 422
    assert "not a model" in response.json()["detail"]
    assert not list(server.models_directory.rglob("up.pkl"))


def test_openapi_form_examples_are_valid_request(server, roll, roll_file):
    """Swagger UI sends a field's example, and makes a value up if it has none."""
    table = "\n".join(",".join(map(str, point)) for point in roll.nbrs_._fit_X[:60])
    description = server.http.get("/openapi.json").json()
    for path, content in {"/models": roll_file, "/fit": table, "/sweep": table}.items():
        [body] = description["paths"][path]["post"]["requestBody"]["content"].values()
        form = description["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        fields = {
            name: field["example"] for name, field in form["properties"].items() if name != "file"
        }
        response = server.http.post(path, files={"file": ("prefilled.csv", content)}, data=fields)
        assert response.is_success, response.text
        if response.status_code == 202:
            server.http.delete(f"/jobs/{response.json()['id']}")
    assert server.http.get("/models/prefilled").is_success
