"""Each client's consumer group, under load, while members come and go and the broker is killed.

Most of a scenario is spent waiting for sessions to run out, so the groups of all selected clients
go through it side by side on one broker. Each test then reports how one client fared.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupType

from harness.group import MEMBERS, PARTITIONS, Group, records

pytestmark = pytest.mark.parametrize("client", MEMBERS)


def join_die_and_leave(group):
    first, second = group.join(), group.join()
    group.settle("two members joined")
    described = group.broker.describe_group(group.name)
    modern = group.client.endswith("-consumer")
    assert described.type == (ConsumerGroupType.CONSUMER if modern else ConsumerGroupType.CLASSIC)

    committed = group.catch_up()
    third = group.join()
    group.settle("a third member joined")
    assert not third.processed() & records(committed), "a new member read committed records again"

    group.kill(first)
    group.settle("a member was killed")

    group.leave(second)
    members = group.broker.describe_group(group.name).members
    assert len(members) == 1, "a member that left is still in the group"
    group.join()
    group.settle("one member left and another joined")
    group.catch_up()


def carry_on_after_restart(group):
    group.settle("the broker was killed")
    group.stop_load()
    written = group.catch_up()
    assert group.processed() == records(written)

    for member in group.live.copy():
        group.leave(member)
    assert group.broker.describe_group(group.name).state == ConsumerGroupState.EMPTY
    assert group.broker.committed(group.name) == dict.fromkeys(PARTITIONS, len(written))


def side_by_side(scenario, groups):
    """Runs the scenario on every group, and returns each client's failure or None."""
    with ThreadPoolExecutor(len(MEMBERS)) as pool:
        outcomes = {group.client: pool.submit(scenario, group) for group in groups}
    return {client: outcome.exception() for client, outcome in outcomes.items()}


def report(group, failure):
    if failure:
        print(*(member.complaints() for member in group.everyone), sep="\n")
        raise failure


@pytest.fixture(scope="module")
def broker(start_broker):
    with start_broker(short_sessions=True) as started:
        yield started


@pytest.fixture(scope="module")
def groups(request, broker):
    tests = [item for item in request.session.items if item.module is request.module]
    clients = {test.callspec.params["client"] for test in tests}
    with ExitStack() as stack:
        yield {client: stack.enter_context(closing(Group(broker, client))) for client in clients}


@pytest.fixture(scope="module")
def after_churn(groups):
    return side_by_side(join_die_and_leave, groups.values())


@pytest.fixture(scope="module")
def after_restart(broker, groups, after_churn):
    broker.crash_and_restart()
    healthy = [group for client, group in groups.items() if not after_churn[client]]
    return after_churn | side_by_side(carry_on_after_restart, healthy)


def test_every_record_is_processed_while_members_join_die_and_leave(groups, after_churn, client):
    report(groups[client], after_churn[client])


@pytest.mark.owns_broker
def test_every_record_is_processed_across_kill_9_of_the_broker(groups, after_restart, client):
    report(groups[client], after_restart[client])
