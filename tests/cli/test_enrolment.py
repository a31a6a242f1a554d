import asyncio
from collections import Counter, defaultdict

import pytest

from servedby.bank.reference import BatchModel, read_reference, reference_answers
from servedby.cli.bank.enrolment import Enrolment
from servedby.errors import UserError
from servedby.fingerprint.challenges import wording_of
from servedby.fingerprint.discriminant.scorer import fit
from servedby.simulator.provider import Provider
from tests.support.probing import KEY, MODEL, sender_for
from tests.support.small_bank import LISTED, fresh_answers, outputs, reference


@pytest.fixture
async def provider():
    async with Provider() as provider:
        yield provider


async def enrol(provider, data_dir, size=12, on_result=lambda failure: None, **options):
    async with sender_for(f"{provider.url}?key={KEY}", **options) as sender:
        path = await Enrolment(sender, BatchModel("own/model", "own"), size, (), data_dir).collect(on_result)

    [batch] = read_reference(path.read_bytes(), str(path))
    return batch


def texts(count):
    return [answer["text"] for answer in outputs(MODEL, count)]


async def test_a_batch_is_spread_over_environments_so_that_it_calibrates(provider, tmp_path):
    batch = await enrol(provider, tmp_path, size=15)

    environments = defaultdict(set)
    for sample in batch.samples:
        environments[wording_of(sample.prompt, sample.expected_count)].add(sample.condition)
    assert [len(names) for names in environments.values()] == [1, 1, 1]
    assert list(Counter(sample.condition for sample in batch.samples).values()) == [5, 5, 5]
    assert len({sample.prompt for sample in batch.samples}) == 15

    scorer = fit(reference_answers([*read_reference(reference(LISTED[1:]), "published"), batch]))
    analysis = scorer.analyse(fresh_answers(MODEL))
    assert (analysis.prediction, analysis.calibrated) == ("own/model", True)


async def test_the_batch_records_its_request_but_no_key(provider, tmp_path):
    batch = await enrol(provider, tmp_path)
    [path] = (tmp_path / "enrolled").iterdir()

    assert (batch.request.format, batch.api_names) == ("chat_completions", {MODEL})
    assert path.suffix == ".jsonl"
    assert KEY not in path.read_text()


async def test_failed_and_repeated_answers_are_replaced(provider, tmp_path):
    good, failures = texts(12), []
    provider.replay([good[0], good[0], "1, 2, 3", *good[1:]])
    batch = await enrol(provider, tmp_path, on_result=failures.append)

    assert len(reference_answers([batch])) == 12
    assert [failure[:13] for failure in sorted(filter(None, failures))] == ["the same list", "too few numbe"]


async def test_a_run_that_keeps_failing_stops_within_its_allowance_and_resumes(provider, tmp_path):
    results = []
    provider.replay([*texts(4), *["1, 2, 3"] * 12])
    with pytest.raises(UserError, match="stopped with 4 of 12 answers: too few numbers"):
        await enrol(provider, tmp_path, on_result=results.append)
    assert len(results) == 16
    assert not list(tmp_path.glob("enrolled/*.jsonl"))

    provider.reset()
    results.clear()
    assert len((await enrol(provider, tmp_path, on_result=results.append)).samples) == 12
    assert len(results) == 8


async def test_a_cancelled_run_keeps_its_answers_for_the_same_settings_only(provider, tmp_path):
    task = asyncio.create_task(enrol(provider, tmp_path, on_result=lambda failure: task.cancel(), parallel=1))
    await asyncio.gather(task, return_exceptions=True)

    other, same = [], []
    await enrol(provider, tmp_path, on_result=other.append, stream=False)
    await enrol(provider, tmp_path, on_result=same.append)
    assert (len(other), len(same)) == (12, 11)


async def test_a_wrong_key_stops_after_one_round(tmp_path):
    results = []
    async with Provider(key="another-key") as provider:
        with pytest.raises(UserError, match=r"stopped with 0 of 12 answers.*401"):
            await enrol(provider, tmp_path, on_result=results.append)
    assert len(results) == 3


async def test_nothing_is_spent_if_nothing_can_be_saved(provider, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(UserError, match="cannot write"):
        await enrol(provider, tmp_path / "file")
    assert not provider.received
