import pytest

from kvxfer.control.rpc import Call, RpcServer
from kvxfer.workload.messages import Gather
from kvxfer.workload.rendezvous import Rendezvous


class Meeting(Rendezvous):
    """Keeps each result or error in `answers`."""

    def __init__(self):
        super().__init__()
        self.answers, self._server = [], RpcServer()
        self._server.on(Gather, self.gather)

    def join(self, peer, number, size, value=None):
        def respond(result, error):
            self.answers.append(error or result)

        self._server.dispatch(Call(Gather(1, value, "job", number, size), peer, respond))


@pytest.fixture
def meeting():
    return Meeting()


def test_ranks_are_answered_together_and_two_jobs_of_one_name_do_not_mix(meeting):
    meeting.join("p1", 1, 2, "one")
    assert meeting.answers == []
    meeting.join("other", 1, 2, "?")
    assert meeting.answers.pop().reason == "duplicate"
    meeting.leave("other")
    meeting.join("p0", 0, 2, "zero")
    assert meeting.answers == [["zero", "one"]] * 2


def test_a_rank_that_leaves_fails_the_others_and_frees_the_name(meeting):
    for rank in range(3):
        meeting.join(f"p{rank}", rank, 3)
    meeting.answers.clear()
    meeting.join("p0", 0, 3)
    meeting.leave("p2")
    meeting.join("p1", 1, 3)
    assert [answer.reason for answer in meeting.answers] == ["peer_lost"] * 2
    meeting.join("new", 0, 1, "again")
    assert meeting.answers[-1] == ["again"]
