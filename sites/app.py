"""The Flower ClientApp. A reply depends on the ledger alone, and no message can start a fit.

The node's own configuration names the site's `folder`.
"""

import json
import logging
import traceback
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from dpvger import files, protocol
from dpvger.disk import write_atomically
from dpvger.protocol import Status
from dpvger.study import Study, disagreement
from sites.ledger import Ledger

Fields = dict[str, Any]
log = logging.getLogger(__name__)
app = ClientApp()


@app.query("releases")
def releases(message: Message, context: Context) -> Message:
    return _reply(message, context, _missing_releases)


@app.query("model")
def model(message: Message, context: Context) -> Message:
    return _reply(message, context, _keep_model)


def _reply(message: Message, context: Context, answer: Callable[[Ledger, Fields], Fields]) -> Message:
    try:
        with closing(Ledger(Path(str(context.node_config["folder"])))) as ledger:
            request = dict(message.content.config_records[protocol.RECORD])
            fields = _refusal(ledger, request) or answer(ledger, request)
    except Exception as error:
        # Flower would send the exception's text to the server, and logs outlive retention.
        place = traceback.extract_tb(error.__traceback__)[-1]
        log.error(
            "A message failed: %s at %s:%s", type(error).__name__, Path(place.filename).name, place.lineno
        )
        fields = {"status": Status.FAILED.value}
    return Message(RecordDict({protocol.RECORD: ConfigRecord(fields)}), reply_to=message)


def _refusal(ledger: Ledger, request: Fields) -> Fields | None:
    if request.get("version") != protocol.VERSION:
        return {"status": Status.OTHER_VERSION.value}
    terms = ledger.fact("study")
    if field := disagreement(terms, json.loads(request["study"])):
        log.error("The server's study differs from this site's in %.80r. Use the same study file.", field)
        return {"status": Status.OTHER_STUDY.value, "study": json.dumps(terms)}
    return None


def _missing_releases(ledger: Ledger, request: Fields) -> Fields:
    ours = {protocol.mention(each.round, each.sha256): each.round for each in ledger.receipts()}
    theirs = set(request["have"])
    if not theirs <= ours.keys():
        ledger.halt("the server knows a release that this ledger does not, so it was lost or rolled back")
    if ledger.fact("halted"):
        return {"status": Status.HALTED.value}
    missing = [round for mention, round in ours.items() if mention not in theirs]
    found: list[bytes] = []
    for round in missing:
        data = ledger.release(round)
        if found and sum(map(len, found)) + len(data) > protocol.REPLY_BYTES:
            break
        found.append(data)
    return {"status": Status.OK.value, "releases": found, "more": len(found) < len(missing)}


def _keep_model(ledger: Ledger, request: Fields) -> Fields:
    """Checks the container and the study; the weights are checked whenever the model is loaded."""
    data = request["model"]
    if len(data) > files.MAX_BYTES:
        return {"status": Status.FAILED.value}
    header = files.unpack(data, "model", files.MODEL_FORMAT, "the server's model").header
    if disagreement(ledger.fact("study"), Study.model_validate(header["study"]).terms()):
        return {"status": Status.FAILED.value}
    write_atomically(ledger.path.with_name(files.MODEL_FILE), data)
    return {"status": Status.OK.value}
