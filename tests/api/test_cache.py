import asyncio

from convtune.api.cache import AnswerCache, Worked


def test_the_least_recently_used_makes_room():
    cache = AnswerCache(100_000)
    for number in range(1000):
        cache.put(b"%d" % number, bytes(600), [f"form {number}"], cache.epoch)
        assert cache.get(b"0")
        assert cache.nbytes <= 100_000
    assert cache.get(b"999")
    assert not cache.get(b"1")


def test_a_change_drops_only_the_answers_that_rest_on_it():
    cache = AnswerCache(100_000)
    cache.put(b"both", b"1", ["a", "b"], cache.epoch)
    cache.put(b"one", b"2", ["b"], cache.epoch)
    cache.forget(["a"])
    assert (cache.get(b"both"), cache.get(b"one").body) == (None, b"2")
    cache.forget(["b"])
    assert cache.nbytes == 0


def test_an_answer_worked_out_across_a_change_is_not_kept():
    cache = AnswerCache(100_000)
    epoch = cache.epoch
    cache.forget(["a"])
    cache.put(b"question", b"stale", ["a"], epoch)
    assert cache.get(b"question") is None


def test_equal_questions_share_their_work_unless_something_changed_between():
    cache, calls = AnswerCache(100_000), []

    async def work():
        calls.append(body := b"%d" % cache.epoch)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return Worked(body, ["a"])

    async def ask():
        before = asyncio.gather(*(cache.answer(b"question", work) for _ in range(50)))
        while not calls:
            await asyncio.sleep(0)
        cache.forget(["a"])
        return await cache.answer(b"question", work), set(await before)

    assert asyncio.run(ask()) == (b"1", {b"0"})
    assert (calls, cache.get(b"question").body) == ([b"0", b"1"], b"1")
