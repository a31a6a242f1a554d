"""Time the discriminant on a simulated bank: ``python -m benchmarks.fit_speed [MODELS]``."""

import resource
import sys
import time
from itertools import cycle, islice

from servedby.bank.reference import read_reference, reference_answers
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.scoring import POOL_SIZE
from servedby.simulator.bank import reference_file
from servedby.simulator.models import make_models

PUBLISHED_MODELS = 90
ANSWERS_PER_MODEL = 36
TIMED_ROUNDS = 200


def main() -> None:
    models = make_models(int(sys.argv[1]) if sys.argv[1:] else PUBLISHED_MODELS)
    files = (reference_file([model], ANSWERS_PER_MODEL) for model in models)
    answers = reference_answers(batch for file in files for batch in read_reference(file, "simulated"))

    started = time.process_time()
    scorer = fit(answers)
    print(f"Fitting {len(models)} models, {len(answers):,} answers: {time.process_time() - started:.1f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")  # KiB on Linux.
    print(f"The fit's size: {len(scorer.to_bytes()) / 2**20:.1f} MiB")

    lists = cycle(answer.numbers for answer in answers)
    started = time.process_time()
    for _ in range(TIMED_ROUNDS):
        scorer.analyse(list(islice(lists, POOL_SIZE)))
    print(f"Scoring a round: {(time.process_time() - started) / TIMED_ROUNDS * 1000:.1f} ms")


if __name__ == "__main__":
    main()
