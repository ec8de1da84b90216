"""Loaded by every Python process of the imitated Kaggle session: cuts it off the network, and logs what it imports."""

import os
import sys
from pathlib import Path


def _log(line):
    with Path(os.environ["WATCH_LOG"]).open("a") as file:
        print(line, file=file)


def _watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "timm", "kaggle", "onnxruntime"):
        _log(arguments[0])
    elif event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "localhost", "::1"):
            _log("network")
            raise OSError(f"There is no network here: {address[0]}")


sys.addaudithook(_watch)
