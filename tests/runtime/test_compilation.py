"""Processes that share one disk cache."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from runtime.samples import adder, check, wait_until

import tegula
from tegula.runtime import disk

REPORT = "\nprint(tegula.cache.stats().compiles)"
USES_A_HELPER = """
import helper

@ct.kernel
def compute(out: ct.Partition):
    out.store(helper.step(helper.START))

y = np.zeros(4, np.int32)
compute(ct.partition(y, (4,)))
print(y[0], tegula.cache.stats().compiles)
"""


def test_edits_miss_the_cache_but_paths_and_file_times_do_not(python, tmp_path):
    def run(start, factor, heading=""):
        (tmp_path / "helper.py").write_text(
            f"{heading}START = {start}\ndef step(x):\n    return x * {factor}\n"
        )
        if not heading:
            os.utime(tmp_path / "helper.py", (1e9, 1e9))
        return python(heading + USES_A_HELPER, PYTHONDONTWRITEBYTECODE=1)

    assert [run(2, 3), run(2, 4), run(3, 4), run(2, 4, "# moved\n")] == ["6 1", "8 1", "12 1", "8 0"]


def test_the_key_follows_the_compilers_source_but_not_its_place_or_the_order_of_compiles(python, tmp_path):
    script = """
        spec = tegula.Spec(64, "int32")
        keys = {n: adder(int(n)).specialize(ct.partition(spec, (64,)), spec).disk_key for n in sys.argv[1:]}
        print(keys["1"], tegula.__file__)
    """
    shutil.copytree(Path(tegula.__file__).parent, tmp_path / "tegula")
    with (tmp_path / "tegula" / "compiler" / "ir.py").open("a") as file:
        file.write("# edited\n")
    shutil.copytree(tmp_path / "tegula", tmp_path / "other" / "tegula")
    edited, here = python(script, 1, PYTHONHASHSEED=1).split()
    (tmp_path / "tegula").rename(tmp_path / "away")
    places = os.pathsep.join(map(str, (tmp_path / "other", Path(__file__).parent.parent)))
    moved, there = python(script, 2, 1, PYTHONHASHSEED=2, PYTHONPATH=places).split()
    assert here != there
    assert edited == moved != python(script, 1).split()[0]


def test_a_warm_start_loads_even_the_launcher_from_disk(python):
    python("check(adder(5))")
    script = "from tegula.backends.cpu import jit\ndel jit.object_code\ncheck(adder(5))"
    assert python(script + REPORT) == "0"


def test_fewer_cpu_features_miss_the_cache(python):
    if not os.uname().machine.startswith("x86"):
        pytest.skip("the CPU named here is an x86")
    script = """
        add = adder(6)
        check(add)
        print(tegula.cache.stats().compiles, "vpadd" in add.specializations()[0].assembly())
    """
    python(script)
    assert [python(script, TEGULA_CPU="x86-64") for _ in range(2)] == ["1 False", "0 False"]


def test_eight_cold_processes_compile_each_kernel_once(python, tmp_path):
    script = "print(flush=True)\ninput()\nfor amount in range(4):\n    check(adder(amount))" + REPORT
    processes = [python.start(script, TEGULA_CACHE_DIR=tmp_path / "cache") for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sum(int(python.finish(process)) for process in processes) == 4


def test_damage_to_every_file_is_repaired(python, cache_folder):
    script = "for amount in range(3):\n    check(adder(amount))" + REPORT
    python(script)
    for number, path in enumerate(cache_folder.iterdir()):
        content = path.read_bytes()
        path.write_bytes((b"", content[:-9], content[:-9] + b"\xcc" + content[-8:])[number % 3])
    assert [python(script), python(script)] == ["3", "0"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lock_holder_that_dies_or_stops_blocks_nobody(fate, python, monkeypatch):
    holder = python.start(f"""
        from tegula.backends.cpu import jit
        check(adder(5))
        jit.object_code = lambda *_: (print("compiling", flush=True), time.sleep(600))
        check(adder({-fate}00))
    """)
    assert holder.stdout.readline() == "compiling\n"
    holder.send_signal(fate)
    script = f"""
        from tegula.runtime import disk
        disk._LOCK_WAIT_SECONDS = {0.1 if fate == signal.SIGSTOP else 3600}
        check(adder({-fate}00))
        print(tegula.cache.stats().compiles)
    """
    assert python(script) == "1"


WORKER = """
import random, select
draw, adders = random.Random(sys.argv[1]), [adder(amount) for amount in range(12)]
while not select.select([sys.stdin], [], [], 0)[0]:
    check(add := draw.choice(adders), draw.choice([64, 1 << 18]))
    tegula.cache.evict(add)
    with open("progress", "a") as file:
        file.write(".")
"""


@pytest.mark.parametrize("rounds", [3, pytest.param(60, marks=pytest.mark.full)])
def test_eight_processes_survive_kills_and_damaged_files(rounds, python, cache_folder, tmp_path):
    def start():
        return python.start(WORKER, draw.random(), TEGULA_CACHE_MAX_SIZE="64K")

    draw, progress = random.Random(rounds), tmp_path / "progress"
    progress.touch()
    workers = [start() for _ in range(8)]
    for _ in range(rounds):
        goal = progress.stat().st_size + 25
        wait_until(lambda: progress.stat().st_size > goal)  # noqa: B023
        for item in disk.listing():
            if draw.random() < 0.5:
                with item.path.open("ab") as file:
                    file.truncate(draw.randrange(item.size + 1))
                    file.write(draw.randbytes(draw.choice([0, 50])))
        time.sleep(draw.random() / 20)
        victim = workers.pop(draw.randrange(8))
        victim.kill()
        assert victim.wait() == -signal.SIGKILL, victim.stderr.read()
        workers.append(start())
    for worker in workers:
        print(file=worker.stdin, flush=True)
    for worker in workers:
        python.finish(worker)
    check(adder(3))
