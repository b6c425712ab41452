"""Runs a module under an emulator, but LLVM outside it, where it makes the same code far sooner.

EMULATED_PYTHON -m backends.cpu.native_compiler NATIVE_PYTHON MODULE [ARGUMENT...]
"""

import contextlib
import pickle
import runpy
import subprocess
import sys

from tegula.backends.cpu import jit


def send(content, pipe):
    pickle.dump(content, pipe)
    pipe.flush()


def serve():
    with contextlib.suppress(EOFError):
        while True:
            send(jit.object_code(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def main(python, module, *arguments):
    with subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        jit.object_code = lambda *request: send(request, server.stdin) or pickle.load(server.stdout)
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
