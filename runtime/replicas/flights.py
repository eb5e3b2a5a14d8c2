"""What the server keeps of an open request: all that another engine needs to go on with it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.answers import Answer, Sink
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.hosted import Job
from enfilade.runtime.replicas.replica import Replica, Strike
from enfilade.runtime.replicas.wire_requests import pack_request
from enfilade.runtime.results import Output


class Flight:
    """A request. All its unfinished answers are on one replica, or wait for one."""

    def __init__(self, request: Request, seqs: list[Seq], sink: Sink) -> None:
        self.request = request
        self.prompt = seqs[0].tokens
        self.answers = [RemoteAnswer(self, index, seq, sink) for index, seq in enumerate(seqs)]
        """Those that are unfinished."""
        self.order = 0
        """Its place among all arrivals."""
        self.replica: Replica | None = None
        self.started = False
        """Whether that replica has begun to compute it."""
        self.aborted = False
        self.strikes: list[Strike] = []
        self._packed = pack_request(request, seqs[0])

    @property
    def salt(self) -> bytes:
        return self.answers[0].seq.salt

    def job(self, max_model_len: int) -> Job:
        answers = [
            (answer.key, answer.index, answer.seq.params.seed, answer.tokens, answer.seq.cached_tokens)
            for answer in self.answers
        ]
        return Job(self._packed, self.salt, self.answers[0].seq.params.unseeded, max_model_len, answers)


class RemoteAnswer(Answer):
    """An answer that an engine in another process makes. Its sequence holds only the prompt."""

    def __init__(self, flight: Flight, index: int, seq: Seq, sink: Sink) -> None:
        super().__init__(flight.request, index, seq, None, sink)
        self.flight = flight
        self.tokens: list[int] = []
        """Those that have been delivered."""
        self.key = 0
        """Names it to its engine. Each placement has a new one, so pieces from an earlier placement are ignored."""
        self.cleared_beyond = 0
        """The length that it could have reached by its last strike. Once it is longer, it did not cause that."""

    def receive(self, written: Sequence[Any]) -> Output:
        piece = wire.read_piece(written, self.request_id, self.index, len(self.seq.tokens))
        self.tokens += piece.token_ids
        self._num_tokens = len(self.tokens)
        self.seq.cached_tokens = piece.cached_tokens
        return piece

    def last_piece(self, error: EnfiladeError | None, tokenizer: Tokenizer | None) -> Output:
        """For when no engine holds it. As from an engine, the piece has the text that was being held back."""
        if not self.tokens:
            return self.end(error)
        twin = Answer(self.flight.request, self.index, replace(self.seq), tokenizer, self.sink)
        twin.resume(self.tokens)
        return twin.end(error)
