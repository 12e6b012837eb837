from tensorboard.backend.event_processing.io_wrapper import IsSummaryEventsFile

from fastev.format.names import file_name, seconds_in


def test_tensorboard_knows_the_names_and_they_sort_by_time_and_number():
    moments = [(999_999_999, 10), (1_000_000_000, 9), (1_000_000_000, 10), (1_000_000_001, 0)]
    names = [file_name(seconds, "host", 7, number, ".x") for seconds, number in moments]
    assert names == sorted(names)
    assert all(map(IsSummaryEventsFile, names))


def test_the_time_in_other_writers_names():
    assert seconds_in("bucket/run/events.out.tfevents.1700000000.host.12.0.v2") == 1_700_000_000
    assert seconds_in("events.out.tfevents.1700000000.host") == 1_700_000_000
    assert seconds_in("projector_config.pbtxt") is None
