"""The corpus, with no contract. COVEY_SEEDS=10000 gives each mended twin its full share."""

import os

import pytest
from sim_corpus import BUGS

from covey.sim import replay, simulate

TWIN_SEEDS = int(os.environ.get("COVEY_SEEDS", 100))


def search(case, **options):
    return simulate(case.group, case.messages, together=case.together, **options)


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_does_harm_on_the_real_runtime_and_its_fix_does_none(name):
    broken, mended = (BUGS[name][0](fixed) for fixed in (False, True))
    assert (broken.harm(broken.group), mended.harm(mended.group)) == (True, False)


@pytest.mark.parametrize("name", [name for name, (_, check, _) in BUGS.items() if check])
@pytest.mark.slow
def test_the_default_seeds_find_a_bug_and_name_its_cause(name, tmp_path):
    make, check, cause = BUGS[name]
    case = make(False)
    for first in range(0, 1000, 25):  # the default thousand, but no more of them than it takes
        found = search(case, seeds=25, first_seed=first).failures
        if named := [each for each in found if each.check == check and cause in each.message]:
            break
    assert named, found
    named[0].save(file := tmp_path / "bug.json")
    assert named[0].message in [each.message for each in replay(case.group, file).failures]


@pytest.mark.timeout(180 + TWIN_SEEDS // 5)
@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_fixed_bug_has_no_finding(name):
    report = search(BUGS[name][0](True), seeds=TWIN_SEEDS)
    assert (report.passed, report.completed > 0) == (True, True), report


def test_enough_bugs_are_found_with_one_message_and_no_option():
    plain = [check for make, check, _ in BUGS.values() if make(False).messages == "o1"]
    assert len(plain) >= 20
    assert sum(check is not None for check in plain) >= 18
