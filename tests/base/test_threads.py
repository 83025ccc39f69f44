"""BLAS has one thread for every holder of the limit, and its own count once they have left."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np  # noqa: F401 (it loads a BLAS)
import pytest
import threadpoolctl

from stablegd.base import threads
from stablegd.base.threads import single_threaded_blas


class FakeBlas:
    """Has 4 threads by default, and keeps its limit for the process or for each thread."""

    def __init__(self, per_thread):
        self.state, self.sets = threading.local() if per_thread else SimpleNamespace(), 0

    @property
    def num_threads(self):
        return getattr(self.state, "count", 4)

    def set_num_threads(self, count):
        self.state.count = count
        self.sets += 1


@pytest.fixture
def fakes(monkeypatch):
    """A library with a limit for the process, and one with a limit for each thread."""
    libraries = [FakeBlas(per_thread=False), FakeBlas(per_thread=True)]
    monkeypatch.setattr(threads, "_blas_libraries", lambda: libraries)
    return libraries


@pytest.fixture
def on():
    """Run a function on thread 0 or 1, which both stay alive, and return its result."""
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield lambda thread, *call: (first, second)[thread].submit(*call).result()


def counts(libraries):
    return [library.num_threads for library in libraries]


def test_both_kinds_in_every_order_of_entering_and_leaving(fakes, on):
    own, thread_of = (3, 7), (0, 0, 1)
    for thread in (0, 1):
        on(thread, fakes[1].set_num_threads, own[thread])
    # Each of three holders enters where it first appears, and leaves where it appears again.
    for order in sorted(set(itertools.permutations([0, 0, 1, 1, 2, 2]))):
        held = {}
        for holder in order:
            if holder in held:
                on(thread_of[holder], held.pop(holder).__exit__, None, None, None)
            else:
                held[holder] = single_threaded_blas()
                on(thread_of[holder], held[holder].__enter__)
            for thread in (0, 1):
                inside = any(thread_of[other] == thread for other in held)
                assert on(thread, counts, fakes) == [1 if held else 4, 1 if inside else own[thread]]


def test_leaving_on_another_thread_does_not_lift_that_threads_limit(fakes, on):
    limit = single_threaded_blas()
    on(0, limit.__enter__)
    with single_threaded_blas():
        limit.__exit__(None, None, None)
        assert counts(fakes) == [1, 1]
    assert counts(fakes) == [4, 4]


def test_a_nested_entry_sets_nothing_and_an_error_restores(fakes):
    with pytest.raises(ZeroDivisionError), single_threaded_blas():  # noqa: PT012
        sets = [library.sets for library in fakes]
        with single_threaded_blas():
            assert [library.sets for library in fakes] == sets
            raise ZeroDivisionError
    assert counts(fakes) == [4, 4]


def test_a_library_first_met_at_one_thread_is_limited_later(fakes):
    for count in (1, 5):
        for library in fakes:
            library.set_num_threads(count)
        with single_threaded_blas():
            assert counts(fakes) == [1, 1]
        assert counts(fakes) == [count, count]


@pytest.mark.parametrize("user_holds_a_limit", [False, True])
def test_the_real_blas_when_the_first_thread_in_is_not_the_last_out(user_holds_a_limit, on):
    threads._blas_libraries.cache_clear()  # earlier tests may have loaded more
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    first, second = single_threaded_blas(), single_threaded_blas()
    with blas.limit(limits=2):
        if not user_holds_a_limit:  # as if 2 were the default
            for library in blas.lib_controllers:
                getattr(library, "clear_controlling_thread", lambda: None)()
        before = [on(thread, counts, blas.lib_controllers) for thread in (0, 1)]
        on(0, first.__enter__)
        on(1, second.__enter__)
        on(0, first.__exit__, None, None, None)
        inside = on(1, counts, blas.lib_controllers)
        on(1, second.__exit__, None, None, None)
        assert set(inside) <= {1}
        assert [on(thread, counts, blas.lib_controllers) for thread in (0, 1)] == before
