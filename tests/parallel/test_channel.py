from contextlib import closing

import msgpack
import pytest
import zmq

from enfilade.parallel.executor.channel import DriverEnd, RankEnd


@pytest.fixture
def driver():
    with closing(DriverEnd()) as end:
        yield end


def test_every_rank_gets_every_command_in_order(driver):
    assert driver.ticket.commands.startswith("tcp://127.0.0.1:")
    with closing(RankEnd(driver.ticket)) as one, closing(RankEnd(driver.ticket)) as two:
        assert driver.accept(30) and driver.accept(30)
        for number in range(3000):  # More than ZeroMQ queues by default.
            driver.send(["step", number])
        for rank in (one, two):
            assert [rank.receive(30)[1] for _ in range(3000)] == list(range(3000))
        two.send(["result", [1.5, None]])
        assert driver.receive(30) == ["result", [1.5, None]]


def test_a_peer_without_the_secret_is_neither_heard_nor_told(driver):
    wrong = RankEnd(driver.ticket._replace(secret=zmq.curve_keypair()[0]))
    with closing(wrong), zmq.Context() as context, context.socket(zmq.PUSH) as bare:
        bare.linger = 0
        bare.connect(driver.ticket.messages)
        bare.send(msgpack.packb("no key"))
        wrong.send("wrong key")
        with closing(RankEnd(driver.ticket)) as right:
            assert driver.accept(30)
            assert not driver.accept(0.5)
            driver.send("a prompt")
            right.send("right key")
            assert (right.receive(30), wrong.receive(0.2)) == ("a prompt", None)
            assert (driver.receive(30), driver.receive(0.2)) == ("right key", None)
