"""Receives pgchime's `http` jobs, with the standard library alone.

It checks each request's Standard Webhooks signature, and does the work once for each
idempotency key, however often the request is repeated.

    export PGCHIME_SECRET_HOOK="whsec_$(openssl rand -base64 24)"
    python3 examples/webhook.py --port 8000 &
    pgchime run

    SELECT chime.schedule('daily-report', '@daily', 'http://127.0.0.1:8000/', kind => 'http',
        max_attempts => 5,
        task_data => '{"signing_secret": "$secret(HOOK)", "args": {"team": "sales"}}');
"""

import argparse
import base64
import contextlib
import hmac
import json
import os
import sqlite3
import time
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

MAX_BODY_BYTES = 1 << 20
MAX_AGE_SECONDS = 300


def is_signed(key: bytes, headers: Message, body: bytes) -> bool:
    """Whether the holder of the key sent this body, and recently."""
    sent_at = headers.get("Webhook-Timestamp", "")
    if not sent_at.isdecimal() or abs(time.time() - float(sent_at)) > MAX_AGE_SECONDS:
        return False
    message = f"{headers.get('Webhook-Id')}.{sent_at}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(key, message, "sha256"))
    given = headers.get("Webhook-Signature", "").encode().split()
    return any(hmac.compare_digest(expected, signature) for signature in given)


def file_report(db: sqlite3.Connection, key: str, slot: str, team: str) -> str:
    """The work. Its key is stored with its result, so a repeat changes nothing."""
    with db:
        sql = "INSERT OR IGNORE INTO reports VALUES (?, ?, ?)"
        is_new = db.execute(sql, (key, slot, team)).rowcount == 1
    return f"filed {team} for {slot}" if is_new else "filed already"


def serve(port: int, key: bytes, db: sqlite3.Connection) -> None:
    """Answers requests until interrupted."""

    class Hook(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            status, text = self.outcome()
            # The body becomes the run's output. Any status but 2xx fails the run.
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def outcome(self) -> tuple[HTTPStatus, str]:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or float(length) > MAX_BODY_BYTES:
                return HTTPStatus.BAD_REQUEST, "send a Content-Length of at most 1 MiB"
            body = self.rfile.read(int(length))
            if not is_signed(key, self.headers, body):
                return HTTPStatus.UNAUTHORIZED, "the signature is wrong or too old"
            try:
                team = str(json.loads(body)["team"])
            except (ValueError, KeyError, TypeError):
                return HTTPStatus.BAD_REQUEST, 'the args must be {"team": ...}'
            # Webhook-Id is the Idempotency-Key, and the signature covers it.
            run_key = self.headers["Webhook-Id"]
            slot = self.headers["Chime-Scheduled-For"]
            return HTTPStatus.OK, file_report(db, run_key, slot, team)

    with HTTPServer(("127.0.0.1", port), Hook) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}/", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def main() -> None:
    """Reads the options and the key."""
    parser = argparse.ArgumentParser(description="Receives pgchime's http jobs.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--reports", default=":memory:", help="a SQLite file")
    args = parser.parse_args()
    secret = os.environ.get("PGCHIME_SECRET_HOOK")
    if not secret:
        parser.error("set PGCHIME_SECRET_HOOK to the node's key: whsec_, then base64")
    db = sqlite3.connect(args.reports)
    db.execute("CREATE TABLE IF NOT EXISTS reports (key PRIMARY KEY, slot, team)")
    serve(args.port, base64.b64decode(secret.removeprefix("whsec_")), db)


if __name__ == "__main__":
    main()
