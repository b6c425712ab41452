import concurrent.futures
import re
import threading
from pathlib import Path

import tegula
from tegula.lazy import cached_property


def test_no_thread_waits_for_another_and_all_get_one_value():
    both_inside = threading.Barrier(2)

    class Owner:
        @cached_property
        def value(self):
            both_inside.wait(60)
            return object()

    owner = Owner()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: owner.value, range(2))) == {owner.value}


def test_the_standard_one_whose_lock_a_fork_can_inherit_is_not_used():
    standard = re.compile(r"functools(\.| import .*)cached_property")
    files = Path(tegula.__file__).parent.rglob("*.py")
    assert [path.name for path in files if standard.search(path.read_text("utf-8"))] == []
