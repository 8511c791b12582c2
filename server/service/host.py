"""The ServerApp's host in a deployment. It needs no calendar: a round counts when its releases come."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid

from dpvger.base import stopping
from dpvger.base.devices import pick_device
from dpvger.base.disk import remove_partial_files
from dpvger.data.notes import notes_on
from dpvger.data.reading import read_records
from dpvger.federation.study_file import check_unchanged
from dpvger.learning.explanation import explanation
from dpvger.learning.training import classifier_kind, train_model
from dpvger.models.model import Model
from dpvger.privacy.accounting import after_resumptions
from dpvger.secagg.keys import sealing_keys
from server.core import results
from server.core.app import server_app
from server.core.library import Library
from server.core.scoring import Scorer
from server.core.site_state import SiteState
from server.core.trainer import History, Trainer
from server.report.page import write_report
from server.service.config import ServerConfig, State

Admit = Callable[[dict[bytes, str]], None]
log = logging.getLogger(__name__)


class RealHost:
    """The caller holds the folder."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, settings = config, config.settings
        self.patience = 2 * config.poll
        self._state = State.load(config.folder)
        terms = config.study.all_terms()
        check_unchanged(self._state.terms or terms, terms, config.folder)
        self._scorer = _scorer(config)
        remove_partial_files(config.folder)
        summing = (config.study.aggregation, config.study.timetable.last, config.grace)
        opening = (config.lost_after, sealing_keys(config.folder))
        self.library = Library(config.releases, config.study, self.warn, *summing, None, *opening)
        device = pick_device(settings.device)
        history = History(config.folder, settings.keep_models)
        classifier_kind(config.study, settings.classifier)
        self.trainer = Trainer(
            config.folder, settings.classifier, settings.seed, device, self.warn, settings.half_life, history
        )
        self._training = {"classifier": settings.classifier.model_dump(mode="json"), "seed": settings.seed}
        self._training |= {"half_life": settings.half_life} if settings.half_life else {}
        if self._state.training != self._training:
            self.trainer.model = None
        self._published: tuple[Model | None, Any] | None = None
        self._reference: tuple[Model | None, str] = None, ""
        self._sites: dict[int, str] = {}
        self._admitted: dict[bytes, str] = {}
        kept = {site: SiteState.restored(saved) for site, saved in self._state.sites.items()}
        self.site_states = defaultdict(SiteState, kept)
        self._remember(terms=terms, sites=self._saved_states())

    def run(self, grid: Grid, admit: Admit, rest: Callable[[float], None] = time.sleep) -> None:
        """Runs the ServerApp until something fails.

        `admit` is told the listed keys before each turn. After one that ended well, `rest` waits.
        """
        self._grid, self._admit, self._rest = grid, admit, rest
        server_app(self, self.site_states)(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))

    def turns(self) -> Iterator[int]:
        while True:
            began = time.monotonic()
            self.library.refresh()
            barred = self.library.withdrawn.sites
            admitted = self._config.admitted(self.warn)
            self._admitted = {key: site for key, site in admitted.items() if site not in barred}
            self._admit(self._admitted)
            nodes = [node for node in self._grid.get_nodes() if node.public_key in self._admitted]
            self._sites = {node.node_id: self._admitted[node.public_key] for node in nodes}
            yield self._newest()
            self._rest(max(0.0, began + self._config.poll - time.monotonic()))
            stopping.check()

    @property
    def all_connected(self) -> bool:
        return all(self.site_states.get(site, SiteState()).connected for site in self._admitted.values())

    def site_of(self, node: int) -> str | None:
        return self._sites.get(node)

    def reference(self) -> str:
        if (model := self.trainer.model) is not self._reference[0]:
            found = model and explanation(model, self.library.favouring_recent(model.half_life))
            self._reference = model, json.dumps(found["cohort"]["labels"]) if found else ""
        return self._reference[1]

    def warn(self, message: str) -> None:
        log.warning("%s", message)

    def catch_up(self) -> None:
        """Brings the model and the results in step with the library, without a word to the sites."""
        self.trainer.update(self.library)
        self.after_turn(self._newest())

    def score_skipped_rounds(self) -> None:
        """A busy server trains once for several rounds. This scores the others, from their releases."""
        releases, settings = sorted(self.library.replay.releases), self._config.settings
        rounds = {each["round"]: each for each in self._state.rounds}
        for round in sorted({round for _, round in releases} - rounds.keys()):
            replay = self.library.favouring_recent(settings.half_life, round)
            if self._scorer and replay.labels:
                model = train_model(replay, settings.classifier, settings.seed, pick_device(settings.device))
                rounds[round] = _scores(self._scorer, model, round)
        self._remember(rounds=[rounds[round] for round in sorted(rounds)])
        self._published = None
        self.catch_up()

    def after_turn(self, round: int) -> None:
        model, library = self.trainer.model, self.library
        self._remember(sites=self._saved_states())
        resumed = {site: len(own.resumed) for site, own in self.site_states.items() if own.resumed}
        waiting = {name: each.missing for name, each in library.pending.items()}
        basis = (library.withdrawn, resumed, waiting)
        if self._published and self._published[0] is model and self._published[1] == basis:
            return
        rounds = self._rounds()
        outcome = results.results_of(library, rounds)
        for site, own in outcome["sites"].items():
            own["resumed"] = times = resumed.get(site, 0)
            own["epsilon"], own["delta"] = after_resumptions(own["epsilon"], own["delta"], times)
        outcome["round"] = self._newest()
        plain = [own["releases"] for own in outcome["sites"].values() if "aggregation" not in own]
        outcome["next_model"] = results.next_model(self._config.study, self._newest(), plain)
        outcome["settings"] = {**self._training, **self._config.study.calendar_terms()}
        if card := self._config.study.card:
            outcome["card"] = card.model_dump(exclude_none=True)
        outcome["withdrawn"] = {site: sorted(each) for site, each in library.withdrawn.releases.items()}
        results.write_json(self._config.folder / results.FILE, outcome)
        write_report(self._config.folder, outcome, library, self._scorer if model else None)
        self._remember(rounds=rounds, training=self._training, withdrawn=library.withdrawn)
        before, self._published = self._published, (model, basis)
        if model and not (before and before[0] is model):
            accuracy = rounds[-1].get("accuracy") if rounds else None
            scored = "" if accuracy is None else f" Its accuracy on the validation file is {accuracy:.1%}."
            log.info(
                "A new model is ready (releases: %d, to round %d).%s",
                len(model.releases),
                self._newest(),
                scored,
            )

    def _rounds(self) -> list[results.Json]:
        """The scores of a model that saw a withdrawn release go too."""
        before, newest = self._state.withdrawn, self._newest()
        dropped = self.library.withdrawn.releases.items()
        first = min([newest, *(r for site, rounds in dropped for r in rounds if not before.covers(site, r))])
        rounds = [each for each in self._state.rounds if each["round"] < first]
        if not self._scorer:
            return []
        if self.trainer.model:
            rounds.append(_scores(self._scorer, self.trainer.model, newest))
        return rounds

    def _newest(self) -> int:
        return max((round for _, round in self.library.replay.releases), default=0)

    def _saved_states(self) -> dict[str, dict[str, Any]]:
        return {site: own.saved() for site, own in sorted(self.site_states.items())}

    def _remember(self, **changes: Any) -> None:
        if (state := self._state.model_copy(update=changes)) != self._state:
            state.save(self._config.folder)
            self._state = state


def _scores(scorer: Scorer, model: Model, round: int) -> results.Json:
    seen = list(model.counts)
    return {"round": round, "seen": seen, "releases": len(model.releases), **scorer.score(model, seen)}


def _scorer(config: ServerConfig) -> Scorer | None:
    if config.settings.validation is None:
        return None
    path = config.file(config.settings.validation)
    reading = read_records(path, config.study.without_ids(), "test")
    for note in notes_on(reading, str(path)):
        log.warning("%s", note)
    if not len(reading.records):  # No reason to stop: that would hold up a withdrawal too.
        log.error("%s: gives no usable record, so no model is scored. Mend it, and restart.", path)
    return Scorer(config.study.study, reading.records)
