"""Run by a Python that has llama_cpp: prints what llama.cpp makes of a vocabulary and of some texts."""

import ctypes
import json
import sys

import llama_cpp


def main(path):
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    vocabulary = llama_cpp.llama_model_get_vocab(
        llama_cpp.llama_model_load_from_file(path.encode(), settings)
    )
    every, buffer = range(llama_cpp.llama_vocab_n_tokens(vocabulary)), ctypes.create_string_buffer(4096)

    def encode(text):
        ids = (llama_cpp.llama_token * (4 * len(data := text.encode()) + 8))()
        return ids[: llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]

    def piece(token):
        length = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, len(buffer), 0, False)
        return buffer[:length]

    texts, runs = json.load(sys.stdin)
    answers = {
        "ids": [encode(text) for text in texts],
        "texts": [b"".join(map(piece, run)).decode(errors="replace") for run in runs],
        "stops": [token for token in every if llama_cpp.llama_vocab_is_eog(vocabulary, token)],
    }
    print(json.dumps(answers))


if __name__ == "__main__":
    main(sys.argv[1])
