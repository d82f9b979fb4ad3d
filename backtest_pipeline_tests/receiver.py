"""A webhook and a mail server on loopback, which a test can take down."""

import email
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Receiver(_Server):
    """A webhook that, while `is_up`, stores each message for which `accepts` is true."""

    SECRET = "s3cret-token"

    def __init__(self, up=True, accepts=lambda message: True):
        super().__init__(_Webhook)
        self.is_up, self.accepts, self.messages, self.rejected_count = up, accepts, [], 0
        self.url = f"json://{self.address}/{self.SECRET}"


class _Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if is_accepted := self.server.is_up and self.server.accepts(message):
            self.server.messages.append(message)
        else:
            self.server.rejected_count += 1
        with suppress(OSError):
            self.send_response(200 if is_accepted else 503)
            self.end_headers()

    def log_message(self, *_):
        pass


class MailServer(_Server):
    """An SMTP server with a mailbox for each of `recipients`. It rejects other addresses."""

    def __init__(self, *recipients):
        super().__init__(_Smtp)
        self.mailboxes = {recipient: [] for recipient in recipients}

    def build_url(self, *to):
        return f"mailto://{self.address}?from=forecasts@shops.test&to={','.join(to)}"


class _Smtp(StreamRequestHandler):
    def handle(self):
        self.send_status(220)
        mailboxes = []
        while command := self.rfile.readline().decode().strip():
            status = 250
            if command.upper().startswith("RCPT"):
                mailbox = self.server.mailboxes.get(command.partition("<")[2].partition(">")[0])
                mailboxes, status = (
                    (mailboxes, 550) if mailbox is None else ([*mailboxes, mailbox], 250)
                )
            elif command.upper() == "DATA":
                self.send_status(354)
                lines = []
                while (line := self.rfile.readline()) != b".\r\n":
                    lines.append(line)
                while mailboxes:
                    mailboxes.pop().append(email.message_from_bytes(b"".join(lines)))
            self.send_status(status)

    def send_status(self, status):
        self.wfile.write(b"%d .\r\n" % status)
