"""The Flower ClientApp. A reply depends on the ledger alone, and no message can start a fit.

The node's own configuration names the site's `folder`. A real site adds the last round that has `ended`:
a release waits for the end of its round, so that its time of departure does not tell how long the fit took.
For the same reason, a real site is off the line while a round closes.
"""

import json
import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from dpvger.base import files
from dpvger.base.logs import describe
from dpvger.federation import protocol
from dpvger.federation.protocol import REFERENCE_FILE, Reply, Request, Status
from dpvger.release import MAX_ROUND
from dpvger.secagg.messages import FromMember
from dpvger.studies.study import Study, disagreement
from sites.core.ledger import RECEIPTS_FILE, Ledger, Outgoing
from sites.core.shares import Shares
from sites.core.store import DISK, Disk

Fields = dict[str, Any]
log = logging.getLogger(__name__)


def client_app(disk: Disk) -> ClientApp:
    app = ClientApp()

    @app.query("releases")
    def releases(message: Message, context: Context) -> Message:
        through = int(context.node_config.get("ended", MAX_ROUND))
        return _reply(message, context, disk, partial(_missing_releases, through=through))

    @app.query("model")
    def model(message: Message, context: Context) -> Message:
        return _reply(message, context, disk, _keep_model)

    return app


app = client_app(DISK)


def _reply(
    message: Message, context: Context, disk: Disk, answer: Callable[[Ledger, Fields], Fields]
) -> Message:
    try:
        with Ledger(Path(str(context.node_config["folder"])), disk=disk) as ledger:
            request = dict(message.content.config_records[protocol.RECORD])
            fields = _refusal(ledger, request) or answer(ledger, request)
    except Exception as error:
        # Flower would send the exception's text to the server, and logs outlive retention.
        log.error("A message failed: %s.", describe(error))
        fields = {"status": Status.FAILED.value}
    return Message(RecordDict({protocol.RECORD: ConfigRecord(fields)}), reply_to=message)


def _refusal(ledger: Ledger, request: Fields) -> Fields | None:
    if request.get("version") != protocol.VERSION:
        log.error("The server speaks another version of the protocol. Upgrade dpvger on both sides.")
        return {"status": Status.OTHER_VERSION.value}
    terms = ledger.fact("study")
    if field := disagreement(terms, json.loads(request["study"])):
        log.error("The server's study differs from this site's in %.80r. Use the same study file.", field)
        return {"status": Status.OTHER_STUDY.value, "study": json.dumps(terms)}
    return None


def _missing_releases(ledger: Ledger, fields: Fields, through: int) -> Fields:
    request, resumed = Request.model_validate(fields), ledger.resumed_round()
    ours, held = {(each.round, each.sha256) for each in ledger.outgoing()}, request.held
    theirs = {(each.round, each.sha256) for each in held if each.sha256}
    if (lacked := max((round for round, _ in theirs - ours), default=0)) > resumed:
        ledger.halt("the server knows a release that this ledger does not, so it was lost or rolled back")
        ledger.note_lack(min(lacked, through))
    with suppress(sqlite3.Error):  # A full disk must not fail the reply.
        # Word of a round that has not ended would act only if its fit had, and so tell when that was.
        ledger.note_held([each for each in held if each.round <= through])
    summing = FromMember()
    if ledger.summing and not ledger.fact("closed"):
        with Shares(ledger) as shares:
            summing = shares.answer(request)
    unwanted, dropped = {*request.skip, *(sha256 for _, sha256 in theirs)}, set(ledger.dropped())
    withdrawn = set(ledger.fact("withdrawn") or ())
    lacking = [it for it in ledger.outgoing() if it.sha256 not in unwanted and it.round not in withdrawn]
    missing = [each for each in lacking if each not in dropped and resumed < each.round <= through]
    answers = (ledger.answer_to(call.roster) for call in request.calls)
    sent = (data for data in answers if data and files.sha256_of(data) not in unwanted)
    found, more = list[bytes](), False
    for data in chain(sent, map(partial(_checked, ledger), missing)):
        if more := bool(found) and sum(map(len, found)) + len(data) > protocol.REPLY_BYTES:
            break
        found.append(data)
    if ledger.fact("halted"):
        return {"status": Status.HALTED.value}
    reply = Reply.model_construct(
        releases=found,
        more=more,
        resumed=ledger.fact("resumed") or [],
        gone=[each.round for each in lacking if each in dropped],
        offers=summing.offers,
        hints=summing.hints,
    )
    return {"status": Status.OK.value, **reply.fields()}


def _checked(ledger: Ledger, outgoing: Outgoing) -> bytes:
    """Damaged bytes could be any page of the disk."""
    if files.sha256_of(data := ledger.release(outgoing.round)) != outgoing.sha256:
        ledger.halt(f"the ledger's copy of the release of round {outgoing.round} is damaged")
    return data


def _keep_model(ledger: Ledger, request: Fields) -> Fields:
    """Checks the container and the study; the weights are checked whenever the model is loaded."""
    data = request["model"]
    if data == b"":  # The server recalls it.
        for name in files.MODEL_FILE, REFERENCE_FILE, RECEIPTS_FILE:
            ledger.disk.remove(ledger.path.with_name(name))
        return {"status": Status.OK.value}
    if len(data) > files.MAX_BYTES:
        return {"status": Status.FAILED.value}
    header = files.unpack(data, "model", files.MODEL_FORMAT, "the server's model").header
    terms = ledger.fact("study")
    if disagreement(terms, {**terms, **Study.model_validate(header["study"]).terms()}):
        return {"status": Status.FAILED.value}
    ledger.disk.write(ledger.path.with_name(files.MODEL_FILE), data)
    for field, name in ("reference", REFERENCE_FILE), ("receipts", RECEIPTS_FILE):
        if 0 < len(text := request.get(field, "")) <= protocol.REFERENCE_BYTES:
            ledger.disk.write(ledger.path.with_name(name), text.encode())
    return {"status": Status.OK.value}
