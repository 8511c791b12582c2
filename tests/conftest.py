import os

from hypothesis import HealthCheck, settings

from dpvger.offline import forbid_calls_home

forbid_calls_home()
# The tests' tensors are tiny, and threads that wait on a busy machine cost far more than they give.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):  # Tests read what commands print, as plain text.
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
