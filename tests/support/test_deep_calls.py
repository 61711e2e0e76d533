import resource

from fxfusion.support.deep_calls import calls_deeply


def descend(depth):
    return depth and descend(depth - 1) + 1


def test_deep_calls_do_not_fault_their_frames_in_again_and_again():
    @calls_deeply
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert [descend(400) for _ in range(2000)] == [400] * 2000
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert faults() < 1000
