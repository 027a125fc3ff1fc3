from concurrent.futures import Future

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from pipeline.engine.batch import Chunk
from pipeline.engine.kernels import attention, host_memory, int8
from pipeline.engine.kernels.cpu_attention import GroupedDecode, InPlaceDecode
from pipeline.engine.loading import build_engine
from pipeline.engine.request import Options, Request
from pipeline.engine.scheduling.inflight import Job
from pipeline.engine.settings import EngineSettings
from pipeline.errors import UsageError
from tests.small_models import small_model


def family_tree(rng, count):
    """Sequences of which each starts like the one before, for a random length."""
    sequences, used = [np.empty(0, np.int64)], 0
    for _ in range(count):
        kept = sequences[-1][: rng.choice([0, 40, 150, 150, 150, 999])][:-1]
        own = used + np.arange(rng.choice([1, 5, 200]))
        sequences.append(
            np.concatenate([kept, rng.permutation(own) if rng.random() < 0.2 else own])
        )
        used = own[-1] + rng.integers(1, 3)
    return sequences[1:], used


@pytest.mark.parametrize("kind", [GroupedDecode, InPlaceDecode])
@pytest.mark.parametrize(("count", "kv_heads"), [(1, 4), (7, 1), (16, 4), (45, 2)])
def test_decode_attention_equals_one_sequence_at_a_time(kind, count, kv_heads):
    torch.manual_seed(count)
    sequences, slots = family_tree(np.random.default_rng(count), count)
    cache, query = torch.full((2, kv_heads, slots, 8), torch.nan), torch.randn(4, count, 8)
    written = np.unique(np.concatenate(sequences))
    cache[:, :, written] = torch.randn(2, kv_heads, len(written), 8)
    found = kind(sequences, 4, cache[0])(query, *cache, 0.3)
    for row, sequence in enumerate(sequences):
        keys, values = cache[:, :, sequence].repeat_interleave(4 // kv_heads, 1)
        expected = (0.3 * query[:, row, None] @ keys.mT).softmax(-1) @ values
        torch.testing.assert_close(found[:, row], expected[:, 0])


def test_a_few_long_sequences_do_not_pad_every_group():
    lengths = [2000] * 16 + [20] * 240
    sequences = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    assert GroupedDecode(sequences, 1, torch.empty(1, 1, 8))._slots.numel() < 3 * sum(lengths)


def test_one_sequences_overflow_does_not_reach_its_group():
    cache, qkv = torch.zeros(2, 1, 2, 8).half(), torch.ones(2, 1, 8).half()
    qkv[0] = torch.nan
    attend = attention.BatchAttention([Chunk([0], np.array([n]), 1) for n in (0, 1)], 1, cache[0])
    assert attend(qkv, qkv, qkv, cache, 1.0)[1].tolist() == [1.0] * 8


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("inputs", [256, 24, 7])
def test_int8_is_close_and_a_row_does_not_feel_the_others(monkeypatch, packed, inputs):
    if not packed:
        monkeypatch.setattr(int8, "can_pack", lambda: False)
    torch.manual_seed(0)
    weight, bias = torch.randn(40, inputs), torch.randn(40)
    x = torch.randn(5, inputs) * torch.tensor([1, 1e4, 1e-4, 0, 1])[:, None]
    x[4, 3] = 50
    layer = int8.Int8Linear(weight, bias)
    error = (layer(x) - bias - x @ weight.T).norm(dim=1)
    assert (error <= 0.025 * (x @ weight.T).norm(dim=1)).all()
    torch.testing.assert_close(layer(x[:1]), layer(x)[:1])


@pytest.mark.skipif(not int8.can_pack(), reason="this CPU has no FBGEMM")
def test_the_largest_int8_products_do_not_saturate():
    torch.manual_seed(0)
    steps, _ = int8.quantize(
        torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(30, 64)])
    )
    x = torch.full((1, 64), 127.0)
    assert int8._multiply(x, int8._pack(steps, torch.ones(32))).equal(x @ steps.float().T)


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(UsageError, match="int8 is for a CPU"):
        EngineSettings(dtype="int8").resolved(gpu=True)


class HostTraffic(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = (
        "tolist",
        "item",
        "nonzero",
        "__bool__",
        "__int__",
        "__float__",
        "tensor",
        "new_tensor",
    )
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        moves = function.__name__ == "to" and isinstance(args[1], torch.device)
        self.count += moves or function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_a_step_waits_for_the_device_no_more_often_in_a_larger_batch(tokenizer_dir, monkeypatch):
    monkeypatch.setattr(attention, "reads_in_place", lambda keys: False)
    kinds = [{"n": 2, "top_k": 9}, {"num_beams": 2}, {"temperature": 0}, {"ban_words": ["a"]}]

    def waits(copies):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_dir)
        engine = build_engine(small_model("llama"), tokenizer, EngineSettings(device="cpu"))
        engine.close()
        for kind in kinds * copies:
            options = Options(seed=0, logprobs=1, force_words=["def"], **kind)
            engine._scheduler.add(Job(engine._intake(Request("x = 1", options)), Future()))
        engine._scheduler.step()
        with HostTraffic() as traffic:
            engine._scheduler.step()
        assert engine._scheduler.load.batch == 6 * copies
        return traffic.count

    assert 0 < waits(1) == waits(10)


@pytest.mark.parametrize(("limit", "most"), [("9000", 4500), ("max", None)])
def test_free_memory_respects_a_containers_limit(monkeypatch, tmp_path, limit, most):
    files = {"max": limit, "current": "5000", "stat": "anon 4500\ninactive_file 500"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    monkeypatch.setattr("pipeline.memory._CGROUP", tmp_path)
    free = host_memory.free_bytes("cpu")
    assert free == most if most else free > 9000
