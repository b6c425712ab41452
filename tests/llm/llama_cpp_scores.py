"""python llama_cpp_scores.py FILE OUT ID... saves llama.cpp's logits, with its usual roundings, as OUT."""

import sys

import llama_cpp
import numpy as np

path, out, *ids = sys.argv[1:]
settings = llama_cpp.llama_model_default_params()
# Repacked weights meet the same rounded activations, and their AMX kernels crash on some machines.
settings.use_extra_bufts = False
model = llama_cpp.llama_model_load_from_file(path.encode(), settings)
options = llama_cpp.llama_context_default_params()
options.n_threads = options.n_threads_batch = 1
context = llama_cpp.llama_init_from_model(model, options)
batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
batch.n_tokens = len(ids)
for place, token in enumerate(ids):
    batch.token[place], batch.pos[place], batch.logits[place] = int(token), place, True
    batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
if llama_cpp.llama_decode(context, batch):
    sys.exit("llama.cpp could not decode")
size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
np.save(out, np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), size)))
