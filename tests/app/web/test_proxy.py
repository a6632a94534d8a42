"""deploy/nginx.conf in a real nginx, in front of two replicas that share a volume."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.app.servers import ADMIN_KEY, Server, make_auth_header, wait_until
from tests.support import assert_within_bound

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
SITE_CONFIG_PATH = Path(__file__).parents[3] / "deploy" / "nginx.conf"
MAIN_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    include site.conf;
}
"""

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@pytest.fixture
def replicas(tmp_path):
    servers = [Server(tmp_path, env={"ISOMAP_API_KEY": ADMIN_KEY}) for _ in range(2)]
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.kill)
            server.start()
        yield servers


@pytest.fixture
def proxy(replicas, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    upstream = "".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
    site = SITE_CONFIG_PATH.read_text().replace("server replica:8000;", upstream)
    (tmp_path / "site.conf").write_text(site.replace("listen 8080", f"listen {address}"))
    (tmp_path / "nginx.conf").write_text(MAIN_CONFIG)

    def is_ready():
        assert nginx.poll() is None
        with suppress(httpx.ConnectError):
            return client.get("/readyz").is_success

    options = {"headers": make_auth_header(ADMIN_KEY), "timeout": 120, "trust_env": False}
    with (
        subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx,
        httpx.Client(base_url=f"http://{address}", **options) as client,
    ):
        try:
            wait_until(is_ready)
            yield client
        finally:
            nginx.terminate()


def test_proxy_balances_replicas_and_fails_over(proxy, replicas, roll, roll_file, roll_points):
    def assert_embedding_matches():
        response = proxy.post("/embed", json={"model": "roll", "points": roll_points.tolist()})
        actual = response.raise_for_status().json()["embeddings"]
        assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)

    assert len(roll_file) > 2**20  # nginx's own limit
    assert proxy.post("/models", files={"file": ("roll.joblib", roll_file)}).status_code == 201
    for _ in range(6):
        assert_embedding_matches()
    wait_until(lambda: all("/embed" in replica.read_log() for replica in replicas), timeout=20)

    replicas[0].kill()
    for _ in range(4):
        assert_embedding_matches()
    assert proxy.delete("/models/roll").status_code == 204
    assert proxy.get("/models", headers=make_auth_header("wrong")).status_code == 401
