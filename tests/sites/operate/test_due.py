"""Both statuses say when the next model is due, and the server's whom a sum has counted as lost."""

from dpvger.studies.calendar import written
from server.operate.status import read_status
from sites.operate.status import status_lines
from tests.support.rig import rows
from tests.support.summing import approve_all


def test_a_sites_status_says_when_its_share_leaves_and_what_a_restore_costs(ward_with):
    ward = ward_with(release_every=None)
    for round in 1, 2, 3:
        ward.pass_round(round, rows(range(10 * round, 10 * round + 10)))
    found, fourth = ward.status(), {"round": 4, "time": "2030-01-01T04:00:00+00:00"}
    assert (found["due"]["share"], found["due"]["model"], found["in_shares"]) == (fourth, fourth, 10)
    assert "restoring this folder" in "\n".join(status_lines(found))
    ward.pass_round(4, rows(range(50, 55)))
    found = ward.status()
    assert (found["due"]["share"]["round"], found["due"]["release"]["round"]) == (8, 5)
    assert (found["released"]["records"], found["in_shares"], found["shares"]) == (35, 0, [])


def test_the_statuses_name_whom_a_sum_waits_for_and_whom_it_has_counted_as_lost(dpvger, study):
    approve_all(dpvger)
    assert read_status(study.config).next_model == {
        "round": 2,
        "at": written(study.config.study.calendar().end(2)),
    }
    study.pass_rounds(1, 2)
    study.turn(away=["south"])
    assert "waits for south" in dpvger("server status hub")
    dpvger("server withdraw hub south --yes")
    study.turn(never=["south"])
    [opened] = study.sums()
    assert (opened["lost"], list(opened["members"])) == (["south"], ["north", "west"])
    assert "next model is due after round 4" in dpvger("server status hub")
    assert study.wards[0].status()["called_lost"] == ["south"]
