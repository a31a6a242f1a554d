"""Reference answers from simulated models, as the scorers take them."""

import numpy as np

from servedby.fingerprint.discriminant.scorer import ReferenceAnswer
from servedby.fingerprint.scoring import Model


def reference(models, per_model=18, per_environment=3, seed=0):
    rng = np.random.default_rng(seed)
    return [
        ReferenceAnswer(
            Model(model.id, model.family, model.family_name, model.display_name),
            f"environment-{index // per_environment}",
            model.answer(300, rng, "wording " + "x" * (index // per_environment)),
        )
        for model in models
        for index in range(per_model)
    ]


def write(model, rng, count=3):
    return [model.answer(310, rng) for _ in range(count)]
