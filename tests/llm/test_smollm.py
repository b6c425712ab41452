"""One real model in every run: SmolLM2-135M-Instruct, against transformers."""

from pathlib import Path

import huggingface_hub as hub
import torch
import transformers
from llm import tiny

from tegula import llm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def test_its_ids_logits_and_whole_answer_are_those_of_transformers():
    (folder,) = {Path(hub.hf_hub_download(NAME, file)).parent for file in FILES}
    ours, tokenizer = llm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for sample in (Path(__file__).with_name("page.txt").read_text(), Path(__file__).read_text(), *tiny.TEXTS):
        assert ours.text.encode(sample, chat=False) == tokenizer(sample)["input_ids"]

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.text.encode(messages, chat=True) == prompt
    assert tiny.relative_error(ours.logits(prompt), tiny.logits(theirs, prompt)) < 1e-4

    answer = theirs.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, len(prompt) :]
    assert answer[-1] == tokenizer.eos_token_id
    assert "".join(ours.generate(messages, 30)) == tokenizer.decode(answer[:-1])
    assert "Paris" in tokenizer.decode(answer)
