"""Mock S3 and GCS buckets on loopback, which record downloads and can be made to fail."""

import json
import os
import threading
from datetime import UTC, datetime

import boto3
from botocore.config import Config
from moto.server import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class _MockBucket:
    """A context manager. Pass `uri` as `--models`, with the variables in `env`.

    `downloads` lists the file name of each download request. `intercept(request)` runs before each
    request, and may return an HTTP status to fail it with.
    """

    def __init__(self):
        self.downloads, self.intercept = [], lambda request: None
        self._server = make_server("127.0.0.1", 0, self._handle, True, 1, _QuietHandler)
        self.address = f"127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _handle(self, environ, start_response):
        request = Request(environ, populate_request=False)
        status = self.intercept(request)
        application = Response(status=status) if status else self._route(request)
        return application(environ, start_response)


class S3Bucket(_MockBucket):
    """moto's S3, with dummy credentials and no lookup of instance metadata."""

    def __init__(self):
        self._moto = create_backend_app("s3")
        super().__init__()
        self._name, endpoint = f"bucket-{self._server.port}", f"http://{self.address}"
        self.uri = f"s3://{self._name}/models"
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_SESSION_TOKEN": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        self._client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            config=Config(proxies={}, defaults_mode="legacy"),
        )
        self._client.create_bucket(Bucket=self._name)

    def __exit__(self, *_):
        self._client.close()
        super().__exit__()

    def write_file(self, path, content):
        self._client.put_object(Bucket=self._name, Key=f"models/{path}", Body=content)

    def _route(self, request):
        if request.method == "GET" and "/models/" in request.path:
            self.downloads.append(request.path.rpartition("/")[2])
        return self._moto


class GcsBucket(_MockBucket):
    """The list, get and download calls of GCS's JSON API, for an anonymous client."""

    def __init__(self):
        super().__init__()
        self.uri = f"gs://anonymous@bucket/models?scheme=http&endpoint_override={self.address}"
        self.env = {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{self.address}",
            "no_proxy": "127.0.0.1",
        }
        self._objects = {}

    def write_file(self, path, content):
        now = datetime.now(UTC).isoformat()
        metadata = {"bucket": "bucket", "name": f"models/{path}", "size": str(len(content))}
        self._objects[metadata["name"]] = metadata | {"updated": now, "generation": "1"}, content

    def _route(self, request):
        if not (name := request.path.partition("/o/")[2]):
            return Response(json.dumps(self._list_objects(request.args)))
        if name not in self._objects:
            return Response(status=404)
        metadata, content = self._objects[name]
        if request.args.get("alt") != "media":
            return Response(json.dumps(metadata))
        self.downloads.append(name.rpartition("/")[2])
        return Response(content)

    def _list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name, (metadata, _) in sorted(self._objects.items()):
            child, separator, _ = name.removeprefix(prefix).partition("/")
            if not name.startswith(prefix):
                continue
            if separator and query.get("delimiter"):
                prefixes.add(f"{prefix}{child}/")
            else:
                items.append(metadata)
        return {"items": items, "prefixes": sorted(prefixes)}
