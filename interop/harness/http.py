"""Millrun's HTTP API."""

import base64
import json
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote

from harness.process import PATIENCE_SECONDS

GUEST = ("guest", "guest")


def segment(name: str) -> str:
    return quote(name, safe="")


class Api:
    def __init__(self, server: str, login: tuple[str, str] = GUEST, ca: str | None = None) -> None:
        self.server = server
        self.authorization = "Basic " + base64.b64encode(":".join(login).encode()).decode()
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def fetch(self, call: str, body: object = None, **headers: str) -> tuple[int, str]:
        """The status and text for a method and a path, such as `GET /metrics`."""
        method, path = call.split(" ")
        data = None if body is None else json.dumps(body).encode()
        headers["Authorization"] = self.authorization
        request = urllib.request.Request(self.server + path, data, headers, method=method)
        try:
            with self.opener.open(request, timeout=PATIENCE_SECONDS) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def __call__(self, call: str, body: object = None) -> Any:
        """The JSON for a method and a path below /api, which must succeed."""
        status, text = self.fetch(call.replace(" ", " /api", 1), body)
        assert status < 300, f"{call}: {status} {text}"
        return json.loads(text or "null")
