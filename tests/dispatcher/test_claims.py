import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.read.core.job_client import Member
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dispatcher.claims import Claims


class Job:
    """Its members have their tokens as job client ids, plus the number of restarts."""

    def __init__(self, members):
        self.stored, self.restarts = pb.ClaimTable(), 0
        self.members = [Member(0, token=100 * (number + 1)) for number in range(members)]
        self.restart(journal=False)
        for member in self.members:
            self.check_in(member)

    def restart(self, journal):
        self.restarts += 1
        self.claims = Claims(self.stored if journal else pb.ClaimTable(), self.stored.CopyFrom, lambda: 0.0, 0.0, 10.0)

    def check_in(self, member):
        self.claims.check_in(member.token + self.restarts, member.check_in())
        member.learn(pb.ClaimTable.FromString(self.claims.claim_table.SerializeToString()))

    def claim(self, member, begins=False, heard=True):
        request = pb.ClaimSplitsRequest(
            job_client_id=member.token + self.restarts, check_in=member.check_in(), splits=2, begins=begins
        )
        answer = self.claims.claim(request)
        if heard:
            self.check_in(member)
        return answer


@given(st.lists(st.tuples(st.sampled_from(["claim", "claim", "unheard", "crash", "journaled"]), st.integers(0, 2))))
def test_each_split_is_claimed_once_across_lost_answers_and_restarts(actions):
    job, asking, firsts = Job(3), set(), []
    for member in job.members:
        job.check_in(member)

    def claim(number, heard):
        member = job.members[number]
        if number not in asking:
            member.move_to(0)
        asking.add(number)
        if (answer := job.claim(member, heard=heard)) is not None and heard:
            asking.remove(number)
            firsts.append(answer[0])

    for action, number in actions:
        if action in ("crash", "journaled"):
            job.restart(journal=action == "journaled")
        else:
            claim(number, heard=action == "claim")
    for member in job.members:
        job.check_in(member)
    for number in list(asking):
        claim(number, heard=True)
    assert sorted(firsts) == list(range(0, 2 * len(firsts), 2))


def test_a_member_that_was_given_up_does_not_run_again_what_the_others_have_finished_since():
    job = Job(2)
    stayed, away = job.members
    away.move_to(0)
    assert job.claim(away, begins=True) == (0, 2)
    job.claims.drop(away.token + job.restarts)
    for epoch in range(3):
        stayed.move_to(epoch)
        job.claim(stayed, begins=True)
    for epoch, first in enumerate([ENDLESS, ENDLESS, 2]):
        away.move_to(epoch)
        assert job.claim(away, begins=epoch > 0) == (first, 2)


@pytest.mark.parametrize("arrives", ["before", "after", "never"])
def test_a_request_whose_answer_a_leaving_member_never_heard_loses_no_split(arrives):
    job = Job(2)
    stayed, left = job.members
    stayed.move_to(0)
    assert job.claim(stayed) == (0, 2)
    left.move_to(0)
    late = pb.ClaimSplitsRequest(job_client_id=left.token + job.restarts, check_in=left.check_in(), splits=2)
    if arrives == "before":
        job.claims.claim(late)
    left.hand_back([pb.Unread(epoch=0, of_request=left.sequence)])
    job.check_in(left)
    job.check_in(left)  # the answer to the first may be lost
    if arrives == "after":
        job.claims.claim(late)
    unread = [(one.first_split, one.stop_split) for one in job.claims.claim_table.handed_back.values()]
    stayed.move_to(0)
    assert (unread, job.claim(stayed)) == (([(2, 4)], (4, 2)) if arrives == "before" else ([], (2, 2)))
