import pytest
from simulation.plant import BUGS, hunt
from simulation.world import World

SEEDS = 200


@pytest.mark.parametrize("first", range(0, 4 * SEEDS, SEEDS))
def test_generated_programs_keep_the_guarantees_under_crashes(first):
    for seed in range(first, first + SEEDS):
        violation = World(seed).run()
        assert violation is None, f"See: python -P tests/simulation/soak.py --show {seed}"


def test_a_seed_repeats_move_for_move():
    def story(seed):
        world = World(seed, verbose=True)
        world.run()
        return world.ledger.log

    stories = [story(seed) for seed in range(20)]
    assert stories == [story(seed) for seed in range(20)]
    assert any("crash" in line for lines in stories for line in lines)


@pytest.mark.parametrize(
    ("bug", "check"),
    [
        ("calls are released before the commit", "nothing starts before its commit"),
        ("a call starts while a cancel passes an unloaded run", "no call starts after a cancel"),
        ("an unloaded run forgets its timer", "a sleep ends at its deadline"),
    ],
)
def test_a_planted_bug_is_caught(bug, check):
    _, violation = hunt(bug, 4 * SEEDS)
    assert violation.check == check


def test_every_bug_can_still_be_planted():
    """Planting raises once the source that it edits has changed."""
    for plant, *arguments in BUGS.values():
        with plant(*arguments):
            pass
