"""`tegula chat` on a terminal and `tegula serve`, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from llm import serving, tiny
from llm.test_real_text import tool

from tegula import llm

pytestmark = pytest.mark.full

HELLO = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its greedy answers never end."""
    folder = tiny.save(tiny.make(max_position_embeddings=10**6), tmp_path_factory.mktemp("endless"))
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=[2])
    return folder


def test_ctrl_c_stops_the_answer_and_not_the_chat(folder, need):
    words, settings = ["-m", "tegula", "chat", str(folder)], {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    child = need.module("pexpect").spawn(sys.executable, words, env=os.environ | settings, timeout=300)
    prompt, line_taken = b"\x1b[?2004h", b"\x1b[?2004l"  # Bracketed paste is on while a line is edited.
    try:
        child.expect_exact(prompt)
        child.send("never sent\x03")
        starts = []
        # A typing error is mended with the arrow keys. The second time, the line comes from the history.
        for keys in ("sy\x1b[Dk\r", "/clear\r", "\x1b[A\x1b[A\r"):
            child.expect_exact(prompt)
            child.expect_exact(b">")
            child.delaybeforesend = 0.3
            child.send(keys)
            child.expect_exact(line_taken)
            if keys != "/clear\r":
                starts.append(child.read(150))
                child.sendintr()
        child.expect_exact(prompt)
        child.sendeof()
        child.read()
        assert child.wait() == 0
    finally:
        child.close()
    expected = "".join(llm.load(folder).generate("sky", 10)).encode().replace(b"\n", b"\r\n")
    assert all(expected[:12] in each for each in starts)


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM to handle")
def test_sigterm_drains_and_the_log_holds_no_prompt(folder):
    with serving.in_process(folder, "--api-key", "s3cret", "--cache-size", "8M") as (url, process):
        options = {"model": folder.name, "messages": HELLO, "max_tokens": 600, "temperature": 0}
        chunks = serving.client_of(url, "s3cret").chat.completions.create(**options, stream=True)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        choices = [chunk.choices[0] for chunk in chunks]
        assert process.wait(60) == 0
        log = process.stdout.read()
    assert "".join(each.delta.content or "" for each in choices) == "".join(
        llm.load(folder).generate(HELLO, 600)
    )
    assert choices[-1].finish_reason == "length"
    assert "200 in" in log and "sky" not in log and "s3cret" not in log


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can give Ray a network of its own")
def test_the_ray_serve_example_answers(folder, need, tmp_path):
    # Ray's processes end with their namespace.
    apart = [need.program("unshare"), "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    script = [tool("ray-python"), Path(__file__).with_name("ray_answers.py"), folder, json.dumps(HELLO)]
    # Ray's venv borrows our packages, but not an editable install.
    settings = os.environ | {"PYTHONPATH": str(Path(llm.__file__).parents[2])}
    subprocess.run([*apart, *script, tmp_path / "answers"], check=True, timeout=600, env=settings)
    assert (
        json.loads((tmp_path / "answers").read_text()) == ["".join(llm.load(folder).generate(HELLO, 9))] * 8
    )
