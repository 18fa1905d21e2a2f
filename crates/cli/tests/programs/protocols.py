"""Echoes over WebSocket and gRPC, as a service or as its caller."""

import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from websockets.sync.client import connect
from websockets.sync.server import ServerConnection, serve


def echo(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    yield from messages
    context.abort(grpc.StatusCode.OUT_OF_RANGE, "that was all")


def talk(caller: ServerConnection) -> None:
    for message in caller:
        caller.send(message)


match sys.argv[1:]:
    case ["grpc"]:
        handlers = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
        server = grpc.server(
            ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Test", handlers)]
        )
        server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
        server.start()
        server.wait_for_termination()
    case ["websocket"]:
        serve(talk, "127.0.0.1", int(os.environ["PORT"])).serve_forever()
    case [port, token]:
        door, bearer = ("127.0.0.1", int(port)), [("authorization", f"Bearer {token}")]
        url = "ws://websocket.default.localhost/"
        with connect(url, sock=socket.create_connection(door), additional_headers=bearer) as peer:
            peer.send("over a WebSocket")
            print(peer.recv())
        options = [
            ("grpc.default_authority", "grpc.default.localhost"),
            ("grpc.enable_http_proxy", 0),
        ]
        call = grpc.insecure_channel(f"127.0.0.1:{port}", options).stream_stream("/Test/Echo")
        try:
            for answer in call(iter([b"over", b"gRPC"]), metadata=bearer):
                print(answer.decode())
        except grpc.RpcError as end:
            print(end.code().name, end.details())
