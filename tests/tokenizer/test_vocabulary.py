import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from pipeline.errors import InputError
from pipeline.tokenizer.vocabulary import Vocabulary
from tests.engine.fakes import Bench, wanting


@pytest.fixture(scope="module")
def sentencepiece():
    """Built as Llama 2's is: a mark for spaces, byte fallback, and BOS."""
    entries = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijnortux"]
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "r"), ("▁r", "e"), ("▁", "x")]
    entries += ["".join(merge) for merge in merges]
    vocab = {entry: index for index, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["</s>", "<s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def test_pieces_join_to_what_codegens_tokenizer_decodes(public_data):
    tokenizer = Tokenizer.from_file(str(public_data / "codegen-tokenizer" / "tokenizer.json"))
    vocabulary = Vocabulary(tokenizer, 51_200, [50_256])
    assert vocabulary.missing.nonzero()[0].tolist() == list(range(50_295, 51_200))
    ids = [token for token in range(50_295) if token != 50_256]
    random.Random(0).shuffle(ids)
    joined = b"".join(vocabulary.pieces[token] for token in ids)
    assert joined.decode(errors="replace") == tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("healing", [False, True])
def test_every_space_survives_sentencepiece_and_bos_comes_once(sentencepiece, healing):
    prompt, completion = "def f(x):\n", "    return ' '.join(x) , 1  # é"
    bench = Bench(sentencepiece, wanting(sentencepiece, f"<s> {prompt}{completion}"))
    [sample] = bench.run(prompt, temperature=0, token_healing=healing).samples
    fed = list(bench.model.first_context())
    assert sample.text == completion
    assert sentencepiece.decode(fed + list(sample.tokens)) == prompt + completion
    assert (fed[0], fed.count(1)) == (1, 1)


def test_a_truncated_prompt_keeps_its_bos(sentencepiece):
    bench = Bench(sentencepiece, context=6)
    bench.run("abcdefg", max_tokens=2, truncate_prompt=True)
    fed = [sentencepiece.id_to_token(token) for token in bench.model.first_context()]
    assert fed == ["<s>", "e", "f", "g"]


def test_a_tokenizer_whose_tokens_have_no_fixed_bytes_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "##b": 1}))
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(InputError, match="WordPiece"):
        Vocabulary(tokenizer, 2, [])
