"""One hospital: its records, its ledger and its Flower ClientApp."""

from dpvger.base.machine import forbid_calls_home

forbid_calls_home()
