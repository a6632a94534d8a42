"""Unknown, repeated and conflicting fields are errors."""

import re
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from app.errors import InvalidRequestError
from app.web.validation import validate_fields

COMPACT_FIELDS = '"name": "stray", "method": "mlp", "tolerance": 1'


def get_422_detail(response):
    assert response.status_code == 422, response.text
    return response.json()["detail"]


def test_every_route_rejects_unknown_query_parameter(server):
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        url = re.sub(r"{\w+}", "1", path.replace("{name}", "absent"))
        for method in operations:
            response = server.http.request(method, url + "?verison=", json={})
            assert "'verison' is not a field" in get_422_detail(response), (method, path)


@pytest.mark.parametrize(
    ("method", "url", "body", "cause"),
    [
        ("GET", "/models/roll?version=1&version=2", "", "'version' is given twice"),
        ("POST", "/embed?model=a&model=roll", "[1,2,3]", "'model' is given twice"),
        ("POST", "/embed", '{"model":"a","model":"roll","points":[]}', "'model' is given twice"),
        ("POST", "/embed?model=roll", '{"points":[],"points":[]}', "'points' is given twice"),
        ("POST", "/embed?model=roll", '{"points":[],"embeddings":[]}', "'embeddings' is not"),
        ("POST", "/embed?model=roll&version=", "[1,2,3]", "'version' is ''"),
        ("POST", "/embed?header=maybe", "[1,2,3]", "'header' is 'maybe'"),
        ("POST", "/embed?model=a", '{"model":"roll","points":[]}', "'a' in the query and 'roll'"),
        ("POST", "/inverse?model=roll", '{"embeddings":[],"points":[]}', "'points' is not"),
        ("POST", "/interpolate?steps=3", '{"steps":4}', "3 in the query and 4 in the body"),
        (
            "POST",
            "/models/absent/compact",
            f'{{{COMPACT_FIELDS},"name":"b"}}',
            "'name' is given twice",
        ),
        ("POST", "/models/absent/compact", f'{{{COMPACT_FIELDS},"version":1}}', "'version' is not"),
        ("DELETE", "/models/absent", '{"version":1}', "takes no body"),
        ("DELETE", "/models/absent", "version=1", "takes no body"),
    ],
)
def test_request_rejects_unknown_repeated_or_conflicting_field(server, method, url, body, cause):
    assert cause in get_422_detail(server.http.request(method, url, content=body))


def test_option_may_have_same_value_in_query_and_body(server):
    body = {"model": "roll", "version": 1, "novelty": True, "points": [[1, 2, 3]]}
    assert server.http.post("/embed?model=roll&version=1&novelty=true", json=body).is_success


def test_header_option_resolves_numeric_first_row(server):
    def embed_csv(**fields):
        file = "spectra.csv", "400,410,420\n1,2,3\n4,5,6\n"
        return server.http.post("/embed?model=roll", files={"file": file}, data=fields)

    assert "may be a header or a point" in get_422_detail(embed_csv())
    assert len(embed_csv(header="true").json()["embeddings"]) == 2
    assert len(embed_csv(header="false").json()["embeddings"]) == 3


class Form(BaseModel):
    count: Annotated[int, Field(ge=1)] | Literal["auto"] = 2
    sizes: list[int] = []
    odd: int = 1

    @field_validator("odd")
    @classmethod
    def reject_value(cls, value):
        raise ValueError("give an odd number")


@pytest.mark.parametrize(
    ("values", "detail"),
    [
        ({"count": "x"}, "'count' is 'x'; it should be a valid integer or 'auto'"),
        ({"count": 0}, "'count' is 0; it should be greater than or equal to 1 or 'auto'"),
        ({"sizes": [1, "x"]}, "'sizes.1' is 'x'; it should be a valid integer"),
        ({"odd": 2}, "'odd' is 2; give an odd number"),
        ([], "the body is []; it should be a JSON object"),
    ],
)
def test_validate_fields_removes_pydantic_jargon(values, detail):
    with pytest.raises(InvalidRequestError) as caught:
        validate_fields(Form, values)
    assert caught.value.detail == detail


def test_empty_body_is_not_treated_as_disconnect(server):
    response = server.http.post(
        "/embed?model=roll", headers={"Content-Type": "application/parquet"}
    )
    assert "Parquet" in get_422_detail(response)


@pytest.mark.parametrize("path", ["/embed", "/inverse", "/interpolate", "/v2/models/{name}/infer"])
def test_openapi_json_example_is_valid_request(server, path):
    body = server.http.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]
    url = path.format(name="roll") if "{" in path else f"{path}?model=roll"
    assert server.http.post(url, json=body["content"]["application/json"]["example"]).is_success


def test_every_route_sets_cache_control(server):
    for path in server.http.get("/openapi.json").json()["paths"]:
        if path.endswith(("/diagnostics", "/onnx")) or "/training" in path:
            path = path.replace("{name}", "absent")  # These would start a child process.
        response = server.http.get(re.sub(r"{\w+}", "1", path.replace("{name}", "roll")))
        assert response.headers.get_list("cache-control") == ["no-store"], path
    assert server.http.get("/").headers.get_list("cache-control") == ["no-cache"]


@pytest.mark.parametrize("path", ["/embed", "/v2/models/roll/infer", "/fit"])
def test_wrong_method_returns_405_with_allow_header(server, path):
    response = server.http.get(path)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert f"GET {path}" in response.json()["detail"]
