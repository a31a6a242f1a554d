"""A simulated bank that fits in a moment, and answers that it has not seen."""

import functools
import json

import numpy as np

from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS

REFERENCE = "unified_reference.jsonl"
STATISTICS = "unified_bank.json"

LISTED = ("sim-aurora-pro", "sim-basalt-large", "sim-cirrus-flash", "sim-dune-max")
UNLISTED = "sim-dune-lite"


@functools.cache
def reference(models=LISTED, seed=0):
    return reference_file([MODELS[model] for model in models], 15, seed)


def batches(models=LISTED, seed=0):
    return [json.loads(line) for line in reference(models, seed).splitlines()]


def as_lines(documents):
    return "".join(json.dumps(document) + "\n" for document in documents).encode()


def fresh_answers(model, count=3, seed=99):
    rng = np.random.default_rng(seed)
    return [MODELS[model].answer(300, rng) for _ in range(count)]


def outputs(model, count=3, seed=99):
    return [
        {"text": str(list(numbers)), "expected_count": 300} for numbers in fresh_answers(model, count, seed)
    ]
