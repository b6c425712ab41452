"""Runs in Ray's venv, in a network of its own: `python ray_answers.py MODEL_FOLDER MESSAGES OUTPUT`.

Whenever Ray starts, it asks the clouds' metadata addresses where it runs. Here they cannot be reached.
"""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not run where there is a network"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

folder, messages, output = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
settings = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
settings |= {"TEGULA_API_KEY": "s3cret", "RAY_USAGE_STATS_ENABLED": "0"}
settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Its node's address is then the loopback's.
words = ["run", "ray_serve:build", f"model={folder}", "replicas=2", "threads=1", f"cache_bytes={8 << 20}"]
examples = Path(__file__).parents[2] / "examples"
server = subprocess.Popen([Path(sys.executable).with_name("serve"), *words], cwd=examples, env=settings)
transport = openai.DefaultHttpxClient(trust_env=False)
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="s3cret", http_client=transport)


def is_up():
    try:
        return bool(client.with_options(max_retries=0).models.list().data)
    except openai.APIError:
        return False


def answer(_):
    chunks = client.chat.completions.create(
        model=folder, messages=messages, max_tokens=9, temperature=0, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


while not is_up():
    assert server.poll() is None, "Ray Serve has ended"
    time.sleep(1)
output.write_text(json.dumps(list(ThreadPoolExecutor(8).map(answer, range(8)))))
