"""`python -m tests.cluster.killing_client ADDRESS RANK REQUESTS`: gRPC streams, through the death of a rank.

It kills the rank once every stream has had drafts. Then it prints what it saw, as JSON.
"""

import json
import os
import signal
import sys

from enfilade import Client
from tests.waiting import eventually


def until_drafts(stream):
    pieces = [next(stream)]
    while not pieces[-1].draft_tokens:
        pieces.append(next(stream))
    return pieces


def main(address, victim, requests):
    with Client(address) as client:

        def status():
            return client.status(timeout=120)

        eventually(lambda: status()["state"] == "serving", 600)
        before = status()
        streams = [client.stream(**request) for request in requests]
        answers = [until_drafts(stream) for stream in streams]
        os.kill(before["ranks"][victim]["pid"], signal.SIGKILL)
        during = eventually(lambda: (now := status())["state"] == "recovering" and now)
        for pieces, stream in zip(answers, streams, strict=True):
            pieces += stream
        fields = "token_ids", "draft_tokens", "accepted_tokens", "finish_reason"
        answers = [[{field: getattr(piece, field) for field in fields} for piece in pieces] for pieces in answers]
        print(json.dumps({"answers": answers, "before": before, "during": during, "after": status()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
