"""A web application that dies at once when it is signalled, so only a drain saves a request."""

import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

version, folder = sys.argv[1], Path(sys.argv[2])
me = f"{version} {os.environ['NEAP_INDEX']}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, word = 200, self.path.strip("/")
        if version == "bad" or (folder / f"fail-{word}-{os.getpid()}").exists():
            status = 500
        elif word == "work":
            time.sleep(0.03)
        elif word == "headers":
            body = str(self.headers).encode()
        elif word == "hold":
            (folder / "holder").write_text(f"{os.getpid()}\n")
            while not (folder / "go").exists():
                time.sleep(0.02)
        elif word == "drop":
            with (folder / "dropped").open("a") as dropped:
                print(self.command, file=dropped)
            self.close_connection = True
            return
        body = body or me.encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


print("serving", me, flush=True)
ThreadingHTTPServer((os.environ["NEAP_BIND"], int(os.environ["PORT"])), Handler).serve_forever()
