"""The internals of Flower that a run without a SuperLink needs."""

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["Run", "begin_run", "federated_average", "over_the_wire"]


def begin_run(run: int, server_node: int) -> Run:
    """Flower makes no message until it knows who is sending."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run, 1, server_node
    return Run.create_empty(run)


def over_the_wire(message: Message, message_id: str) -> Message:
    proto = message_to_proto(message)
    proto.metadata.message_id = message_id
    return message_from_proto(proto)


def federated_average(replies: list[RecordDict]) -> ArrayRecord:
    """What Flower's own FedAvg strategy computes."""
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    return aggregate_arrayrecords(replies, "num-examples")
