import fuzzing
import pytest


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_mutated_input_gives_values_or_a_clear_error_alike_on_all_paths(target):
    for seed in range(300):
        fuzzing.run(target, seed)
