"""The server: its library of releases, its Flower ServerApp and its commands."""

from dpvger.base.machine import forbid_calls_home

forbid_calls_home()
