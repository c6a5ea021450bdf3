"""A replay file that the first release wrote gives the run that it gave then."""

import json

import pytest
import released
from samples import sample

from covey.sim import replay

REPLAYS = {"{name}@{occurrence}".format(**each[0]["faults"][0]): each for each in sample("replays")}


@pytest.mark.parametrize("name", REPLAYS)
def test_the_same_faults_strike_and_the_same_events_follow(name, tmp_path):
    file, checks, faults, events = REPLAYS[name]
    (path := tmp_path / "replay.json").write_text(json.dumps(file))
    report = replay(released.simulated(), path)
    assert not [note for note in report.notes if "another definition" in note]
    assert sorted(finding.check for finding in report.failures) == checks
    assert len(report.failures[0].faults) == faults
    assert [[e.event_id, e.status] for e in report.failures[0].trace.events] == events
