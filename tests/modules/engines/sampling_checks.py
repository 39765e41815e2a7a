"""What every engine must do with filters and stop strings. The policy is the tiny Omni."""

from dataclasses import replace
from itertools import pairwise

import torch

from omni.modules.engines.engine import Request
from omni.modules.engines.filtering import filtered
from omni.modules.settings.sampling import Filters
from omni.modules.types.rollouts import Encoded
from tests.helpers import encode, question


@torch.no_grad()
def assert_filters_as_in_torch(policy, engine):
    """A sampled token's log-prob tells how much was cut, and so shows another order of the filters too."""
    encoded = encode(policy, question())
    logits = policy.next_token_logits(policy.decoder(input_ids=encoded.ids[None]).last_hidden_state[:, -1], 0.7)
    choices = [Filters(top_p=0.5), Filters(top_k=5), Filters(min_p=0.3), Filters(0.6, 8, 0.05), Filters(0.6, 40, 0.3)]
    results = engine.generate([Request(encoded, 16, 1, filters=filters) for filters in choices], 0.7, seed=0)
    for filters, rollouts in zip(choices, results, strict=True):
        (expected,) = filtered(logits.log_softmax(-1), filters)
        ids = torch.cat([rollout.ids for rollout in rollouts])
        assert 1 < len(ids.unique()) <= expected.isfinite().sum() < 100, filters
        torch.testing.assert_close(torch.cat([r.logprobs for r in rollouts]), expected[ids], atol=1e-3, rtol=0)


def assert_stop_strings_end_rollouts(policy, engine, continues):
    """Strings are taken from what the engine writes without any, and the same seeds must then end right there."""
    tokenizer = policy.family.tokenizer
    encoded = encode(policy, question(1, text="Is it green?"))
    request = Request(encoded, 16, 24, seed=5)
    (whole,) = engine.generate([request], 1.0, seed=0)
    prefixes = [[tokenizer.decode(r.ids[:length]) for length in range(1, len(r.ids) + 1)] for r in whole]
    pieces = [[tokenizer.decode(token) for token in rollout.ids] for rollout in whole]
    pairs = [a + b for texts in pieces for a, b in pairwise(texts) if (a + b).isascii()]
    wide = [
        character for *_, text in prefixes for character in text if not character.isascii() and character != "\ufffd"
    ]
    tags = [text for texts in pieces for text in texts[:-1] if text.startswith("<") and len(text) > 1]
    lasts = [(texts[-1], "".join(texts[:-1])) for texts in pieces if len(texts) == 24]
    cases = {
        "across tokens": pairs[:6],
        "within a token, and in the prompt": ["gre"],
        "of several bytes": wide[:3],
        "special tokens": tags[:2],
        "the prompt's end": [encoded.text[-3:], pairs[0]],
        "at the limit": [text for text, earlier in lasts if text.isascii() and text not in earlier][:1],
    }
    results = engine.generate([replace(request, stop=tuple(stop)) for stop in cases.values()], 1.0, seed=0)
    for (name, stop), rollouts in zip(cases.items(), results, strict=True):
        ends = [
            next((n for n, text in enumerate(texts, 1) if any(s in text for s in stop)), None) for texts in prefixes
        ]
        assert any(ends), name
        assert name != "at the limit" or 24 in ends
        for rollout, plain, end in zip(rollouts, whole, ends, strict=True):
            assert rollout.ids.tolist() == plain.ids[:end].tolist(), name
            assert rollout.truncated == (plain.truncated and end is None), name
            torch.testing.assert_close(rollout.logprobs, plain.logprobs[:end], atol=1e-3, rtol=0)
    if continues:
        assert_continued_rollouts_stop(policy, engine, encoded)


def assert_continued_rollouts_stop(policy, engine, encoded):
    """A string across the seam counts. One in the prompt does not, even if the seam cuts a character in two."""
    tokenizer = policy.family.tokenizer

    def going_on(begun, *stop):
        context = encoded.followed_by(Encoded.of_tokens(torch.tensor(begun)))
        return engine.generate([Request(context, 16, 4, seed=9, stop=stop, begun=len(begun))], 1.0, seed=0)[0]

    begun = policy.family.tokenize("</ans")
    firsts = [tokenizer.decode(rollout.ids[0]) for rollout in going_on(begun) if len(rollout.ids) > 1]
    ending = next(text for text in firsts if text.isascii())
    stopped = [rollout for rollout in going_on(begun, f"</ans{ending}") if tokenizer.decode(rollout.ids[0]) == ending]
    assert {(len(rollout.ids), rollout.truncated) for rollout in stopped} == {(1, False)}
    half = policy.family.tokenize("é")[:1]
    assert [r.ids.tolist() for r in going_on(half, "Is it")] == [r.ids.tolist() for r in going_on(half)]
