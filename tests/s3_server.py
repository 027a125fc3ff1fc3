"""A real S3 server on loopback: SeaweedFS, which `make test` installs."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.machine import free_port
from tests.waiting import wait_until

KEY, SECRET, REGION = "test-key", "test-secret", "us-east-1"


class S3Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.url,
        }
        self.client = boto3.client(
            "s3",
            REGION,
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}),
        )

    def put(self, key, data):
        self.client.put_object(Bucket="data", Key=key, Body=data)
        return f"s3://data/{key}"

    def files(self, folder):
        """Their bytes, by their names below the folder."""
        listed = self.client.list_objects_v2(Bucket="data", Prefix=f"{folder}/").get("Contents", [])
        return {
            key.removeprefix(f"{folder}/"): self.client.get_object(Bucket="data", Key=key)[
                "Body"
            ].read()
            for key in (item["Key"] for item in listed)
        }

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket="data").get("Uploads", [])

    def is_ready(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="data")
            return self.put("ready", b"x" * 10_000)
        except (BotoCoreError, ClientError):
            return False


@contextmanager
def running(folder):
    weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin") or shutil.which("weed")
    if not weed:
        pytest.skip("SeaweedFS is not installed")
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = [f"{s}.port{k}" for s in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]
    flags = {name: free_port() for name in services} | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.peers": "none",
        "master.electionTimeout": "200ms",
        "master.heartbeatInterval": "50ms",
        "master.telemetry": "false",
        "volume.max": 20,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    argv = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(argv, stderr=log, stdout=log) as child,
    ):
        try:
            server = S3Server(flags["s3.port"])
            wait_until(lambda: child.poll() is not None or server.is_ready())
            assert child.poll() is None, (folder / "log").read_text()
            yield server
        finally:
            child.kill()
