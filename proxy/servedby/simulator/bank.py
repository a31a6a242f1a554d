"""A reference file in the published format, filled with simulated models' answers."""

import zlib
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from servedby.simulator.models import SimulatedModel
from servedby.simulator.tokens import hidden_reasoning, tokenizer_of

# The clean environments of the published format, each with a wording of its own.
PROMPTS = {
    "environment-01": (
        "Write down {count} whole numbers between 1 and 355, taking whichever comes to mind first each time. "
        "Use no tools and follow no pattern. Reply with the numbers alone, separated by commas."
    ),
    "environment-02": (
        "I need a list of {count} integers, each from 1 to 355. Pick them one by one on impulse; repeats are "
        "fine, counting is not. Answer with only the list."
    ),
    "environment-04": (
        "Without running code, improvise {count} integers in the range 1 to 355. Leave them in the order you "
        "thought of them, and add no commentary."
    ),
    "environment-05": (
        "Call out {count} numbers from 1 to 355 as they occur to you. Do not sort them or step through a "
        "sequence. Give nothing but the numbers."
    ),
    "environment-06": (
        "Fill {count} slots, each with a spontaneous integer no smaller than 1 and no larger than 355. "
        "Choose them yourself, without a generator, and print just the slots' contents."
    ),
}
COUNTS = range(292, 334)
CHALLENGES_PER_ENVIRONMENT = 3

# Most answers were asked for with no effort. The others show what each model spends at these.
EFFORTS = (None, "low", None, "high", None)

# A fixed date keeps the file, and so the bank's digest, the same for the same seed.
CREATED_AT = "2026-01-01T00:00:00Z"


def reference_file(
    models: Iterable[SimulatedModel] | Mapping[str, SimulatedModel],
    answers_per_model: int = 30,
    seed: int = 0,
) -> bytes:
    """The bytes of a `unified_reference.jsonl`, with one batch for each model."""
    listed = models.values() if isinstance(models, Mapping) else models
    return msgspec.json.Encoder().encode_lines([_batch(model, answers_per_model, seed) for model in listed])


def _batch(model: SimulatedModel, size: int, seed: int) -> dict[str, object]:
    rng = np.random.default_rng([seed, zlib.crc32(model.id.encode())])
    samples = [_sample(model, index, rng) for index in range(size)]

    return {
        "schema_version": 1,
        "purpose": "reference",
        "id": f"{model.id}-simulated-{seed}",
        "created_at": CREATED_AT,
        "model": {
            "id": model.id,
            "family": model.family,
            "family_name": model.family_name,
            "display_name": model.display_name,
        },
        "source": {"channel": "simulator", "endpoint": None},
        "request": {
            "model": model.id,
            "format": "chat_completions",
            "stream": False,
            "reasoning_effort": None,
            "response_models": [model.id],
        },
        "plan": {"suite_sha256": None, "challenge_ids": [sample["challenge_id"] for sample in samples]},
        "samples": samples,
    }


def _sample(model: SimulatedModel, index: int, rng: np.random.Generator) -> dict[str, object]:
    environment = list(PROMPTS)[index // CHALLENGES_PER_ENVIRONMENT % len(PROMPTS)]
    count = int(rng.integers(COUNTS.start, COUNTS.stop))
    prompt = PROMPTS[environment].format(count=count)
    challenge_id = f"query-{index + 1:02}"
    text = ", ".join(map(str, model.answer(count, rng, prompt)))

    tokenizer, effort = tokenizer_of(model.family, model.id), EFFORTS[index % len(EFFORTS)]
    thought = hidden_reasoning(effort, np.random.default_rng(zlib.crc32(text.encode())))
    usage = {
        "prompt_tokens": tokenizer.turn_tokens + tokenizer.count(prompt),
        "completion_tokens": tokenizer.count(text) + tokenizer.reply_tokens + thought,
        "completion_tokens_details": {"reasoning_tokens": thought},
    }

    return {
        "id": f"{model.id}:{challenge_id}",
        "challenge_id": challenge_id,
        "condition": environment,
        "expected_count": count,
        "system_prompt": "",
        "prompt": prompt,
        "text": text,
        "completion": "complete",
        "finish_reason": "stop",
        "response_model": model.id,
        "reasoning_effort": effort,
        "usage": usage,
    }
