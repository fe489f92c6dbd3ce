import os

import torch

import mbpo
from tests.helpers import CPU, make_buffer, make_random_transitions


def test_full_buffer_keeps_newest_rows():
    data = make_random_transitions(mbpo, 12, reward=torch.arange(12.0))
    buffer = make_buffer(mbpo, data.select(slice(5)), capacity=7)
    assert set(buffer.sample(200).reward.tolist()) == set(range(5))
    buffer.add(data.select(slice(5, 12)))
    batch = buffer.sample(200)
    assert set(batch.reward.tolist()) == set(range(5, 12))
    torch.testing.assert_close(batch, data.select(batch.reward.long()))


def test_state_dict_holds_only_valid_rows():
    buffer = make_buffer(mbpo, make_random_transitions(mbpo, 9000), capacity=10_000)
    newest_data = make_random_transitions(mbpo, 1100)
    buffer.add(newest_data)
    buffer.keep_newest(200)
    torch.save(buffer.state_dict(), "buffer.pt")
    assert os.path.getsize("buffer.pt") < 200 * 105 + 5000  # a row has 26 floats and 1 bool
    loaded = mbpo.ReplayBuffer(30_000, 11, 3, CPU)
    loaded.load_state_dict(torch.load("buffer.pt"))
    assert (loaded.size, loaded.added_count) == (200, 10_100)
    torch.testing.assert_close(loaded.storage.select(slice(9900, 10_100)), newest_data.select(slice(900, None)))
