"""Finds out at a site's start whether its encoder loads, without holding up deletion."""

import logging

from dpvger.errors import Failure, InputError
from dpvger.studies.study import Study
from sites.service import jobs
from sites.service.worker import Job, Worker

log = logging.getLogger(__name__)


class EncoderProbe:
    """Encodes no records in a child, which fetches any weights that the encoder needs."""

    def __init__(self, worker: Worker, study: Study) -> None:
        self._job: Job | None = worker.start(jobs.probe_request(study))

    def poll(self) -> None:
        try:
            if self._job and self._job.result() is not None:
                self._job = None
        except (InputError, Failure) as error:
            self._job = None
            log.error(
                "The encoder cannot be loaded: %s. Every fit fails until that is mended. Deletion goes on.",
                str(error).rstrip("."),
            )
